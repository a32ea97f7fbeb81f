"""YAML documents: jobs, search spaces and ablation plans, the user's own or shipped."""

import re
from pathlib import Path
from typing import Any

import yaml

from msdf.errors import UserError, nearest

_PACKAGE = Path(__file__).resolve().parents[1]
# A checkout holds the shipped files at its top; a wheel holds them inside the package.
SHIPPED = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parents[1]
JOBS, SPACES, PLANS = SHIPPED / "jobs", SHIPPED / "search_spaces", SHIPPED / "search_spaces" / "ablations"


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to type: YAML's own guesses make 3e-5 a text and the label `no` false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(?:~|null|)$"), ["~", "n", ""])
_TextLoader.add_constructor("tag:yaml.org,2002:null", lambda loader, node: None)


def parse_yaml(source: str | bytes, name: str) -> Any:
    try:
        return yaml.load(source, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{name}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise UserError(f"{name} is not a text file in UTF-8 or UTF-16.") from None


def locate(name: str, shipped: Path, what: str) -> Path:
    """The file of that name, else the shipped document of that name."""
    for path in (Path(name).expanduser(), shipped / f"{name}.yaml", shipped / name):
        if path.is_file():
            return path
    names = sorted(path.stem for path in shipped.glob("*.yaml") if path.stem != "runtime_env")
    raise UserError(f"There is no {what} '{name}'.{nearest(name, names)} Give a file, or one of: {', '.join(names)}.")


def read_mapping(path: Path) -> dict[str, Any]:
    document = parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(document, dict):
        raise UserError(f"{path} must be YAML with `key: value` lines.")
    return document


def mapping_of(document: str | dict[str, Any], shipped: Path, what: str) -> dict[str, Any]:
    """An inline document as it is; a name or path, read."""
    return document if isinstance(document, dict) else read_mapping(locate(document, shipped, what))


def to_yaml(document: dict[str, Any]) -> str:
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)

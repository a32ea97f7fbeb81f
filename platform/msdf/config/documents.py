"""YAML documents: jobs, search spaces and ablation plans, the user's own or shipped."""

import glob
import os
import re
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from msdf.errors import UserError, nearest

_PACKAGE = Path(__file__).resolve().parents[1]
# A checkout holds the shipped files at its top; a wheel holds them inside the package.
SHIPPED = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parents[1]
JOBS, SPACES, PLANS = SHIPPED / "jobs", SHIPPED / "search_spaces", SHIPPED / "search_spaces" / "ablations"
_LONGEST, _DEEPEST = 500_000, 32
_MERGE = "tag:yaml.org,2002:merge"
_LOOKALIKES = {
    "\t": "a tab, which YAML does not take for spaces",
    "\xa0": "a no-break space, as pasted text does, which YAML does not take for a space",
    "：": "a full-width colon, which YAML does not take for ':'",
}


class _TooLarge(Exception):
    pass


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to type: YAML's own guesses make 3e-5 a text and the label `no` false."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self, source: str | bytes) -> None:
        super().__init__(source)
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # characters and depth, with every alias written out

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, node = self.check_event(yaml.AliasEvent), super().compose_node(parent, index)
        assert node is not None
        if is_alias and node not in self._extents:
            raise _TooLarge("an anchor holds itself")
        if isinstance(node, yaml.ScalarNode):
            self._extents[node] = len(node.value) + 1, 0
        elif not is_alias:
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            sizes, depths = zip((1, 0), *(self._extents[child] for child in children), strict=True)
            self._extents[node] = size, depth = sum(sizes), max(depths) + 1
            if depth > _DEEPEST:
                raise RecursionError
            if size > _LONGEST:
                raise _TooLarge(f"with its anchors written out, it is over {_LONGEST:,} characters long")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = self.DEFAULT_SCALAR_TAG
        return node


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(?:~|null|Null|NULL|)$"), ["~", "n", "N", ""])
_TextLoader.add_implicit_resolver(_MERGE, re.compile(r"^<<$"), ["<"])


def parse_yaml(source: str | bytes, name: str) -> Any:
    if len(source) > _LONGEST:
        raise UserError(f"{name} is over the limit of {_LONGEST:,} bytes for settings.")
    try:
        return yaml.load(source, _TextLoader)
    except _TooLarge as error:
        raise UserError(f"{name} is too large: {error}.") from None
    except RecursionError:
        raise UserError(f"{name} is nested more than {_DEEPEST} deep.") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line, text = (f", line {mark.line + 1}", mark.buffer or "") if mark else ("", "")
        hints = "".join(f" It has {hint}." for character, hint in _LOOKALIKES.items() if character in text)
        raise UserError(f"{name}{line} is not valid YAML: {error.problem}.{hints}") from None
    except yaml.YAMLError:
        raise UserError(f"{name} is not a text file in UTF-8 or UTF-16.") from None


def shipped_names(shipped: Path) -> list[str]:
    return sorted(path.stem for path in shipped.glob("*.yaml") if path.stem != "runtime_env")


def locate(name: str, shipped: Path, what: str) -> Path:
    """The file of that name, else the shipped document of that name."""
    if os.path.isfile(path := os.path.expanduser(name)):
        return Path(path)
    names = shipped_names(shipped)
    if (stem := name.removesuffix(".yaml")) in names:
        return shipped / f"{stem}.yaml"
    nearby = glob.glob(os.path.join(glob.escape(os.path.dirname(path)), "*.y*ml"))
    hint = nearest(name, [*names, *nearby])
    raise UserError(f"There is no {what} '{name}'.{hint} Give a file, or one of: {', '.join(names)}.")


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            document = parse_yaml(file.read(_LONGEST + 1), str(path)) or {}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(document, dict):
        raise UserError(f"{path} must be YAML with `key: value` lines, with a space after each colon.")
    return document


def mapping_of(document: str | dict[str, Any], home: Path, shipped: Path, what: str) -> tuple[dict[str, Any], Path]:
    """An inline document as it is, or a named one read; and the folder from which its own paths start."""
    if isinstance(document, dict):
        return dict(document), home
    path = locate(document, shipped, what)
    return read_mapping(path), path.parent


def to_yaml(document: dict[str, Any]) -> str:
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)

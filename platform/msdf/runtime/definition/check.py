"""`msdf cluster check`: reads the file, gathers every fault, and says what the cluster would run."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from msdf.config.documents import JOBS, locate
from msdf.errors import UserError, first_line
from msdf.runtime.definition.fit import check_storage, describe_fit, job_file, read_job
from msdf.runtime.definition.kuberay import outline_rayjob
from msdf.runtime.definition.launcher import outline_launcher
from msdf.runtime.definition.outline import Document, NodeType, Outline


def check_definition(file: str, arguments: list[str]) -> list[tuple[str, str]]:
    """The rows to print. Raises one UserError that lists every fault."""
    path = Path(file).expanduser()
    document = _read(path)
    outline = outline_rayjob(document) if "kind" in document else outline_launcher(document, path.parent)
    node_faults = [fault for node in outline.node_types for fault in node.faults()]
    faults, job_rows = outline.faults + node_faults, []
    if outline.node_types:
        job_rows = _job_rows(outline, arguments, faults, can_size=not node_faults)
    if faults := list(dict.fromkeys(faults)):
        listed = "".join(f"\n  - {fault}" for fault in faults)
        raise UserError(f"{file} has {len(faults)} fault{'s' * (len(faults) > 1)}:{listed}")

    blanks = dict.fromkeys(re.findall(r"FILL_IN\w*", json.dumps(document)))
    verdict = f"no fault found, but not ready: replace {' and '.join(blanks)}" if blanks else "no fault found"
    return [
        ("cluster", outline.title),
        *(("head" if node.is_head else "workers", _describe(node, outline)) for node in outline.node_types),
        *job_rows,
        ("verdict", f"{verdict} (checked offline)"),
    ]


def _read(path: Path) -> Document:
    try:
        # Typed as Ray and kubectl type it. JSON makes every key a text, and parts that share an anchor distinct.
        documents = json.loads(json.dumps(list(yaml.safe_load_all(path.read_bytes())), default=str))
    except OSError as error:
        raise UserError(f"Cannot read the cluster file '{path}': {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {first_line(error)}.") from None
    mappings = [document for document in documents if isinstance(document, dict)]
    rayjobs = [document for document in mappings if document.get("kind") == "RayJob"]
    if len(rayjobs) == 1:
        return rayjobs[0]
    if len(documents) == len(mappings) == 1 and {"cluster_name", "provider"} & set(mappings[0]):
        return mappings[0]
    raise UserError(f"{path} must be a file for `ray up`, with cluster_name and provider, or hold one KubeRay RayJob.")


@contextmanager
def _noted(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        faults.append(str(error))


def _job_rows(outline: Outline, arguments: list[str], faults: list[str], can_size: bool) -> list[tuple[str, str]]:
    """A job file on the command line replaces the RayJob's own job; settings alone are added to it."""
    own, rows = outline.job, []
    if file := job_file(own):
        try:
            locate(file, JOBS, "job file")
        except UserError:
            own = own[1:]
            rows.append(("note", f"the entrypoint's job file, {file}, is not on this machine and was not read"))
    if outline.volumes is not None and not rows:
        with _noted(faults):
            check_storage(read_job(own), outline.volumes)
    chosen = arguments if job_file(arguments) else own + arguments
    with _noted(faults):
        job = read_job(chosen)
        rows.append(("job", job_file(chosen) or "no job file"))
        if can_size:
            rows.append(("trials", describe_fit(job.resources, outline)))
    return rows


def _describe(node: NodeType, outline: Outline) -> str:
    has = ", ".join(f"{node.resources[key]} {key}" for key in ("CPU", "GPU") if node.resources.get(key))
    size = (has or "no CPU for trials") if node.is_sized else "size not given"
    if node.is_head:
        return size
    idle = f", removed after {node.idle_s / 60:g} idle minutes" if node.idle_s and node.least < node.most else ""
    return f"{node.name}: {node.least} to {min(node.most, outline.most_workers)} nodes ({size}){idle}"

"""What either kind of cluster file comes down to, and the faults that both can have."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from jsonschema import Draft7Validator

from msdf.errors import nearest

Document = dict[str, Any]

_SHORTEST_IDLE_S = 120  # several times a trainer's start


@dataclass(frozen=True)
class NodeType:
    name: str
    resources: dict[str, int]
    least: int
    most: int
    idle_s: float | None  # None where nothing removes idle nodes
    is_head: bool = False
    is_sized: bool = True  # false where Ray will ask the cloud what the node has

    def faults(self) -> Iterator[str]:
        if min(self.least, self.most) < 0:
            yield f"Node type '{self.name}' has a negative number of workers."
        elif self.least > self.most:
            yield f"Node type '{self.name}' has a minimum of {self.least} workers, above its maximum of {self.most}."
        for key in self.resources:
            if (meant := key.upper().removesuffix("S")) in ("CPU", "GPU") and key != meant:
                yield f"Node type '{self.name}' has the resource '{key}', which no trial asks for. Write '{meant}'."
        if self.idle_s is not None and self.idle_s < _SHORTEST_IDLE_S and self.least < self.most:
            yield (
                f"Node type '{self.name}' has an idle timeout of {self.idle_s:g} seconds, so a node can be removed "
                f"while a trainer is starting. Give it at least {_SHORTEST_IDLE_S} seconds."
            )


@dataclass
class Outline:
    """With no node types, the file was too broken to read any further."""

    title: str
    faults: list[str]
    node_types: list[NodeType] = field(default_factory=list)
    most_workers: int = 0
    job: list[str] = field(default_factory=list)  # the arguments that the file itself gives msdf
    volumes: list[str] | None = None  # the head's folders that outlive the job, if not all do


def schema_faults(document: Document, package: str, schema_file: str) -> tuple[list[str], bool]:
    """Every breach of a JSON schema, and whether the document's shape can be relied on in spite of them."""
    validator = Draft7Validator(json.loads((files(package) / schema_file).read_bytes()))
    faults, is_readable = [], True
    for error in validator.iter_errors(document):
        place = ".".join(map(str, error.absolute_path)) or "The top level"
        if error.validator == "additionalProperties":
            known = error.schema["properties"]
            unknown = [key for key in error.instance if key not in known]
            faults += [f"{place} has the unknown key '{key}'.{nearest(key, known)}" for key in unknown]
        else:
            is_readable = False
            # A whole section is not quoted: it may be long, or hold credentials.
            is_section = isinstance(error.instance, dict | list)
            faults.append(
                f"{place}: {error.message.replace(repr(error.instance), 'it') if is_section else error.message}."
            )
    return faults, is_readable

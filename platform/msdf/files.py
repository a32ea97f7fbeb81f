"""Writes that leave either the old file or the new one, never half of one."""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PARTIAL_PREFIX = ".partial-"


def partial_name(name: str) -> str:
    return f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{name}"


def is_partial(path: Path) -> bool:
    """Whether msdf wrote it, under `partial_name` or as a temporary folder, and had not finished."""
    return bool(re.fullmatch(rf"{re.escape(PARTIAL_PREFIX)}([0-9a-f]{{8}}-.+|study\.db|[a-z0-9_]{{8}})", path.name))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write; it becomes `path` when the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(partial_name(path.name))
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, document: Any) -> None:
    write_text(path, json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))

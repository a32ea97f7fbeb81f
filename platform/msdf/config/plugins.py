"""Users' own heads, named FILE.py:Class or module:Class.

A head's source travels with the study, so a worker or a saved model needs no copy of the file.
"""

import hashlib
import importlib
import inspect
import sys
import types
from pathlib import Path
from typing import Any

from msdf.errors import UserError, first_line

_carried: dict[str, str] = {}


def is_plugin(arch: str) -> bool:
    return ":" in arch


def carry(arch: str, source: str) -> None:
    """Use this source for `arch` from now on, wherever the head's file is."""
    _carried[arch] = source


def source_of(arch: str) -> str:
    location = arch.rpartition(":")[0]
    if arch in _carried:
        return _carried[arch]
    if location.endswith(".py"):
        return Path(location).read_text(encoding="utf-8-sig")
    return inspect.getsource(importlib.import_module(location))


def import_object(arch: str) -> Any:
    location, _, name = arch.rpartition(":")
    try:
        if arch in _carried or location.endswith(".py"):
            return getattr(_run_once(source_of(arch), location), name)
        return getattr(importlib.import_module(location), name)
    except Exception as error:
        raise UserError(f"model.arch: cannot load '{arch}': {type(error).__name__}: {first_line(error)}") from error


def _run_once(source: str, location: str) -> types.ModuleType:
    name = f"msdf_head_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        if not location.endswith(".py"):
            module.__package__ = location.rpartition(".")[0]  # for its relative imports
        try:
            exec(compile(source, location, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]

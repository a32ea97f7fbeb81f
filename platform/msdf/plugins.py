"""Users' own heads and metrics, named FILE.py:name or module:name.

The source travels with the study, so a worker or a saved model needs no copy of the file.
"""

import hashlib
import importlib
import inspect
import os
import re
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msdf.errors import UserError, first_line

_carried: dict[str, str] = {}
# The last line of a source taken from a package, so that its relative imports hold wherever it is run.
_PACKAGE_NOTE = "# Taken from the package "


def is_plugin(arch: str) -> bool:
    return ":" in arch


def carry(arch: str, source: str) -> None:
    """Use this source for `arch` from now on, wherever the head's file is."""
    _carried[arch] = source


def source_of(arch: str, key: str = "model.arch") -> str:
    location, _, name = arch.rpartition(":")
    if arch in _carried:
        return _carried[arch]
    with _loading(arch, key):
        if location.endswith(".py"):
            return Path(location).read_text(encoding="utf-8-sig")
        # The module that defines the class, which a package may only pass on, perhaps under another name.
        head = getattr(importlib.import_module(location), name)
        module = sys.modules[head.__module__]
        alias = "" if head.__qualname__ == name else f"\n{name} = {head.__qualname__}\n"
        return (
            inspect.getsource(module) + alias + (f"\n{_PACKAGE_NOTE}{module.__package__}\n" * bool(module.__package__))
        )


def import_object(arch: str, key: str = "model.arch", source: str | None = None) -> Any:
    location, _, name = arch.rpartition(":")
    with _loading(arch, key):
        by_source = source or arch in _carried or location.endswith(".py")
        module = _run_once(source or source_of(arch, key), location) if by_source else importlib.import_module(location)
    if not hasattr(module, name):
        own = [each for each, value in vars(module).items() if getattr(value, "__module__", 0) == module.__name__]
        raise UserError(f"{key}: {location} has no {_kind(key)} '{name}'. It defines {', '.join(own) or 'none'}.")
    return getattr(module, name)


def _kind(key: str) -> str:
    return "class" if key == "model.arch" else "function"


@contextmanager
def _loading(arch: str, key: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the user's code may raise anything
        thing, name = ("head", "Class") if key == "model.arch" else ("metric", "function")
        hint = f" A {thing} in a file is written FILE.py:{name}, and may import only what is installed."
        hint *= isinstance(error, ModuleNotFoundError)
        raise UserError(f"{key}: cannot load '{arch}': {type(error).__name__}: {first_line(error)}.{hint}") from error


def digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()


def _trust_file(source: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "msdf", "trusted", digest(source))


def trust(source: str) -> None:
    """Notes that this user has run the code by name, so that a stored copy of it needs no --trust-code."""
    with suppress(OSError):
        _trust_file(source).parent.mkdir(parents=True, exist_ok=True)
        _trust_file(source).touch()


def is_trusted(source: str) -> bool:
    return os.path.exists(_trust_file(source))


def _run_once(source: str, location: str) -> types.ModuleType:
    name = f"msdf_head_{digest(source)[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        if package := re.search(rf"^{_PACKAGE_NOTE}(\S+)$", source, re.MULTILINE):
            module.__package__ = package[1]
        try:
            exec(compile(source, location, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]

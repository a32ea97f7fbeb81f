"""Real studies without Ray for fixtures of any scope, and the command line in this process."""

import csv
import io
import sys
from types import SimpleNamespace

import pytest

from msdf import cli
from tests.support.in_process import starting


def study(verb, out, *overrides, **sections):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("msdf.runtime.runner.starting", starting)
        return verb(None, *overrides, f"out={out}", quiet=True, **sections)


def command(*arguments, stdin=b""):
    """Run `msdf ARGUMENTS`, without the signal handler and the collector's setting that belong to a whole process."""
    stdout, stderr, code = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO(), 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("signal.signal", lambda *_: None)
        patch.setattr("gc.set_threshold", lambda *_: None)
        patch.setattr(sys, "argv", ["msdf", *map(str, arguments)])
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        patch.setattr(sys, "stdout", stdout)
        patch.setattr(sys, "stderr", stderr)
        patch.setattr("msdf.runtime.runner.starting", starting)
        try:
            cli.main()
        except SystemExit as end:
            code = end.code
    stdout.flush()
    text = stdout.buffer.getvalue().decode()
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    return SimpleNamespace(code=code, out=text, err=stderr.getvalue(), rows=rows)

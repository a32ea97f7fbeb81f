"""The errors that msdf raises on purpose."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in a job, a file or a command. Its message is all that the user needs to see."""


class StudyFailed(UserError):
    """The study ran and no trial gave a model."""


class RayDied(UserError):
    """The private Ray lost a process that it cannot do without, and has to be started again."""


class TrialFailed(Exception):
    """The trial's own fault, which would come again."""


class WorkerLost(Exception):
    """No fault of the trial's, which goes on from its checkpoint."""


class Crowded(WorkerLost):
    """The trial ran out of memory on a GPU that it shares."""


@contextmanager
def within(place: str) -> Iterator[None]:
    """Says where a mistake is, at the start of its message."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error.__cause__


def nearest(name: str, candidates: Iterable[str]) -> str:
    """A sentence that names the candidate closest to `name`, or nothing if none is close."""
    match = difflib.get_close_matches(name, list(candidates), n=1, cutoff=0.5)
    return f" Did you mean '{match[0]}'?" if match else ""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__

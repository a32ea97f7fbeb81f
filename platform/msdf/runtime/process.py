"""The process around a running study: its signals, and where libraries' noise goes."""

import io
import logging
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_NOISY_THREADS = ("msdf-", "ray_print_logs", "ray_listen_error_messages")
_ECHO_S = 0.5  # `timeout` signals the process and then its group, and wrappers pass on what the group has had


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM set the event. A second one interrupts at once, which the record survives too."""
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    listen(stop)
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def listen(stop: threading.Event) -> None:
    """Also needed after `ray.init`, which takes SIGTERM for itself."""
    first: list[float] = []

    def request(*_: object) -> None:
        if first and time.monotonic() - first[0] < _ECHO_S:
            return
        if stop.is_set():
            raise KeyboardInterrupt
        first.append(time.monotonic())
        stop.set()

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, request)
        signal.signal(signal.SIGTERM, request)


class _Log(io.TextIOBase):
    """Holds no credential, and never fails its writer: not on a full disk, nor one that keeps it after the study."""

    def __init__(self, path: Path, scrub: Callable[[str], str]) -> None:
        self.file, self.scrub = path.open("ab", buffering=0), scrub

    def write(self, text: str) -> int:
        if self.file.closed:
            return sys.stderr.write(text)
        with suppress(OSError):
            self.file.write(_COLOUR.sub("", self.scrub(text)).encode(errors="replace"))
        return len(text)

    def fileno(self) -> int:
        return 2  # faulthandler, which Ray enables, keeps the number for good


class _ByThread:
    """Stands in for a standard stream. The study's threads get the log, and the rest of the program the stream."""

    def __init__(self, stream: Any, log: _Log) -> None:
        self.stream, self.log, self.owner = stream, log, threading.current_thread()

    def __getattr__(self, name: str) -> Any:
        thread = threading.current_thread()
        is_ours = thread is self.owner or thread.name.startswith(_NOISY_THREADS)
        return getattr(self.log if is_ours and not self.log.file.closed else self.stream, name)


@contextmanager
def noise_to(path: Path, scrub: Callable[[str], str]) -> Iterator[None]:
    log: Any = _Log(path, scrub)
    with log.file:
        stand_ins = {name: _ByThread(getattr(sys, name), log) for name in ("stdout", "stderr")}
        vars(sys).update(stand_ins)
        handler, ours = logging.StreamHandler(log), logging.getLogger("msdf")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        ours.addHandler(handler)
        # Ray's handler holds on to the standard error that it saw when it was imported.
        rays = [each for each in logging.getLogger("ray").handlers if isinstance(each, logging.StreamHandler)]
        streams = [each.setStream(log) for each in rays]
        try:
            yield
        finally:
            for each, stream in zip(rays, streams, strict=True):
                each.setStream(stream)
            ours.removeHandler(handler)
            for name, stand_in in stand_ins.items():
                if getattr(sys, name) is stand_in:  # else another thread has put its own stream there since
                    setattr(sys, name, stand_in.stream)


def heed(stop: threading.Event) -> None:
    if stop.is_set():
        raise KeyboardInterrupt

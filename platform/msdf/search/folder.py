"""A study's folder: what each file is, and the rules for opening one."""

import io
import json
import re
import shutil
import threading
import uuid
import zipfile
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np

from msdf.config.base import Settings
from msdf.config.documents import to_yaml
from msdf.config.request import LATER_SWITCHES, SPLITS, Origin, portable
from msdf.config.schema import nest
from msdf.errors import UserError
from msdf.files import is_partial, replacing, write_json, write_text
from msdf.search.view import Rival, prediction_path

FORMAT = 1
TRIAL_DIRECTORIES = ("checkpoints", "weights", "predictions")
_TRIAL_FILE = re.compile(
    r"checkpoints/(0|[1-9]\d*)-\d{12}\.pt|weights/(0|[1-9]\d*)\.safetensors"
    r"|predictions/(0|[1-9]\d*)-(?:validation|test)\.npy",
    re.ASCII,
)
_RESTORING = ".restoring"
_LONGEST_HEADER = 100_000_000


class StudyFolder:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.header_path = out / "study.json"
        self.record = out / "study.db"
        self.summary = out / "summary.json"
        self.rows = out / "rows.parquet"
        self.baseline = out / "floor.json"
        self.frozen = out / "frozen.json"
        self.mlflow_runs = out / "mlflow_runs.json"
        self.model = out / "model"
        self.log = out / "ray.log"
        self._is_held, self._handover = False, threading.Lock()

    def write_trial_job(self, number: int, settings: Settings) -> None:
        """Data in the folder is named from the job file, so that it is found after a move."""
        settings = portable(settings)
        for split in SPLITS:
            if settings[f"data.{split}"] == str((self.out / "data" / split).absolute()):
                settings[f"data.{split}"] = f"../data/{split}"
        write_text(self.out / "trials" / f"{number}.yaml", to_yaml(nest(settings)))

    def weights(self, number: int) -> Path:
        return self.out / "weights" / f"{number}.safetensors"

    def header(self) -> dict[str, Any]:
        if not self.header_path.is_file():
            raise UserError(f"'{self.out}' is not a study's folder: it has no study.json.")
        with self.header_path.open("rb") as file:
            return read_header(file, str(self.out))

    def origin(self) -> Origin | None:
        """None where there is no study yet."""
        return Origin.of(self.header()) if self.header_path.is_file() else None

    def update_header(self, **fields: Any) -> None:
        write_json(self.header_path, self.header() | fields)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held by the one driver. The system releases it however that process ends."""
        try:
            self.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            cause = "it is a file, not a folder" if self.out.is_file() else error.strerror
            raise UserError(f"out: cannot make '{self.out}': {cause}.") from None
        is_ours = (self.header_path.exists() and self.header()) or (self.out / _RESTORING).exists()
        if not is_ours and any(not path.name.startswith(".") for path in self.out.iterdir()):
            raise UserError(f"out: '{self.out}' holds other files and no study. Give an empty or a new folder.")
        lock = filelock.FileLock(self.out / ".lock")
        try:
            lock.acquire(timeout=0.5)  # `is_live` holds it for an instant
        except filelock.Timeout:
            raise UserError(f"Another msdf command is running the study in '{self.out}'.") from None
        try:
            for directory in (".", "data", "trials", "rivals", *TRIAL_DIRECTORIES):
                for leftover in list(filter(is_partial, (self.out / directory).glob(".*"))):
                    shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)
            self._is_held = True
            yield
        finally:
            with self._handover:
                self._is_held = False
            lock.release()

    @contextmanager
    def still_held(self) -> Iterator[bool]:
        """Whether a thread that outlasts a stop may write in this block. By now the folder may hold another study."""
        with self._handover:
            yield self._is_held

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Marks files without a header as a restore that was cut short, and so as safe to write over."""
        (self.out / _RESTORING).touch()
        yield
        (self.out / _RESTORING).unlink()

    def is_live(self) -> bool:
        try:
            with filelock.FileLock(self.out / ".lock", timeout=0):
                return False
        except filelock.Timeout:
            return True

    def begin(self, identity: dict[str, Any], **fields: Any) -> None:
        """Start a study here, or continue the one that is here if new trials would be comparable with its own."""
        header: dict[str, Any] = {"format": FORMAT, "id": uuid.uuid4().hex, "identity": {}, "seconds": 0.0}
        if self.header_path.exists():
            header = self.header()
            self._refuse_changes(LATER_SWITCHES | header["identity"], identity)
        write_json(self.header_path, header | fields | {"identity": header["identity"] | identity})

    def _refuse_changes(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        changed = [key for key in now if key in before and before[key] != now[key]]
        # Lengths and the like follow from the data, and would only bury the cause.
        causes = [key for key in changed if key in ("the command", "the data", "seed")] or changed
        if causes:
            changes = "; ".join(_describe_change(key, before[key], now[key]) for key in causes)
            raise UserError(
                f"The study in '{self.out}' cannot go on with this command, as its trials would not be comparable: "
                f"{changes}. Undo that, or give another out."
            )

    def save_predictions(self, whose: int | Rival, predictions: dict[str, np.ndarray]) -> None:
        for split, probabilities in predictions.items():
            with replacing(prediction_path(self.out, whose, split)) as scratch:
                np.save(scratch, probabilities)

    def discard(self, directory: str, numbers: Container[int]) -> None:
        """Those trials' files. A user's own stay, whatever they are called."""
        for path in (self.out / directory).glob("*"):
            if (number := trial_of(f"{directory}/{path.name}")) is not None and number in numbers:
                path.unlink()


def trial_of(name: str) -> int | None:
    """The trial whose checkpoint, weights or predictions a path inside the folder names."""
    match = _TRIAL_FILE.fullmatch(name)
    return int(match[match.lastindex or 0]) if match else None


def read_header(file: BinaryIO, place: str) -> dict[str, Any]:
    try:
        header = json.loads(file.read(_LONGEST_HEADER))
    except (ValueError, RecursionError):
        header = None
    if not (isinstance(header, dict) and isinstance(header.get("format"), int) and {"id", "identity"} <= header.keys()):
        raise UserError(f"'{place}' is not a study's folder: its study.json is another program's, or is damaged.")
    if header["format"] > FORMAT:
        raise UserError(f"'{place}' has format {header['format']}, from a newer msdf. Upgrade msdf to open it.")
    return header


def _describe_change(key: str, before: Any, now: Any) -> str:
    if key == "the data":
        return "the data's rows, labels or splits have changed"
    if isinstance(before, dict):
        return f"{key} has changed in {', '.join(name for name in before | now if before.get(name) != now.get(name))}"
    return f"{key} was {before} and is now {now}"


def _is_whole(checkpoint: bytes) -> bool:
    try:
        return zipfile.ZipFile(io.BytesIO(checkpoint)).testzip() is None  # torch.save writes a zip, with checksums
    except Exception:  # damage to a header can raise nearly anything
        return False


class Checkpoints:
    """The states of running and paused trials: the newest two of each, so that a torn one costs one interval."""

    def __init__(self, out: Path) -> None:
        self.directory = out / "checkpoints"

    def _newest_first(self, number: int) -> list[Path]:
        return sorted(self.directory.glob(f"{number}-{'[0-9]' * 12}.pt"), reverse=True)

    def save(self, number: int, step: int, checkpoint: bytes) -> None:
        with replacing(self.directory / f"{number}-{step:012}.pt") as scratch:
            scratch.write_bytes(checkpoint)
        for older in self._newest_first(number)[2:]:
            older.unlink()

    def latest_step(self, number: int) -> int:
        return max((int(path.stem.partition("-")[2]) for path in self._newest_first(number)), default=0)

    def latest(self, number: int) -> bytes | None:
        for path in self._newest_first(number):
            if _is_whole(checkpoint := path.read_bytes()):
                return checkpoint
            path.unlink()
        return None

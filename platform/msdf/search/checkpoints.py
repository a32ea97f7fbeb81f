"""Recovery checkpoints of running trials: the newest two of each, so that a torn one costs one interval."""

import io
import zipfile
from pathlib import Path

from msdf.files import replacing


def _is_whole(checkpoint: bytes) -> bool:
    try:
        return zipfile.ZipFile(io.BytesIO(checkpoint)).testzip() is None  # torch.save writes a zip, with checksums
    except Exception:  # damage to a header can raise nearly anything
        return False


class Checkpoints:
    def __init__(self, out: Path) -> None:
        self.directory = out / "checkpoints"

    def _newest_first(self, number: int) -> list[Path]:
        return sorted(self.directory.glob(f"{number}-{'[0-9]' * 12}.pt"), reverse=True)

    def save(self, number: int, step: int, checkpoint: bytes) -> None:
        with replacing(self.directory / f"{number}-{step:012}.pt") as scratch:
            scratch.write_bytes(checkpoint)
        for older in self._newest_first(number)[2:]:
            older.unlink()

    def latest(self, number: int) -> bytes | None:
        for path in self._newest_first(number):
            if _is_whole(checkpoint := path.read_bytes()):
                return checkpoint
            path.unlink()
        return None

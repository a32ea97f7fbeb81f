"""Which parent run a study's folder continues, once it may have been moved or copied."""

import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from msdf.config.secrets import public_uri
from msdf.environment import lasting_directory
from msdf.errors import UserError
from msdf.files import read_json
from msdf.search.folder import StudyFolder

_HOST, _FOLDER, _BACKUP = "msdf.host", "msdf.folder", "msdf.backup"


@dataclass
class Owner:
    """Tells a folder's parent run from those of its copies, which have the same study id and may share its store."""

    out: Path
    study_id: str
    tags: dict[str, str]  # put on the parent run, to name the last folder that wrote to it
    last_out: Path
    last_parent: str | None

    @classmethod
    def of(cls, folder: StudyFolder, storage: str | None) -> "Owner":
        """Call this before the new run replaces summary.json."""
        out, last = folder.out.resolve(), {}
        with suppress(OSError, ValueError):
            last = read_json(folder.summary)
        tags = {_HOST: socket.gethostname(), _FOLDER: out.as_uri()}
        tags |= {_BACKUP: f"{public_uri(storage)} {out.name}"} if storage else {}
        last_out = (lasting_directory() / last.get("out", out)).resolve()
        return cls(out, folder.header()["id"], tags, last_out, last.get("mlflow", {}).get("parent_run_id"))

    def wrote(self, parent: Any) -> bool:
        return all(parent.data.tags.get(key) == self.tags[key] for key in (_HOST, _FOLDER))

    def candidates(self, parents: list[Any]) -> list[Any]:
        last = [parent for parent in parents if parent.info.run_id == self.last_parent]
        return last or sorted(parents, key=lambda parent: not self.wrote(parent))

    def may_continue(self, parent: Any, is_ahead: bool) -> bool:
        """`is_ahead` means that the parent has trials that this folder lacks. Continuing it would delete their runs."""
        tags, name = parent.data.tags, parent.info.run_name
        if _FOLDER in tags:
            places = {Path(unquote(tags[_FOLDER].removeprefix("file://")))}
            same_place, same_host = places == {self.out}, tags.get(_HOST) == self.tags[_HOST]
        else:  # msdf 0.1.0 left only the folder's name
            places = {self.last_out, self.out.parent / name}
            same_place, same_host = places == {self.out}, True
        if any(map(self._holds_the_study, places - {self.out})):
            return False
        if (same_place and same_host) or (_BACKUP in tags and tags[_BACKUP] == self.tags.get(_BACKUP)):
            return True  # even if ahead: the folder may come from an older backup
        # The original may still exist on another machine. The same path counts too, as a container's host name changes.
        return not is_ahead and (same_host or same_place)

    def _holds_the_study(self, place: Path) -> bool:
        with suppress(UserError, OSError, ValueError, LookupError, TypeError):
            return not place.samefile(self.out) and StudyFolder(place).header()["id"] == self.study_id
        return False

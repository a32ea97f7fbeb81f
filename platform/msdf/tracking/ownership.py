"""Which runs are a folder's own, in a store that its copies may share. A copy has its original's study id."""

import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from msdf.config.paths import lasting_directory
from msdf.config.secrets import public_uri
from msdf.errors import UserError
from msdf.files import read_json
from msdf.search.folder import StudyFolder

_HOST, _FOLDER, _BACKUP = "msdf.host", "msdf.folder", "msdf.backup"


@dataclass
class Owner:
    out: Path
    study_id: str
    tags: dict[str, str]  # for the parent run, which so names the last folder that wrote to it
    last_out: Path
    last_parent: str | None

    @classmethod
    def of(cls, folder: StudyFolder, storage: str | None) -> "Owner":
        """To be called before this run replaces summary.json."""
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
        """`is_ahead` if the parent has trials that this folder lacks, whose runs going on with it would delete."""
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
            return True  # perhaps restored, from a backup that was behind
        # Whether the original is still on another machine cannot be seen. A container's name changes, its paths do not.
        return not is_ahead and (same_host or same_place)

    def _holds_the_study(self, place: Path) -> bool:
        with suppress(UserError, OSError, ValueError, LookupError, TypeError):
            return not place.samefile(self.out) and StudyFolder(place).header()["id"] == self.study_id
        return False

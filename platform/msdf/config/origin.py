"""What a stored study began with, and keeps whatever the hub or a later msdf would choose now."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msdf.config.base import Settings

# How 0.1.0 read data, in the keys that came after it.
_FIRST_READING = {"data.same_text": "exact", "data.task": "classification", "data.split": "none"}
FILES_OF = "the files of "


@dataclass(frozen=True)
class Origin:
    """The default is a new study's."""

    defaults: Settings = field(default_factory=dict)
    commits: dict[str, str] = field(default_factory=dict)  # by encoder; 0.1.0 recorded the last part of its name
    # An ablation's seeds skip these, which its `start_from` had used. It is empty only where 0.1.0 began the ablation,
    # which took the search's seed and gave its settings to every encoder.
    spent_seeds: list[int] | None = None

    @classmethod
    def of(cls, header: dict[str, Any]) -> "Origin":
        job, identity = header["job"], header["identity"]
        by_name = {key.removeprefix(FILES_OF): value for key, value in identity.items() if key.startswith(FILES_OF)}
        return cls(
            header.get("defaults", _FIRST_READING),
            header.get("commits", by_name),
            header.get("spent_seeds", [] if header["kind"] == "ablate" and job["ablation"]["start_from"] else None),
        )

    def commit_of(self, source: str) -> str | None:
        return self.commits.get(source) or self.commits.get(Path(source).name)

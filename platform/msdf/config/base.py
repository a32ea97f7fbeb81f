"""What every group of settings has in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict

Settings = dict[str, Any]
"""Values by dotted key, such as {"train.lr": 3e-5}."""


def as_list(value: Any) -> list[Any]:
    """One value may stand for a list of one."""
    return list(value) if isinstance(value, list | tuple) else [value]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

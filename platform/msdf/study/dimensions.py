"""A search space as it is written."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, ValidationError, model_validator

from msdf.config.base import Section
from msdf.config.documents import SPACES, mapping_of
from msdf.config.request import Request
from msdf.config.validation import check_keys
from msdf.errors import UserError

_Values = Annotated[list[Any], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class Dimension(Section):
    choices: list[Any] | None = Field(None, min_length=1)
    coverage: list[Annotated[float, Field(gt=0, le=1)]] | None = Field(None, min_length=1)
    low: float | None = None
    high: float | None = None
    step: PositiveFloat | None = None
    log: bool = False
    relative: bool = False  # low and high are multiples of the recipe's value
    when: dict[str, _Values] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _one_form(self) -> "Dimension":
        ranged = self.low is not None or self.high is not None
        if [self.choices is not None, self.coverage is not None, ranged].count(True) != 1:
            raise ValueError("give a list of choices, or low and high")
        if ranged and (self.low is None or self.high is None or self.low >= self.high):
            raise ValueError("a range needs a low that is below its high")
        if self.log and (self.step or not self.low or self.low < 0):
            raise ValueError("a log range needs a low above 0, and no step")
        return self


def read_space(request: Request) -> dict[str, Dimension]:
    """The job's space as written, with its keys checked. Needs neither the data nor the encoder."""
    arch = request.job.model.arch
    named = request.job.search.space or (arch if arch in ("msdf", "attention_pool") else "basic")
    dimensions = _parse_dimensions(mapping_of(named, SPACES, "search space"))
    searched_archs = dimensions["model.arch"].choices if "model.arch" in dimensions else None
    conditions = [key for dimension in dimensions.values() for key in dimension.when]
    check_keys([*dimensions, *conditions], map(str, searched_archs or [arch]))
    return dimensions


def _parse_dimensions(document: dict[str, Any]) -> dict[str, Dimension]:
    dimensions = {}
    for key, written in document.items():
        check_varies(key, "search.space")
        try:
            form = (
                written
                if isinstance(written, dict)
                else {"choices": written if isinstance(written, list) else [written]}
            )
            dimensions[key] = Dimension.model_validate(form)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join([key, *map(str, problem["loc"])])
            raise UserError(f"search.space: {place}: {problem['msg'].removeprefix('Value error, ')}.") from None
    if not dimensions:
        raise UserError("search.space has no keys to search.")
    return dimensions


def check_varies(key: str, where: str) -> None:
    if not key.startswith(("model.", "train.")) or key in ("model.trust_remote_code", "train.seed"):
        raise UserError(
            f"{where}: '{key}' cannot vary between trials. Model and training keys can, written in full, "
            "such as model.dropout and train.lr."
        )

"""A search space as it is written. Every mistake that needs neither the data nor the encoder is found here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, ValidationError, model_validator

from msdf.config.base import Section, as_list
from msdf.config.documents import SPACES, mapping_of
from msdf.config.request import Request, anchored
from msdf.config.schema import SECTIONS, check_keys, flatten, keys_for, typed_value
from msdf.errors import UserError, within
from msdf.models.heads.options import RECIPE_KEYS, options_class

# Drawn before the rest, whose ranges and existence depend on them.
STRUCTURAL = ("model.arch", "model.encoder", "model.revision")


@dataclass(frozen=True)
class Dimension:
    """How one key is searched: by `choices`, by `coverage`, or between `low` and `high`."""

    when: dict[str, list[Any]]
    choices: list[Any] | None
    coverage: list[float] | None
    low: Any
    high: Any
    step: float | None
    log: bool
    relative: bool  # low and high are multiples of the recipe's value
    whole: bool = False


class _Written(Section):
    choices: list[Any] | None = Field(None, min_length=1)
    coverage: list[Annotated[float, Field(gt=0, le=1)]] | None = Field(None, min_length=1)
    low: float | None = None
    high: float | None = None
    step: PositiveFloat | None = None
    log: bool = False
    relative: bool = False
    when: dict[str, Annotated[list[Any], BeforeValidator(as_list)]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _one_form(self) -> "_Written":
        ranged = self.low is not None or self.high is not None
        if [self.choices is not None, self.coverage is not None, ranged].count(True) != 1:
            raise ValueError("give a list of choices, or low and high")
        if not ranged and (self.log or self.step or self.relative):
            raise ValueError("log, step and relative go with low and high")
        if ranged and (self.low is None or self.high is None or self.low >= self.high):
            raise ValueError("a range needs a low and a high, with the low below its high")
        if self.log and (self.low or 0) <= 0:
            raise ValueError("a log range needs a low above 0")
        if self.step and (self.log or self.relative):
            raise ValueError("a log or relative range takes no step")
        return self


def read_space(request: Request, beside: Sequence[str] = ()) -> dict[str, Dimension]:
    """The job's space, in the order in which its keys are drawn. It may hold keys of the architectures `beside`."""
    arch, named = request.job.model.arch, request.job.search.space
    if named is None:
        named = options_class(arch).default_space
    document, home = mapping_of(named, request.home, SPACES, "search space")
    with within("search.space"):
        written = {key: _parse(key, form, home) for key, form in flatten(document).items()}
        if not written:
            raise UserError("it has no keys to search.")
        archs = [arch, *beside]
        if "model.arch" in written and (choices := written["model.arch"].choices):
            archs = [*map(str, choices), *archs * ("model.arch" in request.given)]
        check_keys([*written, *(name for each in written.values() for name in each.when)], archs)
        order = sorted(written, key=lambda key: key not in STRUCTURAL)
        dimensions = {key: _checked(key, written[key], archs, order) for key in order}
    request.check_options([arch] if "model.arch" in request.pinned else archs)
    return dimensions


def check_varies(key: str) -> None:
    if not key.startswith(("model.", "train.")) or key in ("model.trust_remote_code", "train.seed"):
        raise UserError(f"{key} cannot vary between trials. Keys such as model.dropout and train.lr can.")


def _parse(key: str, form: Any, home: Path) -> Dimension:
    try:
        written = _Written.model_validate(form if isinstance(form, dict) else {"choices": as_list(form)})
    except ValidationError as error:
        problem = error.errors()[0]
        place, rule = ".".join([key, *map(str, problem["loc"])]), problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            rule = f"no such field. A key takes {', '.join(_Written.model_fields)}"
        raise UserError(f"{place}: {rule}.") from None

    def found(name: str, values: list[Any]) -> list[Any]:
        return [anchored({name: value}, home)[name] for value in values]

    when = {name: found(name, values) for name, values in written.when.items()}
    return replace(Dimension(**dict(written)), when=when, choices=written.choices and found(key, written.choices))


def _checked(key: str, dimension: Dimension, archs: list[str], order: list[str]) -> Dimension:
    def owner(name: str) -> str:
        return next(arch for arch in archs if name in keys_for(arch))

    def values(name: str, written: list[Any]) -> list[Any]:
        return [typed_value(name, value, owner(name)) for value in written]

    check_varies(key)
    if later := [name for name in dimension.when if name in order[order.index(key) :]]:
        raise UserError(f"{key} depends on {later[0]}, which must come before it.")
    if dimension.coverage and key != "train.max_length":
        raise UserError(f"coverage chooses train.max_length, not {key}.")
    if dimension.relative and key not in RECIPE_KEYS:
        raise UserError(f"only {', '.join(RECIPE_KEYS)} can be relative to the recipe, not {key}.")
    dimension = replace(dimension, when={name: values(name, wanted) for name, wanted in dimension.when.items()})
    if dimension.choices:
        return replace(dimension, choices=values(key, dimension.choices))
    if dimension.coverage or dimension.relative:
        return dimension
    types = _json_types(key, owner(key))
    if not types & {"integer", "number"}:
        raise UserError(f"{key} is not a number, so it takes a list of choices and no range.")
    if "integer" in types and (dimension.step or 1) % 1:
        raise UserError(f"{key} is a whole number, so its step must be one too.")
    low, high = values(key, [dimension.low, dimension.high])
    return replace(dimension, low=low, high=high, whole="integer" in types)


def _json_types(key: str, arch: str) -> set[str]:
    section, _, name = key.partition(".")
    fields = SECTIONS[section] if name in SECTIONS[section].model_fields else options_class(arch)
    schema = fields.model_json_schema()["properties"][name]
    return {form.get("type") for form in schema.get("anyOf", [schema])}

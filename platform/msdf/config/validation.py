"""Settings to a checked job, or one message that says what is wrong with them."""

from collections.abc import Iterable

from pydantic import ValidationError

from msdf.config.architectures import BUILT_IN, options_class
from msdf.config.base import Settings
from msdf.config.schema import SECTIONS, Job, nest
from msdf.errors import UserError, nearest

# What other tools call our keys, where spelling alone would not find them.
_ALIASES = {"learning_rate": "train.lr", "n_trials": "search.trials", "num_samples": "search.trials"}


def keys_for(arch: str) -> set[str]:
    """Every key that a job with this architecture can have."""
    keys = {f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields}
    return keys | {"out", "seed"} | {f"model.{key}" for key in options_class(arch).model_fields}


def arch_of(settings: Settings) -> str:
    return str(settings.get("model.arch", "msdf"))


def check_keys(keys: Iterable[str], archs: Iterable[str]) -> None:
    """Refuse a key that none of the architectures has."""
    archs = list(archs)
    known = set().union(*map(keys_for, archs))
    for key in keys:
        if key in known:
            continue
        if key in SECTIONS:
            example = next(iter(SECTIONS[key].model_fields))
            raise UserError(f"'{key}' is a section, not a key. Set a key inside it, such as {key}.{example}.")
        if owners := [arch for arch in BUILT_IN if key in keys_for(arch)]:
            raise UserError(f"{key} is an option of {', '.join(owners)}, not of {' or '.join(archs)}.")
        leaf = key.rpartition(".")[2]
        same_leaf = _ALIASES.get(leaf) or next((k for k in sorted(known) if k.rpartition(".")[2] == leaf), None)
        hint = f" Did you mean '{same_leaf}'?" if same_leaf else nearest(key, known)
        raise UserError(f"Unknown key '{key}'.{hint}")


def make_job(settings: Settings) -> Job:
    check_keys(settings, [arch_of(settings)])
    try:
        return Job.model_validate(nest(settings))
    except ValidationError as error:
        problems = error.errors()
        place = problems[0]["loc"][:2]
        key = ".".join(map(str, place))
        rules = dict.fromkeys(p["msg"].removeprefix("Input ") for p in problems if p["loc"][:2] == place)
        raise UserError(f"{key} is {settings.get(key)!r}, but it {', or '.join(rules)}.") from None


def applicable(settings: Settings) -> Settings:
    """The settings without the options that their architecture lacks."""
    known = keys_for(arch_of(settings))
    return {key: value for key, value in settings.items() if key in known}

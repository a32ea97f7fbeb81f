"""Settings to a checked job, or one message that says what is wrong with them."""

import difflib
from collections.abc import Collection, Iterable
from typing import Any

from pydantic import ValidationError

from msdf.config.base import Settings
from msdf.config.schema import SECTIONS, Job, nest
from msdf.config.secrets import URI_KEYS
from msdf.errors import UserError
from msdf.models.heads.options import BUILT_IN, DEFAULT_ARCH, options_class

# What other tools call our keys, where spelling alone would not find them.
_ALIASES = {
    "learning_rate": "lr",
    "n_trials": "trials",
    "num_samples": "trials",
    "num_train_epochs": "epochs",
    "output": "out",
    "output_dir": "out",
    "timeout": "minutes",
}


def keys_for(arch: str) -> set[str]:
    """Every key that a job with this architecture can have."""
    keys = {f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields}
    return keys | {"out", "seed"} | {f"model.{key}" for key in options_class(arch).model_fields}


def arch_of(settings: Settings) -> str:
    return str(settings.get("model.arch", DEFAULT_ARCH))


def check_keys(keys: Iterable[str], archs: Iterable[str]) -> None:
    """Refuse a key that none of the architectures has."""
    archs = list(dict.fromkeys(archs))
    known = set().union(*map(keys_for, archs))
    for key in keys:
        if key in known:
            continue
        if key in SECTIONS:
            example = f"{key}.{next(iter(SECTIONS[key].model_fields))}"
            other = " A training file is data.train." if key == "train" else ""
            raise UserError(f"'{key}' is a section, not a key. Set a key inside it, such as {example}.{other}")
        if owners := [arch for arch in BUILT_IN if key in keys_for(arch)]:
            raise UserError(f"{key} is an option of {', '.join(owners)}, and model.arch is {' or '.join(archs)}.")
        meant = " or ".join(f"'{name}'" for name in _nearest_keys(key, known))
        raise UserError(f"Unknown key '{key}'." + (f" Did you mean {meant}?" if meant else ""))


def _nearest_keys(key: str, known: Collection[str]) -> list[str]:
    """The right name in a wrong section is as common a slip as a wrong name in the right one."""
    section, _, name = key.lower().replace("-", "_").rpartition(".")
    by_name: dict[str, list[str]] = {}
    for each in sorted(known):
        by_name.setdefault(each.rpartition(".")[2], []).append(each)
    if names := difflib.get_close_matches(_ALIASES.get(name, name), by_name, n=1, cutoff=0.8 if section else 0.6):
        return [each for each in by_name[names[0]] if each.startswith(f"{section}.")] or by_name[names[0]]
    return difflib.get_close_matches(key.lower(), known if section else SECTIONS, n=1)


def make_job(settings: Settings) -> Job:
    check_keys(settings, [arch_of(settings)])
    try:
        return Job.model_validate(nest(settings))
    except ValidationError as error:
        problems = error.errors()
        place = problems[0]["loc"][:2]
        key = ".".join(map(str, place))
        rules = dict.fromkeys(
            problem["msg"].removeprefix("Input ").removeprefix("Value error, ").partition(", unable to")[0]
            for problem in problems
            if problem["loc"][:2] == place
        )
        value = settings.get(key)
        shown = "empty" if value is None else "set" if key in URI_KEYS else repr(value)  # a URI may hold a password
        raise UserError(f"{key} is {shown}, but it {', or '.join(rules)}.{_hint(key, value)}") from None


def _hint(key: str, value: Any) -> str:
    if isinstance(value, list | dict) and key.startswith(("model.", "train.")):
        return " To try several values, put the key in search.space."
    return " For no value, write null." if str(value).lower() == "none" and value else ""


def typed(key: str, value: Any, arch: str) -> Any:
    """One key's value, checked and converted as a job would."""
    return make_job({"model.arch": arch, key: value}).settings()[key]


def applicable(settings: Settings) -> Settings:
    """The settings without the options that their architecture lacks."""
    known = keys_for(arch_of(settings))
    return {key: value for key, value in settings.items() if key in known}

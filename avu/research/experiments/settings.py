"""From what Hydra composed, or a run folder recorded, to a checked `Config` and its parts."""

import difflib
import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from flax.traverse_util import flatten_dict
from pydantic import ValidationError

from avu.core.errors import InputError
from avu.core.user_code import BUILT_IN, arguments_of
from avu.models.catalogue import Custom, Likelihood
from avu.research.config import PLUG_INS, Config, Part, Section
from avu.research.training.tasks import check_kinds
from avu.statistics.state import rung_height
from avu.unlearners.erasure import CustomUnlearner, UpdateRule

# Presets set these for whatever part is in place.
_FROM_PRESETS = {"network": ("width", "depth")}
_Section = TypeVar("_Section", bound=Section)


def checked(settings: Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Checks a run's settings before anything is written.

    Args:
        settings: What Hydra composed, or what a run folder recorded.
        overrides: The command line, which tells a user's own settings from inherited ones.

    Returns:
        The settings with their types. A replaced part loses the keys of the one that it replaces.

    Raises:
        InputError: For an unknown key or a bad value, in one line that names it.
    """
    typed = {override_key(override) for override in overrides}
    parts = {
        group: _without_inherited(group, settings[group], typed)
        for group in PLUG_INS
        if isinstance(settings.get(group), Mapping) and "_target_" in settings[group]
    }
    try:
        config = Config.model_validate({**settings, **parts})
    except ValidationError as error:
        raise InputError(_explained(error.errors()[0], settings)) from error
    for key, least in (("width", 1), ("depth", 2)):
        value = config.network.node.get(key, least)
        if config.network.target in BUILT_IN and (type(value) is not int or value < least):
            raise InputError(f"network.{key} must be a whole number from {least}, not {value!r}")
    for group in ("statistic", "tasks"):
        part = getattr(config, group)
        if part.built_in and part.model_extra:
            raise InputError(f"there is no setting {group}.{next(iter(part.model_extra))}")
    if not config.tasks.prior_predictive:
        if not (shapes := list(filter(None, config.tasks.shapes.values()))):
            raise InputError("tasks.shapes is empty, so there is nothing to train on")
        if all(shape.every > 1 for shape in shapes):
            raise InputError("one of tasks.shapes must take part in every step")
    takes_rate = "learning_rate" in arguments_of(config.optimizer.target)
    ignores_rate = "learning_rate" in config.optimizer.node or not takes_rate
    if "training.learning_rate" in typed and ignores_rate:
        raise InputError(f"training.learning_rate would do nothing with {config.optimizer.node}")
    rung_height(config.statistic.rung)
    check_kinds(config.requests.kinds)
    check_kinds(config.tasks.kinds)
    return config


def checked_recipe(kind: type[_Section], config: Config) -> _Section:
    """Checks the keys of a recipe that declares them in its own file, and returns its section."""
    settings = config.model_dump()
    try:
        return kind.model_validate(settings["recipe"])
    except ValidationError as errors:
        error = errors.errors()[0]
        place = "recipe", config.recipe.name, *error["loc"]
        raise InputError(_explained({**error, "loc": place}, settings)) from errors


def override_key(override: str) -> str:
    """Returns the key of a Hydra override, such as `seed` for `+seed=1`."""
    return override.split("=")[0].lstrip("+~")


def instantiate(part: Part) -> Any:
    """Builds a model, a learner or a method, and wraps a user's likelihood or update rule."""
    built = part.build()
    if isinstance(built, Likelihood):
        return Custom.of(built)
    return CustomUnlearner.of(built) if isinstance(built, UpdateRule) else built


def mlp_size(config: Config) -> tuple[int, int]:
    """Returns the width and the depth, for a recipe that has a network of its own."""
    settings = dict(config.network.model_extra or {})
    size = settings.pop("width"), settings.pop("depth")
    if settings or not config.network.with_draw:
        raise InputError(
            f"the {config.recipe.name} recipe reads only network.width and network.depth"
        )
    return size


def _without_inherited(group: str, section: Mapping[str, Any], typed: set[str]) -> dict[str, Any]:
    """A class gets no setting that was meant for the one it replaces, unless it asks for it."""
    arguments, own = arguments_of(str(section["_target_"])), _fields(group)
    replaced = f"{group}._target_" in typed and section["_target_"] not in BUILT_IN

    def wanted(key: str) -> bool:
        if key in own or any(f"{name}.".startswith(f"{group}.{key}.") for name in typed):
            return True
        if key in arguments:
            return not replaced or arguments[key].default is inspect.Parameter.empty
        return not (f"{group}._target_" in typed or key in _FROM_PRESETS.get(group, ()))

    return {key: value for key, value in section.items() if wanted(key)}


def _fields(group: str) -> set[str]:
    section: Any = Config.model_fields[group].annotation
    return {field.alias or name for name, field in section.model_fields.items()}


def _explained(error: Any, settings: Mapping[str, Any]) -> str:
    place = list(error["loc"])
    if place[0] == "recipe":  # pydantic adds the recipe's name, which is no key
        del place[1:2]
    *outer, last = place
    key = ".".join(map(str, place))
    if error["type"] == "extra_forbidden":
        siblings = functools.reduce(lambda node, name: node[name], outer, settings)
        known = [".".join([*outer, name]) for name in siblings if name != last] + [*PLUG_INS]
        close = [last] if last in PLUG_INS else difflib.get_close_matches(key, known, 1, 0.8)
        return f"there is no setting {key}" + "".join(f"; did you mean {name}?" for name in close)
    if error["type"] == "missing":
        return f"the setting {key} is missing; a yaml can inherit it through its defaults list"
    if error["type"] == "union_tag_invalid":
        return "unknown recipe {tag!r}; choose from {expected_tags}".format_map(error["ctx"])
    demand = re.sub(r"^(\w+ should|Value error, must)", "must", error["msg"])
    return f"{key} {demand}, not {error['input']!r}"


def first_difference(then: Config, now: Config) -> str | None:
    """Compares the settings that decide a run's trained weights.

    Args:
        then, now: The settings of a checkpoint, and those of the run that would resume from it.

    Returns:
        The dotted key of one that differs, or None if the run may resume.
    """
    sections = ["seed", "model", "learner", "training", "recipe", "family", *PLUG_INS]
    # Beyond the main experiment, tasks can come from the evaluated table's own source.
    sections += ["data", "requests"] if now.recipe.name != "amortized" else []
    sections += ["data"] if now.tasks.prior_predictive else []
    return first_among(sections, then, now, ignored=("recipe.steps",))


def first_among(
    keys: Sequence[str], then: Config, now: Config, ignored: tuple[str, ...] = ()
) -> str | None:
    """Gives the first dotted key at or under one of `keys` whose two values differ, if any does.

    A key under one of `ignored` counts only if both configs have it.
    """
    flat = (flatten_dict(config.model_dump()).items() for config in (then, now))
    old, new = ({".".join(map(str, path)): value for path, value in own} for own in flat)
    compared = (key for key in new | old if not under(key, ignored) or key in old.keys() & new)
    return next(
        (key for key in compared if under(key, keys) and old.get(key) != new.get(key)), None
    )


def under(key: str, sections: Sequence[str]) -> bool:
    """Says whether a dotted key is one of these, or lies under one."""
    return f"{key}.".startswith(tuple(f"{section}." for section in sections))

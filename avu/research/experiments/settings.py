"""From what Hydra composed, or a run folder recorded, to a checked `Config` and its parts."""

import difflib
import functools
import hashlib
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from avu.core.errors import InputError
from avu.core.user_code import arguments_of, resolve
from avu.models.catalogue import Custom, Likelihood
from avu.research.config import PLUG_INS, Config, Part
from avu.research.training.tasks import check_kinds
from avu.statistics.state import rung_height
from avu.unlearners.erasure import CustomUnlearner, UpdateRule

# Presets set these for whatever part is in place.
_FROM_PRESETS = {"network": ("width", "depth")}
_OF_VERSION_1 = {**_FROM_PRESETS, "objective": ("name",)}


def checked(settings: Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """`overrides` is the command line, which tells a user's own settings from inherited ones."""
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
        if config.network.target.startswith("avu.") and (type(value) is not int or value < least):
            raise InputError(f"network.{key} must be a whole number from {least}, not {value!r}")
    for group in ("statistic", "tasks"):
        part = getattr(config, group)
        if part.built_in and part.model_extra:
            raise InputError(f"there is no setting {group}.{next(iter(part.model_extra))}")
    if not (any(config.tasks.shapes.values()) or config.tasks.prior_predictive):
        raise InputError("tasks.shapes is empty, so there is nothing to train on")
    if all(shape.every > 1 for shape in filter(None, config.tasks.shapes.values())) and not (
        config.tasks.prior_predictive
    ):
        raise InputError("one of tasks.shapes must take part in every step")
    takes_rate = "learning_rate" in arguments_of(config.optimizer.target)
    if "training.learning_rate" in typed and (
        "learning_rate" in config.optimizer.node or not takes_rate
    ):
        raise InputError(f"training.learning_rate would do nothing with {config.optimizer.node}")
    rung_height(config.statistic.rung)
    check_kinds(config.requests.kinds)
    check_kinds(config.tasks.kinds)
    return config


def override_key(override: str) -> str:
    return override.split("=")[0].lstrip("+~")


def instantiate(part: Part) -> Any:
    """A model, a learner or a method. A user's likelihood or update rule is wrapped."""
    built = part.build()
    if isinstance(built, Likelihood):
        return Custom.of(built)
    return CustomUnlearner.of(built) if isinstance(built, UpdateRule) else built


def mlp_size(config: Config) -> tuple[int, int]:
    """The width and the depth, for a recipe that has a network of its own."""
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
    replaced = f"{group}._target_" in typed and not section["_target_"].startswith("avu.")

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


def _place(error: Any) -> list[Any]:
    """The keys that lead to it. Pydantic adds the name of a recipe, or of a member of a union."""
    place = list(error["loc"])
    return place[:1] + place[2:] if place[0] == "recipe" else place


def _explained(error: Any, settings: Mapping[str, Any]) -> str:
    *outer, last = place = _place(error)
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


def from_version_1(record: Mapping[str, Any]) -> dict[str, Any]:
    """A version 1 run recorded any key that it was given, and ignored those it did not know."""
    settings = json.loads(json.dumps(record))
    settings.pop("optimizer", None)
    for group in PLUG_INS[:-1]:
        known = _fields(group) - {"_target_"} | {*_OF_VERSION_1.get(group, ())}
        settings[group] = {key: value for key, value in settings[group].items() if key in known}
    try:
        Config.model_validate(settings)
    except ValidationError as errors:
        for error in errors.errors():
            if error["type"] == "extra_forbidden":
                *outer, last = _place(error)
                del functools.reduce(lambda node, name: node[name], outer, settings)[last]
    return settings


def fingerprint(config: Config) -> str:
    """Of all that decides the weights: settings, and the source of a user's own parts.

    It leaves out where avu keeps its classes, and any setting that has its default in `Config`.
    """
    settings = config.model_dump(exclude_defaults=True)
    text = re.sub(r'"avu\.[\w.]*\.(\w+)"', r'"avu.\1"', _deciding(settings, "optimizer"))
    for part in (getattr(config, group) for group in PLUG_INS):
        if not part.target.startswith(("avu.", "optax.")):
            with suppress(OSError, TypeError):  # it has no source
                text += inspect.getsource(resolve(part.target))
    return hashlib.sha256(text.encode()).hexdigest()


def version_1_fingerprint(record: Mapping[str, Any]) -> str:
    return hashlib.sha256(_deciding(record).encode()).hexdigest()


def _deciding(settings: Mapping[str, Any], *more: str) -> str:
    keys = ["seed", "model", "learner", "statistic", "objective", "tasks", "network", "training"]
    # Beyond the main experiment, tasks can come from the evaluated table's own source.
    keys += ["recipe", "data", "requests"] if "recipe" in settings else []
    keys += ["data"] if settings["tasks"].get("prior_predictive") else []
    return json.dumps({key: settings.get(key) for key in (*keys, *more)}, sort_keys=True)

"""Upgrades the `config.yaml` of a run folder of formats 1 to 3, and the command that resumes it."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from avu.core.errors import warn
from avu.core.user_code import BUILT_IN
from avu.migrations import scrubber

# Format 1 recorded any key that it was given. Format 2 holds no unknown key, and names its parts by
# their modules. Format 3 names the built-in ones as `core.user_code.BUILT_IN` does. Format 4
# has a `family`, its `exact_draws` trains the flow in place of a map of draws, and its scrubs have
# steps that were set by the clock.
VERSION = 4
_TRAINING_FILES = "config.yaml", "checkpoint.npz", "weights.npz", "metrics.jsonl", "report.json"

# A class was saved under several modules, and always under the same name.
_NAMES = {
    "Logistic": "logistic", "Probit": "probit", "Poisson": "poisson", "Softmax": "softmax",
    "Linear": "linear", "KnownNoiseLinear": "linear_known_noise", "GaussianMean": "gaussian_mean",
    "NegativeBinomial": "negative_binomial", "Gamma": "gamma", "StudentT": "student_t",
    "Ordinal": "ordinal", "Variational": "variational", "Laplace": "laplace",
    "Conjugate": "conjugate", "structured": "structured", "DeepSets": "deep_sets",
    "pretrained": "pretrained", "Statistic": "statistic", "Eubo": "eubo", "Simulator": "simulator",
    "clipped_sgd": "clipped_sgd", "Unchanged": "unchanged", "Influence": "influence",
    "Newton": "newton", "Cubic": "cubic", "PerRequestEubo": "per_request_eubo",
    "ReverseKl": "reverse_kl", "Importance": "importance", "Policy": "policy",
}  # fmt: skip
# The keys that format 1 read, in each section that cannot hold others now. * is any name.
_DATA = "name path target id offset features categorical missing standardize prior_scale"
_READ_BY_FORMAT_1 = {
    "": "seed run_dir run model learner network statistic objective tasks training data requests "
    "evaluation method tracking recipe overrides",
    "network": "width depth",
    "statistic": "rung requests",
    "objective": "name draws",
    "tasks": "reference prior_predictive min_rows max_rows raw_share restandardized_share kinds "
    "max_fraction shapes",
    "tasks.reference": f"{_DATA} test_fraction",
    "tasks.prior_predictive": "batch max_rows",
    "tasks.shapes.*": "parameters rows erased batch links classes",
    "training": "steps learning_rate steps_per_round requests_per_table validation_batches threads",
    "data": f"{_DATA} test_fraction",
    "requests": "kinds fraction count links restandardize seed",
    "evaluation": "draws cache_dir confidence certificates size_fractions audit_trials shadow_fits "
    "nuts_draws policy",
    "recipe": "name setup thresholds families erased alphas rows tables extractor module hidden "
    "sgd statistic kinds members pool_fraction batch sweep tuning",
    "recipe.sgd": "epochs batch learning_rate decay",
}


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a run's saved config in today's format.

    Args:
        record: The contents of `config.yaml`. That of a failed job may lack any setting.

    Returns:
        The same settings. If the run's method has been replaced, the key `notice` says so, for
        whoever runs it again.
    """
    if (version := record["format_version"]) >= VERSION:
        return record
    record = copy.deepcopy(record)
    if version == 1:
        record = _without_unread(record, "")
        record["optimizer"] = {"_target_": "optax.contrib.muon", "weight_decay": 0.02}
    recipe = record.get("recipe") or {}
    record["family"] = {"name": "gaussian"}
    if recipe.get("name") == "exact_draws":
        count = record.get("requests", {}).get("count", 1)
        settings = {"certificates": False, "size_fractions": [], "audit_trials": 0}
        settings |= {"exact_requests": count, "nuts_requests": count}
        record |= {
            "family": {"name": "flow"},
            "evaluation": record.get("evaluation", {}) | settings,
        }
        record["notice"] = (
            "the flow has replaced this run's map of draws, so the shipped one serves"
        )
    if recipe.get("name") == "scrubbing" and version < 3:
        record["recipe"] = scrubber.upgraded_recipe(recipe)
        if record["recipe"]["tuning"] != (recipe.get("tuning") or {}):
            record["notice"] = "baselines whose grids were thinned to fit the others are left out"
    if recipe.get("name") == "scrubbing":
        record = scrubber.with_clock(record)
    if recipe.get("name") == "head":
        wide = {"name": "wide", "head": "softmax", "features": None, "sizes": None, "budget": None}
        record["recipe"] = recipe | wide
        record["training"] = record.get("training", {}) | {"steps": 0}
        record["requests"] = record.get("requests", {}) | {"count": 1}
        record["notice"] = (
            "experiment=head now keeps its head at the mode, so this run is measured by the error "
            "of the point, and not by the KL between posteriors"
        )
    return {**_renamed(record), "format_version": VERSION}


def upgraded_command(overrides: list[str]) -> list[str]:
    """Drops what a stored command of `experiment=wide` says about the tasks that it trained on."""
    if "experiment=wide" not in overrides:
        return overrides
    return [each for each in overrides if not re.match(r"[+~]*tasks[.=]", each)]


def resumed(settings: Mapping[str, Any], record: dict[str, Any], typed: set[str]) -> dict[str, Any]:
    """Gives a run that resumes the defaults that it began with, where those have changed since.

    Args:
        settings: What its command composes today.
        record: Its saved config, upgraded.
        typed: The keys that the command names, and that therefore stand.
    """
    settings, then, now = dict(settings), record.get("network", {}), settings["network"]
    if "family" not in typed and record["family"]["name"] == "gaussian":
        settings["family"] = record["family"]
    if (record.get("recipe") or {}).get("name") == "scrubbing":  # it ignored Gaussian baselines
        methods = settings["method"].items()
        own = {
            name: part for name, part in methods if part and part.get("_target_") not in BUILT_IN
        }
        settings["method"] = own
    if steps := (record.get("recipe") or {}).get("steps"):
        # The clock would give other steps each time that it was read.
        recipe = settings.get("recipe") or {}
        settings["recipe"] = recipe | {"steps": steps | recipe.get("steps", {})}
    plain = then.get("_target_") == "structured" and "universal" not in then
    if plain and now.get("universal") and not typed & {"network", "network.universal"}:
        kept = {} if "network.width" in typed else {"width": then.get("width")}
        settings["network"] = {k: v for k, v in now.items() if k != "universal"} | kept
    return settings


def retire_training(run: Path, recipe: str) -> None:
    """Sets aside the training of a method that is gone, so that today's starts afresh.

    Args:
        run: A folder that holds a checkpoint, and a readable config.
        recipe: The name of the recipe that it is about to be trained with.
    """
    record = yaml.safe_load((run / "config.yaml").read_bytes())
    then = record.get("recipe") or {}
    if then.get("name") == recipe == "scrubbing" and "steps" not in then:
        method, old = "scrub", run / ("second-scrub" if then.get("descent") else "first-scrub")
    elif then.get("name") == recipe == "exact_draws" and "family" not in record:
        method, old = "map of draws", run / "map-of-draws"
    else:
        return
    old.mkdir(exist_ok=True)
    for name in _TRAINING_FILES:
        if (run / name).exists():
            (run / name).replace(old / name)
    warn(f"this run's {method} has been replaced, so it trains afresh; its files are in {old}")


def _without_unread(node: Any, place: str) -> Any:
    if not isinstance(node, dict):
        return node
    read = _READ_BY_FORMAT_1[place].split() if place in _READ_BY_FORMAT_1 else node
    return {
        key: _without_unread(value, f"{place}.{'*' if place == 'tasks.shapes' else key}".strip("."))
        for key, value in node.items()
        if key in read
    }


def _renamed(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    node = {key: _renamed(value) for key, value in node.items()}
    if (target := str(node.get("_target_"))).startswith("avu."):
        node["_target_"] = _NAMES.get(target.rpartition(".")[2], target)
    return node

"""Which unlearner and which repairs serve a method's name, for each kind of curvature.

This is the only place that depends on the kind. Any curvature has the methods "newton",
"influence", "none" and "polish". One that has better kernels registers them with `method_for`.
"""

import functools
from typing import Any, NamedTuple

from avu.core.errors import InputError
from avu.statistics.blocks import ClassBlocks
from avu.statistics.crossed import CrossedCurvature
from avu.statistics.curvature import Curvature, Dense
from avu.statistics.inverse import StoredInverse
from avu.unlearners import blocks
from avu.unlearners.certified_removal import CertifiedRemoval, NoteGradient
from avu.unlearners.crossed import CrossedStep
from avu.unlearners.head import STEPS, HeadStep
from avu.unlearners.policy import Policy
from avu.unlearners.polish import GaussianPolish, HeadPolish, Polish
from avu.unlearners.step import Step
from avu.unlearners.unlearner import Repair, Unlearner

DEFAULT, RETRAIN = "avu", "retrain"


class Method(NamedTuple):
    """What serves a request.

    Attributes:
        name: What was asked for.
        unlearner: The update from the erased rows.
        repair: The repair that follows it, if the method reads the retained rows.
        polish: What mends a result that is not good enough.
    """

    name: str
    unlearner: Unlearner
    polish: Polish
    repair: Repair | None = None

    @property
    def reads_retained(self) -> bool:
        """Whether it cannot run without the rows that stay."""
        return self.repair is not None or self.name == RETRAIN


@functools.singledispatch
def method_for(curvature: Curvature | None, asked: Any, **options: Any) -> Method:
    """Finds what serves a method on a state with this curvature.

    Args:
        curvature: The state's.
        asked: A method's name. A dense curvature also takes an update rule or a network.
        options: For a dense curvature, the `weights` and the `dtype` of its `Policy`.

    Returns:
        The method's parts.

    Raises:
        InputError: If this kind of curvature has no such method.
    """
    _require_one_of(asked, "this state", "newton", "influence", "none")
    return Method(asked, Step("newton" if asked == DEFAULT else asked), Polish())


@method_for.register
def _(curvature: Dense | None, asked: Any, **options: Any) -> Method:
    policy = Policy.of(asked, **options)
    return Method(policy.name, policy, GaussianPolish())


@method_for.register
def _(curvature: StoredInverse, asked: Any, **options: Any) -> Method:
    repairs = {repair.name: repair for repair in (HeadPolish(), CertifiedRemoval())}
    _require_one_of(asked, "a model at its mode", *STEPS, *repairs, RETRAIN)
    if asked == CertifiedRemoval.name:
        return Method(asked, NoteGradient(), HeadPolish(), repairs[asked])
    best = "newton" if curvature.head.quadratic else "cubic"
    step = HeadStep(asked if asked in STEPS[1:] else best)
    return Method(asked, step, HeadPolish(), repairs.get(asked))


@method_for.register
def _(curvature: ClassBlocks, asked: Any, **options: Any) -> Method:
    polish = blocks.BlockPolish()
    _require_one_of(
        asked, "a model with a block for each class", *blocks.STEPS, polish.name, RETRAIN
    )
    step = blocks.BlockStep(asked if asked in blocks.STEPS else "newton")
    return Method(asked, step, polish, polish if asked == polish.name else None)


@method_for.register
def _(curvature: CrossedCurvature, asked: Any, **options: Any) -> Method:
    _require_one_of(asked, "a model with crossed factors", "newton", "none", RETRAIN)
    return Method(asked, CrossedStep(name="none" if asked == "none" else "newton"), Polish())


def _require_one_of(asked: Any, subject: str, *names: str) -> None:
    if not (isinstance(asked, str) and asked in (DEFAULT, *names)):
        known = ", ".join([DEFAULT, *names])
        raise InputError(f"{subject} has the methods {known}, and not {asked!r}")

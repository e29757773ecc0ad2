"""The models that a user can name: built in, a `Likelihood`, or a NumPyro function."""

import abc
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from avu.core.arrays import Array, Design, PerRow
from avu.core.errors import InputError
from avu.core.user_code import Static, load_code
from avu.models.families import Gamma, NegativeBinomial, Ordinal, StudentT
from avu.models.family import Family
from avu.models.glm import GeneralisedLinear, Logistic, Poisson, Probit, averaged
from avu.models.linear import Linear
from avu.models.softmax import Softmax

_KINDS = (Logistic, Softmax, Linear, Poisson, Probit, NegativeBinomial, Gamma, StudentT, Ordinal)
MODELS: dict[str, Family] = {kind.name: kind() for kind in _KINDS}
_TARGETS = ("binary", "count", "real")


class Likelihood(abc.ABC):
    """Subclass this for a model in which y depends on the columns through x.w + offset.

    Pass an instance as the `model` of `fit`, `load` or `cross_validate`. In each method, `y` holds
    targets and `predictor` holds x.w + offset, and the result has the shape of `predictor`.

    Expectations use 97 fixed nodes, a sixth of the predictor's posterior standard deviation apart,
    and miss any bend in the loss that is narrower. A "real" target is not standardised.

    Attributes:
        name: Letters, digits and underscores. Model files and trained weights record it.
        target: "binary" (y is 0 or 1), "count" or "real".
    """

    name: ClassVar[str]
    target: ClassVar[Literal["binary", "count", "real"]] = "real"

    @abc.abstractmethod
    def loss(self, y: Array, predictor: Array) -> Array:
        """-log p(y | predictor), elementwise, in JAX. It needs three derivatives."""

    @abc.abstractmethod
    def mean(self, predictor: Array) -> Array:
        """E[y | predictor], elementwise, in JAX. It must be monotone."""

    def simulate(self, rng: np.random.Generator, predictor: PerRow) -> PerRow:
        """Draw a y for each predictor, in NumPy. Only training calls this."""
        raise InputError(f"to train a network for the {self.name} model, give it a simulate method")


@dataclass(frozen=True, kw_only=True)
class Custom(GeneralisedLinear):
    """`likelihood` is None in a model that was loaded without it. A file never names code to run.

    `probe` is the loss at fixed points, by which the same code is known again.
    """

    likelihood: Static[Likelihood] | None
    name: str  # type: ignore[misc]
    target: Any  # type: ignore[misc]
    probe: tuple[float, ...]

    packaged = False

    @classmethod
    def of(cls, likelihood: Likelihood) -> "Custom":
        name, target = getattr(likelihood, "name", None), likelihood.target
        if not (isinstance(name, str) and name.isidentifier() and target in _TARGETS):
            raise InputError(
                f"{type(likelihood).__name__} needs a name of letters, digits and underscores, "
                f"and a target among {', '.join(_TARGETS)}"
            )
        probe = np.asarray(likelihood.loss(np.arange(6.0) % 2, np.linspace(-2.3, 1.7, 6)))
        if probe.shape != (6,) or not np.isfinite(probe).all():
            raise InputError(f"the loss of the {name} model must give one finite value for each y")
        probe = np.append(probe, _far_out(likelihood))
        held = Static.of(likelihood)
        return cls(likelihood=held, name=f"custom:{name}", target=target, probe=(*probe.tolist(),))

    def matches(self, other: "Custom") -> bool:
        alike = (self.name, self.target) == (other.name, other.target)
        size = min(len(self.probe), len(other.probe))  # an older file has only the first six
        return alike and np.allclose(self.probe[:size], other.probe[:size], rtol=1e-9, atol=1e-12)

    @property
    def code(self) -> Likelihood:
        if self.likelihood is None:
            raise InputError(
                f"this is a {self.name} model, and its file holds no code; name the class with "
                "--model file.py:Class, when you load it"
            )
        return self.likelihood.value

    def link_loss(self, y: PerRow, predictor: PerRow) -> PerRow:
        return self.code.loss(y, predictor)

    def response(self, predictor: PerRow) -> PerRow:
        return self.code.mean(predictor)

    def mean_response(self, mean: PerRow, variance: PerRow) -> PerRow:
        return averaged(self.response, mean, variance)

    def simulate(self, rng: np.random.Generator, scores: Design) -> tuple[PerRow, PerRow]:
        predictor = np.exp(rng.uniform(-1.2, 1.2)) * np.clip(scores[:, 0], -4, 4) + rng.normal()
        return np.asarray(self.code.simulate(rng, predictor), float), np.zeros(len(scores))


def _far_out(likelihood: Likelihood) -> PerRow:
    """The loss at targets on every scale, which shows a threshold such as Huber's."""
    y = np.arange(24.0) % 2 if likelihood.target == "binary" else np.rint(1.7 ** np.arange(24.0))
    y *= np.resize([1, 1, -1], 24) if likelihood.target == "real" else 1
    losses = np.asarray(likelihood.loss(y, np.linspace(8, -8, 24)))
    return np.nan_to_num(losses, posinf=0.0, neginf=0.0)


@dataclass(frozen=True)
class NumPyroModel:
    """A NumPyro function with its likelihood sites named. Get one from `from_numpyro`."""

    function: Callable[..., Any]
    observed: tuple[str, ...]
    temperature: float

    name = "numpyro"

    @property
    def label(self) -> str:
        return getattr(self.function, "__name__", "fn")


def from_numpyro(
    fn: Callable[..., Any] | str, observed: str | Sequence[str] = (), *, temperature: float = 1.0
) -> NumPyroModel:
    """A model for `fit` and `cross_validate`. `fn` receives the columns that its arguments name.

    Args:
        fn: A NumPyro function, or "file.py:function".
        observed: The sites that make up each row's likelihood; by default the one named like the
            target. A `factor` site gives any loss. Every other site is part of the prior.
        temperature: Multiplies the loss.

    Returns:
        An object to pass as `model`. The function is not run until it meets a table.
    """
    function = load_code(fn) if isinstance(fn, str) else fn
    try:
        inspect.signature(function)
    except (TypeError, ValueError) as error:
        raise InputError(f"from_numpyro needs a function, not a {type(fn).__name__}") from error
    single = isinstance(observed, str) or not isinstance(observed, Iterable)
    sites = (observed,) if single else tuple(observed)
    if not all(isinstance(site, str) for site in sites):
        raise InputError(f"observed must be a site's name or a list of them, not {observed!r}")
    if not (isinstance(temperature, numbers.Real) and 0 < float(temperature) < math.inf):
        raise InputError(f"temperature must be a positive number, not {temperature!r}")
    return NumPyroModel(function, tuple(dict.fromkeys(map(str, sites))), float(temperature))

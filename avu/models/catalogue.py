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
    """The base class for your own model, in which y depends on the columns through x.w + offset.

    Subclass it, and pass an instance as the `model` of `fit`, `load` or `cross_validate`. In each
    method, `y` holds targets and `predictor` holds x.w + offset, and the result has the shape of
    `predictor`.

    Averages over the posterior use 97 fixed nodes, which are a sixth of the predictor's posterior
    standard deviation apart. They miss any bend in the loss that is narrower. A "real" target is
    not standardised.

    Attributes:
        name: Letters, digits and underscores. Model files and trained weights record it.
        target: "binary" (y is 0 or 1), "count" or "real".
    """

    name: ClassVar[str]
    target: ClassVar[Literal["binary", "count", "real"]] = "real"

    @abc.abstractmethod
    def loss(self, y: Array, predictor: Array) -> Array:
        """Gives -log p(y | predictor), element by element.

        It must be written in JAX, and be three times differentiable in `predictor`.
        """

    @abc.abstractmethod
    def mean(self, predictor: Array) -> Array:
        """Gives E[y | predictor], element by element.

        It must be written in JAX. It must also be monotone, since `predict` passes the ends of the
        predictor's credible interval through it.
        """

    def simulate(self, rng: np.random.Generator, predictor: PerRow) -> PerRow:
        """Draws one y for each predictor with `rng`, in NumPy.

        Only the training of an unlearning network calls this, so a subclass may leave it out.
        """
        raise InputError(f"to train a network for the {self.name} model, give it a simulate method")


@dataclass(frozen=True, kw_only=True)
class Custom(GeneralisedLinear):
    """A user's `Likelihood`, wrapped as a generalised linear model.

    Attributes:
        likelihood: The user's object. It is None in a model that was loaded without it, since a
            file never names code to run.
        name: The likelihood's name, after "custom:".
        target: As in `Likelihood`.
        probe: The loss at fixed points, by which the same code is recognised later.
    """

    likelihood: Static[Likelihood] | None
    name: str  # type: ignore[misc]
    target: Any  # type: ignore[misc]
    probe: tuple[float, ...]

    packaged = False
    redescending = True  # nothing is known of the user's loss

    @classmethod
    def of(cls, likelihood: Likelihood) -> "Custom":
        """Wraps a likelihood, or raises `InputError` if its name, target or loss is unusable."""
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
        """Says whether two models have the same name and target, and agree at the probes."""
        alike = (self.name, self.target) == (other.name, other.target)
        size = min(len(self.probe), len(other.probe))  # an older file has only the first six
        return alike and np.allclose(self.probe[:size], other.probe[:size], rtol=1e-9, atol=1e-12)

    @property
    def code(self) -> Likelihood:
        """The user's likelihood. It raises `InputError` if the model was loaded without it."""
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
    """Gives the loss at targets on every scale, which reveals a threshold such as Huber's."""
    y = np.arange(24.0) % 2 if likelihood.target == "binary" else np.rint(1.7 ** np.arange(24.0))
    y *= np.resize([1, 1, -1], 24) if likelihood.target == "real" else 1
    losses = np.asarray(likelihood.loss(y, np.linspace(8, -8, 24)))
    return np.nan_to_num(losses, posinf=0.0, neginf=0.0)


@dataclass(frozen=True)
class NumPyroModel:
    """A NumPyro function with its likelihood sites named. Get one from `from_numpyro`.

    Its fields are that function's arguments, once they have been checked.
    """

    function: Callable[..., Any]
    observed: tuple[str, ...]
    temperature: float

    name = "numpyro"

    @property
    def label(self) -> str:
        """The function's name, for messages."""
        return getattr(self.function, "__name__", "fn")


def from_numpyro(
    fn: Callable[..., Any] | str, observed: str | Sequence[str] = (), *, temperature: float = 1.0
) -> NumPyroModel:
    """Wraps a NumPyro function as a model for `fit` and `cross_validate`.

    Each argument of the function receives the table's column of the same name, with text as codes
    from zero. An argument named `n_` and then a text column's name receives its number of levels.
    One named `features` receives the other columns as a matrix. The function must amount to a prior
    that does not depend on the rows, times one term for each row.

    Args:
        fn: A NumPyro function, or "file.py:function".
        observed: The site or sites that make up each row's likelihood. By default it is the one
            named like the target, or else the only one that has data. A `factor` site gives any
            loss. Every other site is part of the prior.
        temperature: A positive number that multiplies the log likelihood.

    Returns:
        An object to pass as `model`. The function is not run until it meets a table.

    Raises:
        InputError: If `fn` is not a function, or another argument cannot be used.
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

"""Coin flips with a Beta prior: an exact reference whose posterior is not Gaussian."""

from typing import NamedTuple

from scipy.special import betaln, digamma

from avu.errors import InputError
from avu.values.precision import Array


class Beta(NamedTuple):
    """Beta(a, b) over the probability of a one. The fields may be arrays."""

    a: Array
    b: Array

    def learn(self, ones: Array, zeros: Array) -> "Beta":
        """Bayes' rule."""
        return Beta(self.a + ones, self.b + zeros)

    def unlearn(self, ones: int, zeros: int) -> "Beta":
        """The optimal deletion rule p(W|D) / p(D_e|W) (information deletion, Theorem 1)."""
        if ones >= self.a or zeros >= self.b:
            raise InputError(f"{ones} ones and {zeros} zeros are more than {self} has learnt")
        return self.learn(-ones, -zeros)

    def expected_log_likelihood(self, ones: Array, zeros: Array) -> Array:
        """E[ones log W + zeros log(1 - W)], from E log W = digamma(a) - digamma(a + b)."""
        total = digamma(self.a + self.b)
        return ones * (digamma(self.a) - total) + zeros * (digamma(self.b) - total)

    def log_moment(self, ones: Array, zeros: Array) -> Array:
        """log E[W^ones (1 - W)^zeros] = log B(a + ones, b + zeros) - log B(a, b)."""
        return betaln(self.a + ones, self.b + zeros) - betaln(self.a, self.b)

    def kl_divergence(self, other: "Beta") -> Array:
        """KL(self || other), since other is self times W^(a' - a) (1 - W)^(b' - b), normalised."""
        gap = (other.a - self.a, other.b - self.b)
        return self.log_moment(*gap) - self.expected_log_likelihood(*gap)

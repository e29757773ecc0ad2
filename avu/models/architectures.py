"""The built-in classifiers: a perceptron for any rows, and a convolutional network for images."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from avu.core.errors import InputError


class Mlp(nnx.Module):
    """A multilayer perceptron with ReLU units. `hidden` has the width of each hidden layer."""

    def __init__(self, n_inputs: int, n_classes: int, rngs: nnx.Rngs, hidden: Sequence[int] = ()):
        sizes = itertools.pairwise([n_inputs, *hidden, n_classes])
        self.layers = nnx.List([nnx.Linear(*pair, rngs=rngs) for pair in sizes])

    def __call__(self, x: Float[jax.Array, "n c"]) -> Float[jax.Array, "n k"]:
        for layer in self.layers[:-1]:
            x = nnx.relu(layer(x))
        return self.layers[-1](x)


class ConvNet(nnx.Module):
    """Applies 3 x 3 convolutions of stride 2, each with layer norm, then dropout and an `Mlp`.

    Args:
        n_inputs, n_classes, rngs: What every module is built with.
        shape: An image's height and width, and then any channels.
        hidden: The widths of the perceptron's hidden layers.
        channels: How many channels each convolution gives.
        dropout: The share of the features that training drops.
    """

    def __init__(
        self,
        n_inputs: int,
        n_classes: int,
        rngs: nnx.Rngs,
        shape: Sequence[int],
        hidden: Sequence[int] = (),
        channels: Sequence[int] = (8, 16),
        dropout: float = 0.1,
    ):
        if len(shape) not in (2, 3):
            raise InputError(f"a convolution needs images, but each row has shape {tuple(shape)}")
        self.shape = (*shape, 1)[:3]
        self.filters = nnx.List(
            nnx.Conv(*pair, (3, 3), 2, conv_general_dilated=_by_patches, rngs=rngs)
            for pair in itertools.pairwise([self.shape[2], *channels])
        )
        self.norms = nnx.List(
            nnx.LayerNorm(count, reduction_axes=(1, 2, 3), rngs=rngs) for count in channels
        )
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        area = math.prod(-(-side // 2 ** len(channels)) for side in shape[:2])
        self.head = Mlp(area * channels[-1], n_classes, rngs, hidden)

    def __call__(self, x: Float[jax.Array, "n c"]) -> Float[jax.Array, "n k"]:
        x = x.reshape(len(x), *self.shape)
        for convolve, normalise in zip(self.filters, self.norms, strict=True):
            x = nnx.relu(normalise(convolve(x)))
        return self.head(self.dropout(x.reshape(len(x), -1)))


def _by_patches(
    images: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: str, **_: Any
) -> jax.Array:
    """A convolution as one product. On a CPU, XLA's own is slow in a loop and under `vmap`."""
    window = kernel.shape[:2]
    pads = jax.lax.padtype_to_pads(images.shape[1:3], window, strides, padding)
    padded = jnp.pad(images, [(0, 0), *pads, (0, 0)])
    height, width = (side - part + 1 for side, part in zip(padded.shape[1:3], window, strict=True))

    def patch(i: int, j: int) -> jax.Array:
        ends = len(images), i + height, j + width, images.shape[3]
        return jax.lax.slice(padded, (0, i, j, 0), ends, (1, *strides, 1))

    patches = [patch(i, j) for i, j in np.ndindex(window)]
    return jnp.concatenate(patches, -1) @ kernel.reshape(-1, kernel.shape[-1])

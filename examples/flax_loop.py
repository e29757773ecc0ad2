"""Erases mislabelled rows from a network that avu did not train: python examples/flax_loop.py"""

import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

from avu import functional as F

images, digits = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(digits))
x, y = np.float32(images[order] / 16), digits[order]
(x_test, x), (y_test, y) = np.split(x, [397]), np.split(y, [397])
y[:70] = (y[:70] + 1 + np.arange(70) % 9) % 10  # these rows have wrong labels

rngs, loss = nnx.Rngs(0), optax.softmax_cross_entropy_with_integer_labels
module = nnx.Sequential(nnx.Linear(64, 256, rngs=rngs), nnx.relu, nnx.Linear(256, 10, rngs=rngs))
optimizer = nnx.Optimizer(module, optax.adam(1e-2), wrt=nnx.Param)


@nnx.jit
def train_step(module, optimizer, x, y):
    optimizer.update(module, nnx.grad(lambda module: loss(module(x), y).mean())(module))


for epoch in range(100):
    for batch in np.random.default_rng(epoch).permutation(len(y)).reshape(-1, 100):
        train_step(module, optimizer, x[batch], y[batch])


def show(name):
    fitted = (module(x[:70]).argmax(1) == y[:70]).mean()
    error = (module(x_test).argmax(1) != y_test).mean()
    print(f"{name}: {fitted:.0%} of the wrong labels are predicted, and test error is {error:.1%}")


show("trained")
model = F.network(module, loss)
state, _ = F.summarize(model, nnx.state(module, nnx.Param), x, y)  # one pass over the rows

state, info = F.unlearn(model, state, x[:70], y[:70])  # reads only the erased rows
assert info.status == F.Status.OK, info.account.notes
nnx.update(module, state.params)
show("unlearnt")

state, info = F.repair(model, state, x[70:], y[70:])  # reads the retained rows, if you have them
assert info.status == F.Status.OK, info.account.notes
nnx.update(module, state.params)
show("repaired")

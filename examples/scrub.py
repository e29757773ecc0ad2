"""A scrub of your own, and a metric of your own, in the benchmark for neural networks.

python train.py experiment=scrub_digits +method.relabel._target_=examples/scrub.py:RandomLabels \
    +metric.shift._target_=examples/scrub.py:margin_shift
"""

import jax

import avu


class RandomLabels(avu.Scrub):
    """Trains towards random labels on the erased rows, and the true ones on the retained rows."""

    rate: float = 0.05
    share: float = 0.01

    reads_retained = True  # without this, inputs.retained raises an error
    iterative = True  # so self.budget is the number of steps that fit into its time
    grid = {"rate": [0.02, 0.05, 0.12, 0.3], "share": [0.001, 0.01, 0.1]}  # noqa: RUF012

    def scrub(self, model, inputs):
        keys = jax.random.split(jax.random.key(self.seed), 3)

        def batches(rows, size, key):
            chances = rows.weight / rows.weight.sum()  # padding has weight 0
            return rows.take(jax.random.choice(key, len(rows.y), (self.budget, size), p=chances))

        kept, gone = batches(inputs.retained, 32, keys[0]), batches(inputs.erased, 8, keys[1])
        gone = gone._replace(y=jax.random.randint(keys[2], gone.y.shape, 0, model.n_labels))

        def loss(weights, kept, gone):
            return model.mean_loss(weights, kept) + self.share * model.mean_loss(weights, gone)

        def step(weights, pair):
            return weights - self.rate * jax.grad(loss)(weights, *pair), None

        weights, _ = jax.lax.scan(step, inputs.weights, (kept, gone))
        return weights, 40 * self.budget  # the count of gradients may be left out


def margin_shift(margins: avu.Margins) -> float:
    """How far the erased examples' mean margins lie from retraining's."""
    gaps = margins.unlearned.mean(0) - margins.retrained.mean(0)
    return abs(gaps[margins.erased]).mean()

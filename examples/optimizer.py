"""An optimiser of your own: any function that returns an Optax transformation.

python train.py experiment=smoke optimizer._target_=examples/optimizer.py:clipped_lion
"""

import optax


def clipped_lion(learning_rate, max_norm=1.0):
    """`learning_rate` is the run's schedule. An argument named `steps` would get its length.

    Lion takes steps of a fixed size, so it needs a lower rate.
    """
    return optax.chain(
        optax.clip_by_global_norm(max_norm), optax.lion(lambda step: learning_rate(step) / 5)
    )

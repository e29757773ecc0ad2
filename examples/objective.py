"""An objective of your own: between the plain EUBO and the weighted one.

python train.py experiment=smoke objective._target_=examples/objective.py:Tempered
"""


class Tempered:
    """A power of 0 is the average EUBO. With 1, easy tasks count as much as hard ones."""

    def __init__(self, power=0.5):
        self.power = power

    def __call__(self, attempt):
        return attempt.eubo / (attempt.kl_estimate + attempt.kl_floor) ** self.power

"""Tasks of your own: heavy-tailed tables, and requests that come from their outliers.

python train.py experiment=smoke tasks._target_=examples/tasks.py:Outliers +tasks.freedom=3

`tasks.shapes` sets the sizes, and a yaml inherits them with `defaults: [simulated, _self_]`. The
constructor is also given `n_classes` and the group's own keys, like `max_rows`, if it names them.
"""


class Outliers:
    simulated = True  # no real row ends up in the weights

    def __init__(self, freedom=5):
        self.freedom = freedom

    def table(self, rng, n_rows, n_features):
        x = rng.standard_t(self.freedom, (rng.integers(n_rows // 2, n_rows + 1), n_features))
        return x, x @ rng.normal(size=n_features) + rng.logistic(size=len(x)) > 0

    def request(self, rng, x, y, size):
        chances = (x**2).sum(1)
        return rng.choice(len(x), size, replace=False, p=chances / chances.sum())

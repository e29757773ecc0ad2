"""The settings of a run, with their types and ranges. `conf/` holds the values and explains them.

An unknown key is an error, except in a part with a `_target_`, whose class checks its own keys.
"""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from avu.core.errors import InputError
from avu.core.user_code import build

# The parts of the design that a user's own class can replace.
PLUG_INS = ("network", "statistic", "objective", "tasks", "optimizer")

Count: TypeAlias = Annotated[int, Field(ge=1)]
Whole: TypeAlias = Annotated[int, Field(ge=0)]
Positive: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Fraction: TypeAlias = Annotated[float, Field(gt=0, lt=1)]
# YAML reads a name such as 2024 as a number.
Name: TypeAlias = Annotated[str, Field(coerce_numbers_to_str=True)]


def _some_rows(fraction: float) -> float:
    if not 0 < fraction < 1:
        raise InputError("must erase some of the rows and not all of them")
    return fraction


Erased: TypeAlias = Annotated[float, AfterValidator(_some_rows)]
# The values of a setting to try. One number stands for a list of one.
Values: TypeAlias = Annotated[
    list[Positive], BeforeValidator(lambda given: given if isinstance(given, list) else [given])
]


class Section(BaseModel):
    """A group of settings, which is immutable and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True)


class Part(Section):
    """Names a class. The keys that a subclass declares are avu's, and the rest are the class's."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")

    @property
    def node(self) -> dict[str, Any]:
        """The `_target_` with the keys that are meant for its class."""
        return {"_target_": self.target, **(self.model_extra or {})}

    def build(self, **offered: Any) -> Any:
        """Builds the class. It also gets those of avu's keys, and of `offered`, that it names."""
        return build(self.node, **(self.model_dump() | offered))

    @property
    def built_in(self) -> bool:
        """Whether it names the class that its group has by default."""
        return self.target == type(self).model_fields["target"].default


class NetworkConfig(Part):
    """The network to train. Without `with_draw` it cannot see the learned draw W_l."""

    target: str = Field("structured", alias="_target_")
    with_draw: bool = True


class FamilyConfig(Section):
    """The kind of unlearned distribution. The other keys are for the stage that gives a flow."""

    name: Literal["flow", "gaussian"]
    width: Count = 64
    depth: Annotated[int, Field(ge=2)] = 3
    draws: Annotated[int, Field(ge=4, multiple_of=2)] = 32
    masked_share: Share = 0.3


class StatisticConfig(Part):
    """What T(D) keeps of the rows. `requests` is a default for `requests.count`."""

    target: str = Field("statistic", alias="_target_")
    rung: str = "cubic"
    requests: Count | None = None


class ObjectiveConfig(Part):
    """The training loss, and how many draws of W_l each task has."""

    target: str = Field("eubo", alias="_target_")
    draws: Count = 2


class OptimizerConfig(Part):
    """An Optax transformation, which is offered `learning_rate` and `steps`."""

    target: str = Field("optax.contrib.muon", alias="_target_")


class Data(Section):
    """A table, the roles of its columns, and the prior to fit it with."""

    name: Name | None
    path: Name | None
    target: Name | None
    id: Name | None
    offset: Name | None
    trials: Name | None = None
    features: list[Name] | Name | None
    categorical: list[Name] | Name
    missing: str
    standardize: bool
    prior_scale: Positive
    test_fraction: Annotated[float, Field(ge=0, lt=1)]


class TaskShape(Section):
    """The padded sizes of one compiled kind of task, as in `simulation.Shape`."""

    parameters: Annotated[int, Field(ge=2)]
    rows: Annotated[int, Field(ge=10)]
    erased: Count
    batch: Count
    links: Count = 1
    classes: Annotated[int, Field(ge=2)] = 3
    every: Count = 1
    model: str | None = None


class PriorPredictiveConfig(Section):
    """The sizes of the tasks that are drawn from a NumPyro model's prior predictive."""

    batch: Count
    max_rows: Count


class TasksConfig(Part):
    """Where training tables come from, and which requests are made of them."""

    target: str = Field("simulator", alias="_target_")
    reference: Data | None
    prior_predictive: PriorPredictiveConfig | None = None
    min_rows: Annotated[int, Field(ge=10)]
    max_rows: Annotated[int, Field(ge=10)]
    raw_share: Share
    restandardized_share: Share
    default_prior_share: Share = 0.0
    added_share: Share = 0.0
    drained_share: Share = 0.0
    kinds: list[str]
    max_fraction: Fraction
    shapes: dict[str, TaskShape | None]


class Training(Section):
    """The length and the rate of training, and its rounds of validation."""

    steps: Whole
    learning_rate: Positive
    steps_per_round: Count
    requests_per_table: Count
    validation_batches: Count
    threads: Count
    keep_better: bool = False


class Requests(Section):
    """The requests that an evaluation makes."""

    kinds: list[str]
    fraction: Erased
    count: Count
    links: Count
    restandardize: bool
    seed: Whole


class Evaluation(Section):
    """Which certificates and audits an evaluation computes, and at what size."""

    draws: Annotated[int, Field(ge=2)]
    cache_dir: Name | None
    confidence: Fraction
    certificates: bool
    size_fractions: list[Erased]
    audit_trials: Whole
    shadow_fits: Annotated[int, Field(ge=8)]
    nuts_draws: Whole
    nuts_requests: Count = 1
    exact_requests: Count = 3
    exact_draws: Annotated[int, Field(ge=100)] | None = None
    policy: bool = False


class Tracking(Section):
    """Its other keys go to `wandb.init`."""

    model_config = ConfigDict(extra="allow")
    mode: Literal["offline", "online", "disabled"]


class Plain(Section):
    """A recipe that has no settings of its own."""

    name: Literal["amortized", "exact_draws"]


class Published(Section):
    """A reproduction in `examples/published`, whose file declares and checks its other keys."""

    model_config = ConfigDict(extra="allow")
    name: Literal["lambda_grid", "renyi"]


class BudgetConfig(Section):
    """The privacy budget within which `experiment=wide` counts removals."""

    epsilon: Positive
    delta: Fraction
    sigma: Positive
    prior_scale: Positive


class Wide(Section):
    """The recipe that compares methods for a head at its mode."""

    name: Literal["wide"]
    head: Literal["logistic", "softmax"]
    features: Count | None
    extractor: Count | None = None
    sizes: Annotated[list[Count], Field(min_length=1)] | None
    budget: BudgetConfig | None


class SgdConfig(Section):
    """How a neural network is trained before anything is erased."""

    epochs: Count
    batch: Count
    learning_rate: Annotated[float, Field(gt=0, lt=100)]
    decay: Annotated[float, Field(gt=0, lt=100)]


class DescentConfig(Section):
    """The most steps of the amortized scrub and repair, and their shares of a retrain's time."""

    steps: Count
    scrub_cost: Positive
    repair_cost: Positive
    caution: Positive


class Scrubbing(Section):
    """The recipe that unlearns whole neural networks."""

    name: Literal["scrubbing"]
    module: str | None
    hidden: list[Count]
    sgd: SgdConfig
    statistic: Literal["kronecker", "diagonal"]
    kinds: Annotated[list[Literal["uniform", "mislabelled", "class"]], Field(min_length=1)]
    members: Annotated[int, Field(ge=2)]
    pool_fraction: Fraction
    batch: Count
    sweep: list[Positive]
    tuning: dict[str, dict[str, Values] | None]
    channels: list[Count]
    dropout: Annotated[float, Field(ge=0, lt=1)]
    descent: DescentConfig
    rows: Count | None
    split_seed: Whole
    steps: dict[str, Count]


class Config(Section):
    """All the settings of a run. Its `recipe` says which kind of experiment reads them."""

    seed: Whole
    run_dir: Name
    run: Name | None = None
    model: Part
    learner: Part
    network: NetworkConfig
    family: FamilyConfig
    statistic: StatisticConfig
    objective: ObjectiveConfig
    tasks: TasksConfig
    optimizer: OptimizerConfig
    training: Training
    data: Data
    requests: Requests
    evaluation: Evaluation
    method: dict[str, Part | None] = {}
    metric: dict[str, Part | None] = {}
    tracking: Tracking
    recipe: Plain | Published | Wide | Scrubbing = Field(
        Plain(name="amortized"), discriminator="name"
    )

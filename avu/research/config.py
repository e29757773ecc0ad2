"""The settings of a run, with their types and ranges. `conf/` holds the values and explains them.

An unknown key is an error, except in a part with a `_target_`, whose class checks its own keys.
"""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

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


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True)


class Part(Section):
    """Names a class. The keys that a subclass declares are avu's, and the rest are the class's."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")

    @property
    def node(self) -> dict[str, Any]:
        return {"_target_": self.target, **(self.model_extra or {})}

    def build(self, **offered: Any) -> Any:
        """The class also gets those of avu's keys, and of `offered`, that it names."""
        return build(self.node, **(self.model_dump() | offered))

    @property
    def built_in(self) -> bool:
        """Whether it names the class that its group has by default."""
        return self.target == type(self).model_fields["target"].default


class Network(Part):
    target: str = Field("avu.unlearners.networks.structured", alias="_target_")
    with_draw: bool = True


class Statistic(Part):
    target: str = Field("avu.statistics.state.Statistic", alias="_target_")
    rung: str = "cubic"
    requests: Count | None = None


class Objective(Part):
    target: str = Field("avu.research.training.objective.Eubo", alias="_target_")
    draws: Count = 2


class Optimizer(Part):
    target: str = Field("optax.contrib.muon", alias="_target_")


class Data(Section):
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
    parameters: Annotated[int, Field(ge=2)]
    rows: Annotated[int, Field(ge=10)]
    erased: Count
    batch: Count
    links: Count = 1
    classes: Annotated[int, Field(ge=2)] = 3
    every: Count = 1
    model: str | None = None


class PriorPredictive(Section):
    batch: Count
    max_rows: Count


class Tasks(Part):
    target: str = Field("avu.research.training.simulation.Simulator", alias="_target_")
    reference: Data | None
    prior_predictive: PriorPredictive | None = None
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
    steps: Whole
    learning_rate: Positive
    steps_per_round: Count
    requests_per_table: Count
    validation_batches: Count
    threads: Count
    keep_better: bool = False


class Requests(Section):
    kinds: list[str]
    fraction: Erased
    count: Count
    links: Count
    restandardize: bool
    seed: Whole


class Evaluation(Section):
    draws: Annotated[int, Field(ge=2)]
    cache_dir: Name | None
    confidence: Fraction
    certificates: bool
    size_fractions: list[Erased]
    audit_trials: Whole
    shadow_fits: Annotated[int, Field(ge=8)]
    nuts_draws: Whole
    policy: bool = False


class Tracking(Section):
    """Its other keys go to `wandb.init`."""

    model_config = ConfigDict(extra="allow")
    mode: Literal["offline", "online", "disabled"]


class Plain(Section):
    name: Literal["amortized", "exact_draws"]


class LambdaGrid(Section):
    name: Literal["lambda_grid"]
    setup: Literal["moons", "table"]
    thresholds: list[Share]
    families: list[Literal["full", "diagonal"]]
    erased: Name | None = None


class Renyi(Section):
    name: Literal["renyi"]
    alphas: Annotated[list[Positive], Field(min_length=1)]
    rows: Annotated[int, Field(ge=2)]
    tables: Annotated[int, Field(ge=2)]


class Head(Section):
    name: Literal["head"]
    extractor: Count | None


class Budget(Section):
    epsilon: Positive
    delta: Fraction
    sigma: Positive
    prior_scale: Positive


class Wide(Section):
    name: Literal["wide"]
    head: Literal["logistic", "softmax"]
    features: Count | None
    sizes: Annotated[list[Count], Field(min_length=1)]
    budget: Budget | None


class Sgd(Section):
    epochs: Count
    batch: Count
    learning_rate: Annotated[float, Field(gt=0, lt=100)]
    decay: Annotated[float, Field(gt=0, lt=100)]


class Descent(Section):
    steps: Count
    scrub_cost: Positive
    repair_cost: Positive
    caution: Positive


class Scrubbing(Section):
    name: Literal["scrubbing"]
    module: str | None
    hidden: list[Count]
    sgd: Sgd
    statistic: Literal["kronecker", "diagonal"]
    kinds: Annotated[list[Literal["uniform", "mislabelled", "class"]], Field(min_length=1)]
    members: Count
    pool_fraction: Fraction
    batch: Count
    sweep: list[Positive]
    tuning: dict[str, dict[str, Any] | None]
    # Runs from before these were settings used these values.
    channels: list[Count] = []
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    descent: Descent | None = None


class Config(Section):
    seed: Whole
    run_dir: Name
    run: Name | None = None
    model: Part
    learner: Part
    network: Network
    statistic: Statistic
    objective: Objective
    tasks: Tasks
    # Runs from before this was a group used these settings.
    optimizer: Optimizer = Optimizer.model_validate({"weight_decay": 0.02})
    training: Training
    data: Data
    requests: Requests
    evaluation: Evaluation
    method: dict[str, Part | None] = {}
    tracking: Tracking
    recipe: Plain | LambdaGrid | Renyi | Head | Wide | Scrubbing = Field(
        Plain(name="amortized"), discriminator="name"
    )

"""The optimizers, each a declaration of its settings, its formula in rules.h, and the shape of its state.

In each, g is the sum of all of a row's gradients in the step. Rows that the step does not touch neither move nor decay.
A touched row is first multiplied by 1 - lr * weight_decay. State starts as zeros.
"""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from hotrow.arrays import LARGEST_FLOATS, as_number

# These two are as in specs.h.
NO_STATE, ONE_PER_WEIGHT, TWO_PER_WEIGHT, ONE_PER_ROW = range(4)
RULE_FIELDS = "rule state lr weight_decay eps beta1 beta2 initial_accumulator_value l1 l2 beta".split()  # noqa: SIM905


def check_setting(name: str, value: float, below: float = LARGEST_FLOATS["float32"]) -> float:
    if not 0 <= (value := as_number(name, value)) < below:
        raise ValueError(f"{name} must be at least 0 and below {below:g}, not {value}")
    return value


@dataclass(frozen=True)
class Optimizer:
    lr: float

    rule: ClassVar[int]  # from specs.h
    state: ClassVar[int]

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if name == "betas":
                if not isinstance(value, tuple | list) or len(value) != 2:
                    raise TypeError(f"betas must be a pair of numbers, not {value!r}")
                value = tuple(check_setting(f"betas[{index}]", beta, 1) for index, beta in enumerate(value))
            else:
                value = check_setting(name, value)
            object.__setattr__(self, name, value)

    @property
    def kind(self) -> str:
        """Its name in `OPTIMIZERS`."""
        return next(name for name, kind in OPTIMIZERS.items() if isinstance(self, kind))

    @classmethod
    def state_size(cls, dim: int) -> int:
        """How many float32 numbers it keeps for a row."""
        return (0, dim, 2 * dim, 1)[cls.state]

    def _rule_spec(self, lr: float) -> list[float]:
        """The fields of `RuleSpec` in specs.h."""
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        given |= dict(zip(("beta1", "beta2"), given.get("betas", ()), strict=False))
        given |= {"rule": self.rule, "state": self.state, "lr": lr}
        return [given.get(name, 0.0) for name in RULE_FIELDS]


@dataclass(frozen=True)
class SGD(Optimizer):
    """w -= lr * g"""

    weight_decay: float = 0.0

    rule, state = 0, NO_STATE


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """s += g * g; w -= lr * g / (sqrt(initial_accumulator_value + s) + eps)"""

    eps: float = 1e-8
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0

    rule, state = 1, ONE_PER_WEIGHT


@dataclass(frozen=True)
class RowwiseAdagrad(Optimizer):
    """Adagrad with one s for a whole row: s += mean(g * g)."""

    eps: float = 1e-8
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0

    rule, state = 1, ONE_PER_ROW


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam on the touched rows. Its bias correction counts the steps of each table."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    rule, state = 2, TWO_PER_WEIGHT


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013), whose `l1` makes weights exactly zero.

    z += g - (sqrt(n + g * g) - sqrt(n)) / lr * w; n += g * g; w = (clip(z, -l1, l1) - z) / ((beta + sqrt(n)) / lr + l2)
    """

    l1: float = 0.0
    l2: float = 0.0
    beta: float = 1.0

    rule, state = 3, TWO_PER_WEIGHT


OPTIMIZERS = {kind.__name__: kind for kind in Optimizer.__subclasses__()}  # the names are stored in manifests

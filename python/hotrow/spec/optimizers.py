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
    """Trains tables by plain gradient descent, and keeps no state.

    A step changes only the rows that its batch touched. It multiplies each such row `w` by `1 - lr * weight_decay`, and
    then subtracts `lr * g`, where `g` is the sum of the row's gradients in that step.
    """

    weight_decay: float = 0.0

    rule, state = 0, NO_STATE


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """Trains tables by Adagrad, which takes smaller steps for a weight the more gradient it has had.

    A step changes only the rows that its batch touched. It multiplies each such row `w` by `1 - lr * weight_decay`.
    Then, with `g` the sum of the row's gradients in that step:

        s += g * g
        w -= lr * g / (sqrt(initial_accumulator_value + s) + eps)

    The state `s` starts at zero, and takes `dim` floats for each row.
    """

    eps: float = 1e-8
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0

    rule, state = 1, ONE_PER_WEIGHT


@dataclass(frozen=True)
class RowwiseAdagrad(Optimizer):
    """Trains tables as `Adagrad` does, but keeps only one float of state for each row.

    All of a row's weights share one sum, `s += mean(g * g)`, so the state takes little memory beside the rows.
    """

    eps: float = 1e-8
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0

    rule, state = 1, ONE_PER_ROW


@dataclass(frozen=True)
class Adam(Optimizer):
    """Trains tables by Adam, with `2 * dim` floats of state for each row.

    A step changes only the rows that its batch touched, and their moments. It first multiplies each such row by
    `1 - lr * weight_decay`, as AdamW does. The bias correction counts the steps of the table, not those of the row.
    Both `betas` must be below 1.
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    rule, state = 2, TWO_PER_WEIGHT


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """Trains tables by FTRL-Proximal (McMahan et al., 2013), whose `l1` penalty makes weights exactly zero.

    A step changes only the rows that its batch touched. With `g` the sum of the gradients of the row `w` in that step:

        z += g - (sqrt(n + g * g) - sqrt(n)) / lr * w
        n += g * g
        w = (clip(z, -l1, l1) - z) / ((beta + sqrt(n)) / lr + l2)

    The state `z` and `n` starts at zero, and takes `2 * dim` floats for each row. Since the weights are computed from
    it, a row's first step mostly forgets the value that the row had.
    """

    l1: float = 0.0
    l2: float = 0.0
    beta: float = 1.0

    rule, state = 3, TWO_PER_WEIGHT


OPTIMIZERS = {kind.__name__: kind for kind in Optimizer.__subclasses__()}  # the names are stored in manifests

"""The optimizers' settings. Their formulas are in rules.h, which both back ends include.

In each, g is the sum of all of a row's gradients in the step. Rows that the step does not touch neither move nor decay.
A touched row is first multiplied by 1 - lr * weight_decay.
"""

from dataclasses import dataclass
from typing import ClassVar

from hotrow.arrays import LARGEST_FLOATS, as_number

# The root of the least normal float32. With less, a gradient whose square is zero would be divided by nearly nothing.
LEAST_EPS = 2.0**-63


def check_setting(name: str, value: float, below: float = LARGEST_FLOATS["float32"]) -> float:
    if not 0 <= (value := as_number(name, value)) < below:
        raise ValueError(f"{name} must be at least 0 and below {below:g}, not {value}")
    return value


@dataclass(frozen=True)
class Optimizer:
    lr: float

    rule: ClassVar[int]  # from specs.h

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if name == "betas":
                if not isinstance(value, tuple | list) or len(value) != 2:
                    raise TypeError(f"betas must be a pair of numbers, not {value!r}")
                value = tuple(check_setting(f"betas[{index}]", beta, 1) for index, beta in enumerate(value))
            else:
                value = check_setting(name, value)
            object.__setattr__(self, name, value)

    def state_size(self, dim: int) -> int:
        """How many float32 numbers it keeps for a row."""
        return 0

    def settings(self) -> tuple[float, float, float, float]:
        """weight_decay, eps and the two betas, whether or not its rule uses them."""
        given = vars(self)
        beta1, beta2 = given.get("betas", (0.0, 0.0))
        return given["weight_decay"], max(given.get("eps", 0.0), LEAST_EPS), beta1, beta2


@dataclass(frozen=True)
class SGD(Optimizer):
    """w -= lr * g"""

    weight_decay: float = 0.0

    rule = 0


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """s += g * g; w -= lr * g / (sqrt(s) + eps)"""

    eps: float = 1e-8
    weight_decay: float = 0.0

    rule = 1

    def state_size(self, dim: int) -> int:
        return dim


@dataclass(frozen=True)
class RowwiseAdagrad(Optimizer):
    """Adagrad with one s for a whole row: s += mean(g * g)."""

    eps: float = 1e-8
    weight_decay: float = 0.0

    rule = 2

    def state_size(self, dim: int) -> int:
        return 1


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam on the touched rows. Its bias correction counts the steps of each table."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    rule = 3

    def state_size(self, dim: int) -> int:
        return 2 * dim


OPTIMIZERS = {kind.__name__: kind for kind in Optimizer.__subclasses__()}  # the names are stored in manifests

"""The items of a sampled softmax, and the logQ correction that makes it estimate the full one."""

import numpy as np


class NegativeSampler:
    """A step's candidates are its own targets, which favour popular items, and `count` items drawn uniformly."""

    def __init__(self, target_counts: np.ndarray, count: int, random: np.random.Generator) -> None:
        """`target_counts` says how often each item is a target in an epoch."""
        self._frequencies = target_counts / target_counts.sum()
        self._count, self._random = count, random

    def sample(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The targets' positions among the candidates, the candidates, and the bias of each one's logit.

        The bias is minus the log of the chance to be a candidate. Without it, popular items would be pushed down.
        """
        drawn = self._random.choice(len(self._frequencies), self._count, replace=False)
        candidates, positions = np.unique(np.concatenate([targets, drawn]), return_inverse=True)
        left_out = (1 - self._frequencies[candidates]) ** len(targets) * (1 - self._count / len(self._frequencies))
        return positions[: len(targets)], candidates, -np.log1p(-left_out).astype(np.float32)

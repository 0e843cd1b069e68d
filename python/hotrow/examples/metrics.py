"""The area under the ROC curve, over any number of samples, in bounded memory."""

import numpy as np

MOST_BINS = 1 << 18


class Auc:
    """The chance that a click outscores a sample without one; a tie counts half.

    It counts the labels of each distinct float32 score. Beyond `MOST_BINS` of those, it drops as few of the scores'
    last bits as it must, so that only scores that are nearly equal become ties, however narrow their range is.
    """

    def __init__(self) -> None:
        self._dropped_bits = 0
        self._bins = np.empty(0, np.int32)  # in the order of their scores
        self._counts = np.empty((2, 0))  # of each label, in each bin
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []  # bins and counts that are yet to be merged
        self._waiting_bins = 0

    def add(self, labels: np.ndarray, scores: np.ndarray) -> None:
        bits = np.asarray(scores, np.float32).view(np.int32)
        in_order = np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        self._add_bins(in_order, np.stack([labels <= 0, labels > 0]))

    def add_all(self, other: "Auc") -> None:
        other._merge()
        self._dropped_bits = max(self._dropped_bits, other._dropped_bits)
        self._add_bins(other._bins, other._counts)

    def value(self) -> float:
        self._merge()
        others, clicks = self._counts
        return float(clicks @ (others.cumsum() - others / 2) / (clicks.sum() * others.sum()))

    def _add_bins(self, bins: np.ndarray, counts: np.ndarray) -> None:
        self._waiting.append((bins, counts))
        self._waiting_bins += len(bins) + 64  # small arrays cost more than their bins
        if self._waiting_bins > MOST_BINS:
            self._merge()

    def _merge(self) -> None:
        bins, counts = (
            np.concatenate(each, -1) for each in zip((self._bins, self._counts), *self._waiting, strict=True)
        )
        self._waiting, self._waiting_bins = [], 0
        while len((merged := np.unique(bins & (-1 << self._dropped_bits), return_inverse=True))[0]) > MOST_BINS:
            self._dropped_bits += 1
        self._bins, bin_numbers = merged
        self._counts = np.stack([np.bincount(bin_numbers, its) for its in counts])


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """Of samples that are all in memory."""
    total = Auc()
    total.add(labels, scores)
    return total.value()

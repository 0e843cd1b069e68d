"""TorchRec's KeyedJaggedTensor where that is installed, and a stand-in with the same methods everywhere."""

import importlib.util

import pytest


class StandIn:
    def __init__(self, keys, values, lengths, weights=None, stride_per_key_per_rank=None, inverse_indices=None):
        self._keys, self._values, self._lengths, self._weights = keys, values, lengths, weights
        self._strides, self._inverse_indices = stride_per_key_per_rank, inverse_indices

    def keys(self):
        return self._keys

    def values(self):
        return self._values

    def lengths(self):
        return self._lengths

    def offsets_or_none(self):
        return None

    def weights_or_none(self):
        return self._weights

    def inverse_indices_or_none(self):
        return self._inverse_indices

    def stride_per_key(self):
        if self._strides:
            return [sum(ranks) for ranks in self._strides]
        return [len(self._lengths) // len(self._keys)] * len(self._keys)


HAS_TORCHREC = importlib.util.find_spec("torchrec") is not None
needs_torchrec = pytest.mark.skipif(not HAS_TORCHREC, reason="TorchRec is not installed")

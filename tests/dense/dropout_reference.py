"""Dropout's mask, as shared/dropout.h defines it."""

import math

import numpy as np
import torch


def _scramble(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


def kept(shape, p, seed, start=0):
    """A bool tensor, for the elements from `start` on."""
    rows, columns = np.divmod(np.arange(start, start + math.prod(shape), dtype=np.uint64), 4096)
    return kept_at(rows, columns, p, seed).reshape(shape)


def kept_at(rows, columns, p, seed):
    keys = _scramble(_scramble(np.array([seed], np.uint64)) + rows.astype(np.uint64) * 0x9E3779B97F4A7C15)
    x = columns.astype(np.uint32) * 0x9E3779B9 + keys.astype(np.uint32)
    x = (x ^ x >> 16) * 0x85EBCA6B + (keys >> 32).astype(np.uint32)
    x = (x ^ x >> 13) * 0xC2B2AE35
    return torch.from_numpy((x ^ x >> 16) >> 1 < round((1 - p) * 2**31))

"""The retrieval functions as their definitions have them, on float64 tensors."""

import math

import numpy as np
import torch
import torch.nn.functional as F


def draw(random, *shape, dtype=torch.float32):
    return torch.from_numpy(random.standard_normal(shape)).to(dtype)


def cross_entropy(x, weight, targets, bias=None, scale=1.0, **options):
    return F.cross_entropy(scale * (x @ weight.T) + (0 if bias is None else bias), targets, **options)


def gather_dot(x, weight, ids):
    rows = F.pad(weight, (0, 0, 0, 1))[ids]
    return (x[:, None] * rows).sum(2).masked_fill(ids == -1, 0)


def best_of(scores, k, exclude=None):
    """Of all `scores` [Q, V]."""
    best, ids = scores.new_full((len(scores), k), -math.inf), torch.full((len(scores), k), -1)
    for query, row in enumerate(scores.detach().numpy()):
        allowed = np.flatnonzero(~np.isnan(row))
        if exclude is not None:
            allowed = np.setdiff1d(allowed, exclude[0][exclude[1][query] : exclude[1][query + 1]])
        chosen = torch.from_numpy(allowed[np.argsort(-row[allowed], kind="stable")][:k])
        best[query, : len(chosen)], ids[query, : len(chosen)] = scores[query, chosen], chosen
    return best, ids

"""The tables' part of a `state_dict`: in memory the rows themselves, and for a store the name of a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch

from hotrow.embeddings.collection import Embeddings
from hotrow.embeddings.memory import MemoryPlacement
from hotrow.embeddings.table import QUANTIZED_DTYPES


def _live_tensors(embeddings: Embeddings, placement: MemoryPlacement) -> dict[str, torch.Tensor]:
    tensors = {"steps": torch.from_numpy(placement.steps)}
    for table, weights, state in zip(embeddings.tables, placement.weights, placement.state, strict=True):
        weights, state = (each if torch.is_tensor(each) else torch.from_numpy(each) for each in (weights, state))
        if table.dtype in QUANTIZED_DTYPES:
            tensors[f"{table.name}.codes"] = weights
            tensors[f"{table.name}.scale_and_bias"] = state.view(torch.float32)
            continue
        tensors[f"{table.name}.weight"] = weights.view(getattr(torch, table.dtype))[:, : table.dim]
        if state.numel():
            tensors[f"{table.name}.optimizer_state"] = state.view(torch.float32)
    return tensors


def saved_tensors(embeddings: Embeddings) -> dict[str, torch.Tensor]:
    if isinstance(embeddings._placement, MemoryPlacement):
        # Codes and scales lie interleaved, and a view of either would be saved with both.
        tensors, packed = _live_tensors(embeddings, embeddings._placement), (".codes", ".scale_and_bias")
        return {key: tensor.contiguous() if key.endswith(packed) else tensor for key, tensor in tensors.items()}
    return {"checkpoint": torch.tensor(embeddings._pin_checkpoint(), dtype=torch.int64, device="cpu")}


def load_tensors(embeddings: Embeddings, given: Mapping[str, Any], prefix: str) -> tuple[set[str], list[str]]:
    """Loads those that are given, or nothing if any is unfit. Returns the tables' keys, and the errors."""
    placement = embeddings._placement
    if not isinstance(placement, MemoryPlacement):
        if (name := given.get(prefix + "checkpoint")) is not None:
            embeddings._restore_pinned(*name.tolist())
        return {prefix + "checkpoint"}, []
    own = {prefix + key: tensor for key, tensor in _live_tensors(embeddings, placement).items()}
    present = [key for key in own if key in given]
    errors = [
        f"{key} must be a tensor of the shape {list(own[key].shape)}, not {list(getattr(given[key], 'shape', ()))}"
        for key in present
        if not isinstance(given[key], torch.Tensor) or given[key].shape != own[key].shape
    ]
    if not errors:
        with placement.writing(), placement.turn(), torch.no_grad():
            for key in present:
                own[key].copy_(given[key])
    return set(own), errors


def spare_keys(embeddings: Embeddings, prefix: str) -> set[str]:
    """What tables that do not train may be given and ignore, so that trained rows load for serving."""
    if not isinstance(embeddings._placement, MemoryPlacement):
        return set()
    pairs = zip(embeddings.tables, embeddings._layout.trains, strict=True)
    return {f"{prefix}{table.name}.optimizer_state" for table, trains in pairs if not trains}

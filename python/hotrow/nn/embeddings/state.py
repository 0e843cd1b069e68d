"""The tables' part of a `state_dict`: in memory the rows themselves, and for a store the name of a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch

from hotrow.devices import as_tensor
from hotrow.spec import QUANTIZED_DTYPES
from hotrow.tables.embeddings import Embeddings
from hotrow.tables.storage.protocol import RowArrays

SHARD = "share"  # which rank's rows they are, since another's may have the same shapes


def _live_tensors(embeddings: Embeddings, arrays: RowArrays) -> dict[str, torch.Tensor]:
    tensors = {"steps": torch.from_numpy(arrays.steps)}
    for table, *pair in zip(embeddings.tables, arrays.weights, arrays.state, strict=True):
        weights, state = map(as_tensor, pair)
        if table.dtype in QUANTIZED_DTYPES:
            tensors[f"{table.name}.codes"] = weights
            tensors[f"{table.name}.scale_and_bias"] = state.view(torch.float32)
            continue
        tensors[f"{table.name}.weight"] = weights.view(getattr(torch, table.dtype))[:, : table.dim]
        if state.numel():
            tensors[f"{table.name}.optimizer_state"] = state.view(torch.float32)
    return tensors


def saved_tensors(embeddings: Embeddings) -> dict[str, torch.Tensor]:
    if (arrays := embeddings._storage.row_arrays()) is None:
        return {"checkpoint": torch.tensor(embeddings._name_rows(), dtype=torch.int64, device="cpu")}
    # Codes and scales lie interleaved, and a view of either would be saved with both.
    tensors, packed = _live_tensors(embeddings, arrays), (".codes", ".scale_and_bias")
    tensors = {key: tensor.contiguous() if key.endswith(packed) else tensor for key, tensor in tensors.items()}
    return tensors | ({SHARD: torch.tensor(arrays.shard, device="cpu")} if arrays.shard else {})


def _whose(shard: list[int]) -> str:
    return f"rank {shard[0]} of {shard[1]}" if shard else "unsharded tables"


def load_tensors(embeddings: Embeddings, given: Mapping[str, Any], prefix: str) -> tuple[set[str], set[str], list[str]]:
    """Loads those that are given, or nothing if any is unfit. Returns the needed and ignored keys, and errors."""
    if (arrays := embeddings._storage.row_arrays()) is None:
        if (name := given.get(prefix + "checkpoint")) is not None:
            embeddings._restore(*name.tolist())
        return {prefix + "checkpoint"}, set(), []
    own = {prefix + key: tensor for key, tensor in _live_tensors(embeddings, arrays).items()}
    present = [key for key in own if key in given]
    errors = [
        f"{key} must be a tensor of the shape {list(own[key].shape)}, not {list(getattr(given[key], 'shape', ()))}"
        for key in present
        if not isinstance(given[key], torch.Tensor) or given[key].shape != own[key].shape
    ]
    if present and (shard := given[prefix + SHARD].tolist() if prefix + SHARD in given else []) != arrays.shard:
        errors = [
            f"the rows under {prefix!r} are those of {_whose(shard)}, and not of {_whose(arrays.shard)}; "
            "give each rank its own state_dict, or use save(directory) and load(directory)"
        ]
    if not errors:
        with arrays.access(), torch.no_grad():
            for key in present:
                own[key].copy_(given[key])
                if own[key].itemsize == 2:  # 16-bit tables saturate
                    own[key].clamp_(-(largest := torch.finfo(own[key].dtype).max), largest)
    # Tables that do not train ignore optimizer state, so that trained rows load for serving.
    pairs = zip(embeddings.tables, embeddings._layout.trains, strict=True)
    spare = {f"{prefix}{table.name}.optimizer_state" for table, trains in pairs if not trains}
    return set(own), spare | {prefix + SHARD}, errors

"""Checkpoints, exports and publishes a ranking model: the tables through hotrow, the dense layers as safetensors."""

import json
import tempfile
import time
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import hotrow as hr
from hotrow.examples import ranks
from hotrow.examples.click_log import ClickLog
from hotrow.examples.files import BadInput
from hotrow.examples.streaming import Order


def _checksums_of_arrays(log: ClickLog, samples: int) -> list[int]:
    """How the checkpoints of hotrow 0.1.0 name their log. It takes a pass that hashes every value."""
    checksums, ids_before = [0, 0, *[0, zlib.crc32(bytes(8))] * len(log.categorical)], dict.fromkeys(log.categorical, 0)
    for block in log.read(0, samples):
        arrays: list[np.ndarray] = [block.labels, block.dense]
        for name, (ids, offsets) in block.bags.items():
            arrays += ids, offsets[1:].astype(np.int64) + ids_before[name]
            ids_before[name] += len(ids)
        checksums = [zlib.crc32(array.data, crc) for array, crc in zip(arrays, checksums, strict=True)]
    return checksums


class Checkpoints:
    """Commits the dense layers, their optimizer and the position in the data together with the rows."""

    def __init__(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, tables: hr.nn.Embeddings, log: ClickLog
    ) -> None:
        self._model, self._optimizer, self._tables, self._log = model, optimizer, tables, log
        self._checksum = log.checksum()

    def save(self, samples_done: int, order: Order) -> None:
        numbers = {"samples_done": samples_done, "shuffle_buffer": order.buffer, "log_checksum": self._checksum}
        state = {name: torch.tensor(number) for name, number in numbers.items()}
        state |= {f"model.{name}": value for name, value in self._model.state_dict().items()}
        for number, moments in self._optimizer.state_dict()["state"].items():
            state |= {f"optimizer.{number}.{name}": value for name, value in moments.items()}
        self._tables.checkpoint(safetensors.torch.save(state))

    def resume(self, order: Order) -> tuple[int, Order]:
        """Goes back to the last checkpoint, if there is one. Returns how many samples it had seen, and their order."""
        if not self._tables.checkpoints():
            self.save(0, order)  # or a run that stops before its first would leave rows with no position in the data
            return 0, order
        state = safetensors.torch.load(self._tables.restore() or b"")
        if "log_checksum" in state:
            same_log = int(state["log_checksum"]) == self._checksum
        else:
            same_log = state["fingerprint"].tolist() == _checksums_of_arrays(self._log, order.samples)
        if not same_log:
            raise BadInput("the tables at --path were trained on another log; give that one, or a new --path")

        def under(prefix: str) -> dict[str, torch.Tensor]:
            return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}

        self._model.load_state_dict(under("model."))
        moments = {number: under(f"optimizer.{number}.") for number, _ in enumerate(self._model.parameters())}
        started = {number: its for number, its in moments.items() if its}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": started})
        return int(state["samples_done"]), replace(order, buffer=int(state.get("shuffle_buffer", order.samples)))


def _dense_layers(model: torch.nn.Module, dense_names: list[str], dtype: str) -> bytes:
    """All that a scorer needs besides the tables. `hotrow.examples.score.DenseLayers` reads it."""
    weight_dtype = "int8" if dtype == "int4" else dtype
    metadata = {"dense": json.dumps(dense_names), "weight_dtype": weight_dtype, "saved_at": str(time.time())}
    return safetensors.torch.save(model.state_dict(), metadata)


def check_export(directory: Path, tables: hr.nn.Embeddings, dtype: str, seed: int) -> None:
    """So that `export` does not fail after the training, when the tables may be only in a temporary folder."""
    directory.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=directory).close()
    if not ((directory / "dense.safetensors").exists() and (directory / "tables").exists()):
        return
    exported = []
    for table in tables.tables:
        init_range = table.init_range if dtype == "float32" else table.absent_range  # as `quantize` has it
        exported.append(hr.Table(table.name, table.rows, table.dim, dtype=dtype, init_range=init_range))
    try:
        hr.Embeddings(exported, path=directory / "tables", read_only=True, seed=seed, cache_bytes=1 << 20).close()
    except ValueError:
        raise BadInput(f"{directory} holds the export of another model; remove it, or export elsewhere") from None


def export(
    directory: Path, model: torch.nn.Module, tables: hr.nn.Embeddings, dense_names: list[str], dtype: str
) -> None:
    """Writes what `hotrow.examples.score` reads."""
    if dtype == "float32":
        tables.save(directory / "tables")
    else:
        tables.quantize(dtype, directory / "tables").close()
    if ranks.rank() == 0:
        (directory / "dense.safetensors").write_bytes(_dense_layers(model, dense_names, dtype))


def publish(url: str, model: torch.nn.Module, tables: hr.nn.Embeddings, dense_names: list[str], dtype: str) -> None:
    """Makes the changed rows and the dense layers the next version that `hotrow.examples.serve` follows."""
    try:
        tables.publish(url, _dense_layers(model, dense_names, dtype), dtype=None if dtype == "float32" else dtype)
    except FileExistsError:
        raise BadInput(f"another run has published at {url}; resume it with its --path, or use a new place") from None

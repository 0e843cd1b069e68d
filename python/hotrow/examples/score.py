"""Scores a click log with a model that the ranking example exported. It needs no torch."""

import argparse
import json
import sys
from collections.abc import Mapping

import numpy as np
import safetensors.numpy

import hotrow as hr
from hotrow.examples import click_log, console
from hotrow.examples.files import BadInput
from hotrow.examples.metrics import Auc
from hotrow.examples.streaming import read_ahead

BATCH_SIZE = 4096


class Scorer:
    """The ranking example's DLRM on packed weights. Any number of threads may call one."""

    def __init__(self, tables: hr.Embeddings, weights: Mapping[str, np.ndarray], dtype: str = "float32") -> None:
        def pack(stack: str, last_activation: str) -> hr.PackedLayers:
            count = sum(name.startswith(stack) for name in weights) // 2
            activations = enumerate([*["relu"] * (count - 1), last_activation])
            layers = [(weights[f"{stack}.{n}.weight"], weights[f"{stack}.{n}.bias"], each) for n, each in activations]
            return hr.PackedLayers(layers, dtype)

        self.tables = tables
        self._model = hr.PackedDLRM(tables, pack("bottom", "relu"), pack("top", "sigmoid"))

    def __call__(self, dense: np.ndarray, batch: hr.Batch) -> np.ndarray:
        """Each sample's probability of a click."""
        return self._model(dense, batch)[:, 0]


class DenseLayers:
    """The weights and their description, from the bytes that the ranking example saves beside the tables."""

    def __init__(self, saved: bytes, source: object) -> None:
        try:
            self.weights = safetensors.numpy.load(saved)
        except safetensors.SafetensorError as error:
            raise BadInput(f"{source} is damaged: {error}") from None
        # safetensors gives metadata only for files. It is in the JSON header, whose length is the first 8 bytes.
        metadata = json.loads(saved[8 : 8 + int.from_bytes(saved[:8], "little")]).get("__metadata__") or {}
        if not {"weight_dtype", "dense"} <= metadata.keys():
            raise BadInput(f"{source} was not written by the ranking example")
        self.numeric: list[str] = json.loads(metadata["dense"])
        self.dtype: str = metadata["weight_dtype"]
        self.saved_at = float(metadata.get("saved_at", "nan"))  # as time.time() gives it


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hotrow.examples.score", description=__doc__)
    parser.add_argument("model", type=console.path, metavar="DIR", help="what --export wrote")
    parser.add_argument(
        "file", type=console.path, metavar="FILE", help="or a folder of parts, with the model's columns"
    )
    parser.add_argument("--label", metavar="COLUMN", help="print the AUC against this column, and not the scores")
    parser.add_argument("--cache-mib", type=console.positive, default=256, metavar="N", help="memory for rows")
    click_log.add_format_options(parser)
    options = parser.parse_args()

    layers = DenseLayers((file := options.model / "dense.safetensors").read_bytes(), file)
    with hr.Embeddings.open(options.model / "tables", cache_bytes=options.cache_mib << 20, read_only=True) as tables:
        scorer = Scorer(tables, layers.weights, layers.dtype)
        categorical, format = [table.name for table in tables.tables], click_log.format_of(options)
        log, auc = click_log.StoredLog(options.file, options.label, layers.numeric, categorical, format), Auc()
        if options.label:
            click_log.require_both_labels(log, 0, options.file)
        for block in read_ahead(log.read(0, len(log))):
            for start in range(0, len(block), BATCH_SIZE):
                samples = block[start : start + BATCH_SIZE]
                scores = scorer(samples.dense, hr.Batch.from_dict(samples.bags))
                if options.label:
                    auc.add(samples.labels, scores)
                else:
                    sys.stdout.write("%.6f\n" * len(scores) % tuple(scores.tolist()))
    if options.label:
        print(f"AUC {auc.value():.4f}")


if __name__ == "__main__":
    console.run(main)

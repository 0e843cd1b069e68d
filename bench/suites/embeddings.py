"""Tables in memory, through the torch interface with bounds checks on.

Every contender starts from the same index and offset tensors, so hotrow's times include making its `Batch`.
"""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import hotrow as hr
from bench import limits
from bench.harness import Case, Comparison, assert_close, rotation

HAS_FBGEMM = importlib.util.find_spec("fbgemm_gpu") is not None
LR = 0.05
Ids = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Shape:
    tables: int
    rows: int
    dim: int
    batch: int
    bag: int
    zipf: float = 0.0  # uniform ids if 0
    ragged: bool = False  # bags of 0 to 2 * bag ids
    hot_fraction: float = 0.0  # of the ids, for one row

    def __str__(self) -> str:
        ids = (
            f"one row {self.hot_fraction:.0%}" if self.hot_fraction else f"Zipf {self.zipf}" if self.zipf else "uniform"
        )
        rows = self.rows if self.rows % 1000 else f"{self.rows // 1000}k"
        return f"{self.tables}x{rows}x{self.dim} {self.batch}x{'~' * self.ragged}{self.bag} {ids}"

    @property
    def ids(self) -> int:
        return self.tables * self.batch * self.bag

    def draw(self) -> Ids:
        bags = self.tables * self.batch
        lengths = np.random.randint(0, 2 * self.bag + 1, bags) if self.ragged else np.full(bags, self.bag)
        chance = np.random.random(lengths.sum())
        if self.zipf:  # the inverse of a truncated power law, with the popular rows scattered over the table
            ranks = (1 + chance * (self.rows ** (1 - self.zipf) - 1)) ** (1 / (1 - self.zipf))
            ids = ranks.astype(np.int64) * 2654435761 % self.rows
        else:
            ids = (chance * self.rows).astype(np.int64)
        if self.hot_fraction:
            ids[np.random.random(ids.size) < self.hot_fraction] = 7
        return torch.from_numpy(ids), torch.from_numpy(np.concatenate([[0], lengths.cumsum()]))

    def inputs(self) -> list[Ids]:
        """So many that the rows which one batch reads have left the caches by its next turn."""
        return rotation(self.draw, self.ids * self.dim // 2, most=256)

    def module(self, optimizer: Any = None, **options: Any) -> Any:
        tables = [hr.Table(f"t{t}", self.rows, self.dim, **options) for t in range(self.tables)]
        return hr.nn.Embeddings(tables, optimizer)


SHAPES = [
    Shape(26, 200_000, 16, 2048, 1),
    Shape(26, 200_000, 64, 2048, 1, zipf=1.1),
    Shape(8, 500_000, 64, 2048, 20),
    Shape(8, 500_000, 128, 512, 40, zipf=1.1),
    Shape(16, 100_000, 128, 512, 20, zipf=1.15),
    Shape(1, 4_000_000, 32, 8192, 30, ragged=True),
    Shape(1, 1_000_000, 64, 4096, 50, hot_fraction=0.8),
    Shape(12, 300_000, 36, 1000, 5, zipf=1.05, ragged=True),
    Shape(800, 10_000, 16, 64, 2),
    Shape(26, 100_000, 32, 1, 3),
]


def weights_of(module: Any) -> list[torch.Tensor]:
    state = module.state_dict()
    return [state[f"{table.name}.weight"] for table in module.tables]


def fbgemm_tables(shape: Shape, ours: Any, rule: str = "exact_row_wise_adagrad") -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
    from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

    tables = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(shape.rows, shape.dim, training.EmbeddingLocation.HOST, training.ComputeDevice.CPU)] * shape.tables,
        optimizer=EmbOptimType(rule),
        weights_precision=SparseType.FP32 if ours.tables[0].dtype == "float32" else SparseType.FP16,
        pooling_mode=training.PoolingMode[ours.tables[0].pooling.upper()],
        learning_rate=LR,
        eps=1e-8,
    )
    for theirs, weight in zip(tables.split_embedding_weights(), weights_of(ours), strict=True):
        theirs.copy_(weight)
    return tables


def table_by_table(shape: Shape, inputs: list[Ids], look_up: Callable[..., Any], axis: int = 1) -> Callable[[Ids], Any]:
    """A peer with one call for each table. Its ids are split beforehand, which is not timed."""
    split = {}
    for indices, offsets in inputs:
        bounds = [offsets[t * shape.batch : (t + 1) * shape.batch + 1] for t in range(shape.tables)]
        split[id(indices)] = [(indices[int(its[0]) : int(its[-1])], its - its[0]) for its in bounds]

    def run(ids: Ids) -> torch.Tensor:
        outputs = [look_up(table, *its) for table, its in enumerate(split[id(ids[0])])]
        return torch.cat(outputs, axis) if len(outputs) > 1 else outputs[0]

    return run


def _look_up(module: Any, ids: Ids) -> torch.Tensor:
    return module(hr.Batch(*ids))


def lookup(shape: Shape) -> Case:
    module, inputs = shape.module(), shape.inputs()
    weights = [weight.clone() for weight in weights_of(module)]

    def embedding_bag(table: int, indices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return F.embedding_bag(indices, weights[table], offsets, mode="sum", include_last_offset=True)

    peers = {"EmbeddingBag": table_by_table(shape, inputs, embedding_bag)}
    if HAS_FBGEMM:
        tables = fbgemm_tables(shape, module)
        peers["FBGEMM"] = torch.no_grad()(lambda ids: tables(*ids))
    moved = 4 * shape.dim * (shape.ids + shape.tables * shape.batch)
    skewed = shape.zipf or shape.hot_fraction
    return Case(inputs, partial(_look_up, module), peers, limit=None if skewed else limits.READ, work=moved)


def step(shape: Shape) -> Case:
    module, inputs = shape.module(hr.RowwiseAdagrad(LR)), shape.inputs()
    tables = fbgemm_tables(shape, module)
    grad = torch.randn(shape.batch, shape.tables * shape.dim)

    def ours(ids: Ids) -> None:
        _look_up(module, ids).backward(grad)
        module.optimizer.step()

    def fbgemm(ids: Ids) -> None:
        tables(*ids).backward(grad)

    def check() -> None:
        ours(inputs[0])
        fbgemm(inputs[0])
        with torch.no_grad():
            assert_close(_look_up(module, inputs[0]), tables(*inputs[0]), 1e-3)

    return Case(inputs, ours, {"FBGEMM": fbgemm}, check=check)


def quantized_lookup(shape: Shape, bits: int) -> Case:
    source, inputs = shape.module(), shape.inputs()
    module, operators = source.quantize(f"int{bits}"), torch.ops.quantized
    name = "embedding_bag_byte" if bits == 8 else "embedding_bag_4bit"
    packed = [getattr(operators, f"{name}_prepack")(weight) for weight in weights_of(source)]
    look_up = getattr(operators, f"{name}_rowwise_offsets")

    def quantized(table: int, indices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return look_up(packed[table], indices, offsets, include_last_offset=True)

    peers = {"torch": table_by_table(shape, inputs, quantized)}
    if HAS_FBGEMM and shape.dim * bits % 32 == 0:
        from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
        from fbgemm_gpu.split_embedding_configs import SparseType

        spec = ("", shape.rows, shape.dim, SparseType(f"int{bits}"), inference.EmbeddingLocation.HOST)
        tables = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
            [spec] * shape.tables, device="cpu", output_dtype=SparseType.FP32
        )
        tables.initialize_weights()
        for (codes, scale_and_bias), rows in zip(tables.split_embedding_weights(), packed, strict=True):
            codes.copy_(rows[:, : codes.shape[1]])
            rest = rows[:, codes.shape[1] :].contiguous()
            scale_and_bias.copy_(rest.view(torch.float32).half().view(torch.uint8) if bits == 8 else rest)
        narrow = {id(indices): (indices.int(), offsets.int()) for indices, offsets in inputs}
        peers["FBGEMM"] = lambda ids: tables(*narrow[id(ids[0])])
    # The peers round scale and bias to float16, which can move a code by one.
    return Case(inputs, partial(_look_up, module), peers, tolerance=2.5 / 2**bits)


def bounds_check(shape: Shape, dtype: torch.dtype) -> Case:
    import fbgemm_gpu  # noqa: F401

    rows, count = torch.full((shape.tables,), shape.rows), torch.zeros(1, dtype=torch.int64)
    inputs = rotation(lambda: tuple(array.to(dtype) for array in shape.draw()), shape.ids * dtype.itemsize)

    def ours(ids: Ids) -> int:
        return hr.bounds_check_indices(rows, *ids, "warning")

    def fbgemm(ids: Ids) -> torch.Tensor:
        torch.ops.fbgemm.bounds_check_indices(rows, *ids, 1, count)
        return count

    def check() -> None:
        assert ours(inputs[0]) == int(fbgemm(inputs[0])) == 0

    moved = (shape.ids + shape.tables * shape.batch) * dtype.itemsize
    return Case(inputs, ours, {"FBGEMM": fbgemm}, check=check, limit=limits.READ, work=moved)


COMPARISONS = [
    Comparison("Lookup", {str(shape): partial(lookup, shape) for shape in SHAPES}),
    Comparison(
        "Quantized lookup",
        {
            f"int{bits} {shape}": partial(quantized_lookup, shape, bits)
            for bits in (8, 4)
            for shape in (*SHAPES[:3], SHAPES[4], SHAPES[7], SHAPES[9])
        },
    ),
]
if HAS_FBGEMM:
    COMPARISONS += [
        Comparison("Step: lookup and row-wise Adagrad", {str(shape): partial(step, shape) for shape in SHAPES}),
        Comparison(
            "bounds_check_indices",
            {
                f"{shape} {str(dtype)[6:]}": partial(bounds_check, shape, dtype)
                for shape in (SHAPES[0], SHAPES[2], SHAPES[5], SHAPES[8])
                for dtype in (torch.int64, torch.int32)
            },
        ),
    ]

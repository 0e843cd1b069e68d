"""Every call of the tables, on sizes and in forms that nothing was tuned for.

Each case starts from raw ids, so hotrow's times include making the `Batch`. A peer that lacks a form sits it out.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F

import hotrow as hr
from bench.harness import Case, Comparison, Contender, assert_close, rotation
from bench.suites import embeddings
from bench.suites.embeddings import HAS_FBGEMM, LR, Ids, Shape, fbgemm_tables, table_by_table, weights_of


class TorchFtrl(torch.optim.Optimizer):
    """`hr.Ftrl` with its default settings, for sparse gradients. Neither torch nor FBGEMM has one."""

    def __init__(self, weights: list[torch.Tensor], lr: float) -> None:
        super().__init__(weights, {"lr": lr})
        self.sums = {weight: torch.zeros(2, *weight.shape) for weight in weights}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for weight, sums in self.sums.items():
            grad, lr = cast(torch.Tensor, weight.grad).coalesce(), self.defaults["lr"]
            ids, values = grad.indices()[0], grad.values()
            z, n = touched = sums.index_select(1, ids)
            before, after = n.sqrt(), n.addcmul_(values, values).sqrt()
            z += values - (after - before) / lr * weight.index_select(0, ids)
            sums.index_copy_(1, ids, touched)
            weight.index_copy_(0, ids, -lr * z / (1 + after))


# FBGEMM's name for each rule, where its CPU kernels have it, and torch's optimizer.
RULES = {
    "SGD": ("exact_sgd", torch.optim.SGD),
    "Adagrad": ("exact_adagrad", partial(torch.optim.Adagrad, eps=1e-8)),
    "RowwiseAdagrad": ("exact_row_wise_adagrad", None),
    "Adam": (None, torch.optim.SparseAdam),
    "Ftrl": (None, TorchFtrl),
}

torch.sparse.check_sparse_tensor_invariants.disable()  # the default, of which torch warns until it is chosen

TINY = Shape(1, 101, 8, 1, 1)
SMALL = Shape(3, 1009, 20, 61, 3, ragged=True)
USUAL = Shape(8, 50_021, 48, 509, 7, zipf=1.1, ragged=True)
WIDE = Shape(1, 10_007, 1000, 127, 17)
MANY = Shape(800, 1009, 8, 31, 1)
LONG = Shape(1, 200_003, 32, 7, 10_000)
SHAPES = [
    TINY,
    SMALL,
    USUAL,
    Shape(1, 10_007, 64, 257, 5),
    Shape(3, 4001, 19, 1021, 3, ragged=True),
    Shape(5, 3, 12, 4099, 1),
    Shape(7, 100_003, 1, 4099, 3),
    Shape(4, 100_003, 4, 2053, 11, ragged=True),
    Shape(2, 20_011, 100, 1021, 13),
    Shape(2, 10_007, 260, 509, 1),
    WIDE,
    Shape(2, 3001, 2000, 61, 5, ragged=True),
    MANY,
    LONG,
    Shape(1, 5003, 128, 1, 10_000),
]


@dataclass(frozen=True)
class Form:
    """How a call differs from the plainest one."""

    rule: str = "RowwiseAdagrad"
    dtype: str = "float32"
    pooling: str | None = "sum"
    weighted: bool = False
    ids: str = "int64"  # or int32, or strided
    call: str = "module"  # or numpy, tensors, features, compiled
    cached: bool = False

    def __str__(self) -> str:
        changed = [
            (field.name, value) for field in fields(self) if (value := getattr(self, field.name)) != field.default
        ]
        return "".join(f", {name}" if value is True else f", {value or 'unpooled'}" for name, value in changed)


FORMS = [
    *(Form(dtype=dtype) for dtype in ("bfloat16", "float16")),
    *(Form(pooling=pooling) for pooling in ("mean", "max", None)),
    Form(weighted=True),
    *(Form(ids=ids) for ids in ("int32", "strided")),
    *(Form(call=call) for call in ("numpy", "tensors", "features", "compiled")),
    Form(cached=True),
]


def _fbgemm_takes(shape: Shape, form: Form) -> bool:
    return bool(HAS_FBGEMM and RULES[form.rule][0]) and form.pooling in ("sum", "mean") and shape.dim % 4 == 0


def _inputs(shape: Shape, form: Form) -> list[Ids]:
    def draw() -> Ids:
        indices, offsets = shape.draw()
        if form.ids == "strided":
            return indices.repeat_interleave(2)[::2], offsets
        return indices.to(getattr(torch, form.ids)), offsets.to(getattr(torch, form.ids))

    return rotation(draw, shape.ids * shape.dim * 4)


def _ours(shape: Shape, form: Form, inputs: list[Ids], module: Any, scales: Any) -> Callable[..., Any]:
    """Looks some ids up, and takes a step if it is given a gradient too."""
    tables, optimizer = module.tables, module.optimizer and getattr(hr, form.rule)(LR)
    plain = form.call in ("numpy", "tensors")
    if plain or form.cached:
        module = (hr if plain else hr.nn).Embeddings(tables, optimizer, cache_bytes=1 << 28 if form.cached else None)
    kind = torch.Tensor.numpy if form.call == "numpy" else lambda tensor: tensor
    given = {id(ids): (*map(kind, ids), scales[: len(ids[0])] if form.weighted else None) for ids in inputs}

    def without_autograd(ids: Ids, grad: Any = None) -> Any:
        output = module.lookup(batch := hr.Batch(*given[id(ids)]))
        return output if grad is None else module.update(batch, kind(grad))

    def forward(*arguments: Any) -> Any:
        if form.call == "features":
            return torch.cat(list(module.lookup_features(hr.Batch(*arguments)).values()), 1)
        return module(hr.Batch(*arguments))

    if plain:
        return without_autograd
    look_up = _compiled(forward, form)
    return _stepping(lambda ids: look_up(*given[id(ids)]), module.optimizer)


def _compiled(function: Callable[..., Any], form: Form) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True) if form.call == "compiled" else function


def _stepping(look_up: Callable[[Ids], Any], *optimizers: Any) -> Callable[..., Any]:
    def run(ids: Ids, grad: Any = None) -> Any:
        output = look_up(ids)
        if grad is None:
            return output
        output.backward(grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return run


def _peers(shape: Shape, form: Form, inputs: list[Ids], module: Any, scales: Any, trains: bool) -> dict[str, Any]:
    weights = [weight.clone().requires_grad_(trains) for weight in weights_of(module)]
    fbgemm_rule, torch_optimizer = RULES[form.rule]

    def one_table(weight: torch.Tensor, indices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        if form.pooling is None:
            return F.embedding(indices, weight, sparse=True)
        options = {"per_sample_weights": scales[: len(indices)]} if form.weighted else {}
        sparse = form.pooling != "max"  # for which torch has only a dense gradient
        return F.embedding_bag(
            indices, weight, offsets, mode=form.pooling, sparse=sparse, include_last_offset=True, **options
        )

    peers = {}
    if torch_optimizer or not trains:
        function = one_table if trains else _compiled(one_table, form)  # sparse gradients do not compile
        axis = 1 if form.pooling else 0
        look_up = table_by_table(shape, inputs, lambda table, *its: function(weights[table], *its), axis)
        peers["torch"] = _stepping(look_up, torch_optimizer(weights, LR)) if trains else look_up
    if _fbgemm_takes(shape, form) and (trains or form.call != "compiled"):
        tables = fbgemm_tables(shape, module, fbgemm_rule)  # float16 stands in for bfloat16

        def all_tables(ids: Ids) -> torch.Tensor:
            return tables(ids[0].contiguous(), ids[1], scales[: len(ids[0])] if form.weighted else None)

        peers["FBGEMM"] = _stepping(all_tables if trains else torch.no_grad()(all_tables))
    return peers


def lookup_or_step(shape: Shape, form: Form, trains: bool) -> Case:
    module = shape.module(getattr(hr, form.rule)(LR) if trains else None, dtype=form.dtype, pooling=form.pooling)
    inputs = _inputs(shape, form)
    scales = torch.full((max(len(indices) for indices, _ in inputs),), 0.75)
    peers = _peers(shape, form, inputs, module, scales, trains)
    ours = _ours(shape, form, inputs, module, scales)
    for ids in inputs if form.cached else ():  # so that only hits are timed
        ours(ids)
    tolerance = 1e-3 if form.dtype == "float32" else 3e-2
    if not trains:
        return Case(inputs, ours, peers, tolerance)
    return _steps(shape, form.pooling, inputs, ours, peers, tolerance)


def _steps(shape: Shape, pooling: str | None, inputs: list[Ids], ours: Any, peers: Any, tolerance: float) -> Case:
    most = max(len(indices) for indices, _ in inputs)
    # Positive, so that no row's gradients cancel, which would leave Adagrad to magnify their rounding.
    whole = torch.rand((shape.batch, shape.tables * shape.dim) if pooling else (most, shape.dim)) + 0.5
    pairs = [(ids, whole if pooling else whole[: len(ids[0])]) for ids in inputs]

    def check() -> None:
        for contender in ours, *peers.values():
            contender(*pairs[0])
        for peer in peers.values():
            assert_close(ours(inputs[0]), peer(inputs[0]), tolerance)

    steps = {name: lambda pair, peer=peer: peer(*pair) for name, peer in peers.items()}
    return Case(pairs, lambda pair: ours(*pair), steps, check=check)


def own_optimizers(shape: Shape) -> Case:
    """The tables take turns at three rules."""
    rules = [("SGD", "Adagrad", "Adam")[table % 3] for table in range(shape.tables)]
    module = hr.nn.Embeddings(
        [hr.Table(f"t{t}", shape.rows, shape.dim, optimizer=getattr(hr, rule)(LR)) for t, rule in enumerate(rules)]
    )
    inputs, weights = _inputs(shape, Form()), [weight.clone().requires_grad_() for weight in weights_of(module)]
    optimizers = [RULES[rule][1]([weight], LR) for rule, weight in zip(rules, weights, strict=True)]

    def one_table(table: int, indices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return F.embedding_bag(indices, weights[table], offsets, mode="sum", sparse=True, include_last_offset=True)

    ours = _stepping(lambda ids: module(hr.Batch(*ids)), module.optimizer)
    peers = {"torch": _stepping(table_by_table(shape, inputs, one_table), *optimizers)}
    return _steps(shape, "sum", inputs, ours, peers, 1e-3)


def stand_ins(shape: Shape, pooling: str | None, trains: bool) -> Case:
    """A model of torch's embeddings, before and after `hr.optimize`."""
    bag = partial(torch.nn.EmbeddingBag, mode=pooling, include_last_offset=True)
    make: Any = bag if pooling else torch.nn.Embedding
    model = torch.nn.ModuleList(make(shape.rows, shape.dim, sparse=True) for _ in range(shape.tables))
    swapped, inputs = hr.optimize(copy.deepcopy(model), tables=hr.SGD(LR)), _inputs(shape, Form())

    def contender(layers: Any, optimizer: Any) -> Callable[..., Any]:
        def one_table(table: int, indices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
            return layers[table](indices, offsets) if pooling else layers[table](indices)

        look_up = table_by_table(shape, inputs, one_table, 1 if pooling else 0)
        return _stepping(look_up, optimizer) if trains else torch.no_grad()(look_up)

    ours = contender(swapped, hr.nn.attach_tables(torch.optim.SGD(swapped.parameters(), LR), swapped))
    peers = {"torch": contender(model, torch.optim.SGD(model.parameters(), LR))}
    return _steps(shape, pooling, inputs, ours, peers, 1e-3) if trains else Case(inputs, ours, peers)


def _written(count: int, dim: int, cached: bool) -> tuple[Any, torch.Tensor, torch.Tensor]:
    """A table in which every other row exists, with the ids and values of those."""
    tables = hr.Embeddings([hr.Table("t", 2 * count, dim)], cache_bytes=1 << 28 if cached else None)
    ids, values = torch.arange(count) * 2, torch.randn(count, dim)
    tables.write_rows("t", ids, values)
    return tables, ids, values


def search(count: int, dim: int, queries: int, k: int, cached: bool) -> Case:
    tables, _, values = _written(count, dim, cached)
    peers = {"torch": lambda x: (x @ values.T).topk(k).values}
    return Case([torch.randn(queries, dim)], lambda x: tables.top_k("t", x, k)[0], peers)


def existing_rows(call: str, count: int, dim: int, cached: bool) -> Case:
    """Against a dict of rows, which is what holds a changing set of ids in plain Python."""
    tables, ids, values = _written(count, dim, cached)
    by_id = dict(zip(ids.tolist(), values.numpy(), strict=True))
    asked = np.random.permutation(2 * count)[: count // 4 + 1]
    new_rows = np.ones((len(asked), dim), np.float32)

    def scan(_: Any) -> Any:
        return np.concatenate([rows for _, rows in tables.scan("t")]).sum(0)

    def write_and_delete(ids: np.ndarray) -> Any:
        tables.write_rows("t", ids, new_rows)
        tables.delete_rows("t", ids)
        return tables.contains("t", ids[:9])

    def in_dict(ids: np.ndarray) -> Any:
        return np.fromiter(map(by_id.__contains__, ids.tolist()), bool, len(ids))

    def write_and_delete_in_dict(ids: np.ndarray) -> Any:
        by_id.update(zip(keys := ids.tolist(), new_rows.copy(), strict=True))
        for key in keys:
            del by_id[key]
        return in_dict(ids[:9])

    contenders: dict[str, tuple[Contender, Contender]] = {
        "contains": (partial(tables.contains, "t"), in_dict),
        "scan": (scan, lambda _: np.array(list(by_id.values())).sum(0)),
        "write_rows and delete_rows": (write_and_delete, write_and_delete_in_dict),
    }
    ours, theirs = contenders[call]

    def check() -> None:
        np.testing.assert_allclose(ours(asked), theirs(asked), atol=0.05)  # the sums are in different orders

    return Case([asked], ours, {"dict": theirs}, check=check)


def rows(count: int, dim: int, dtype: str, writes: bool) -> Case:
    size = 4_000_000 // dim + count
    tables = hr.Embeddings([hr.Table("t", size, dim, dtype=dtype)])
    weight = torch.as_tensor(tables.export_weights("t")).to(getattr(torch, dtype))
    inputs, values = rotation(lambda: torch.randperm(size)[:count], count * dim * 4, 4), torch.randn(count, dim)
    if not writes:
        peers = {"torch": lambda ids: weight.index_select(0, ids).float()}
        return Case(inputs, partial(tables.read_rows, "t"), peers, tolerance=0)

    def theirs(ids: torch.Tensor) -> torch.Tensor:
        return weight.index_copy_(0, ids, values.to(weight.dtype))

    def check() -> None:
        tables.write_rows("t", inputs[0], values)
        assert_close(tables.export_weights("t"), theirs(inputs[0]), 0)

    return Case(inputs, lambda ids: tables.write_rows("t", ids, values), {"torch": theirs}, check=check)


def from_dict(features: int, samples: int, form: str) -> Case:
    """Against the few lines of torch that would join the features by hand, and check nothing."""
    ids, offsets = torch.randint(1000, (samples, 3)), torch.arange(samples + 1) * 3
    given = {"ids": ids[:, 0].clone(), "lists": ids.tolist(), "jagged": (ids.flatten(), offsets)}[form]
    named = {f"f{number}": given for number in range(features)}

    def by_hand(named: dict[str, Any]) -> Ids:
        if form == "ids":
            values = torch.cat(list(named.values()))
            return values, torch.arange(len(values) + 1)
        if form == "lists":
            bags = list(chain.from_iterable(named.values()))
            return torch.tensor(list(chain.from_iterable(bags))), torch.tensor([0, *accumulate(map(len, bags))])
        lengths = torch.cat([offsets.diff() for _, offsets in named.values()])
        return torch.cat([values for values, _ in named.values()]), F.pad(lengths.cumsum(0), (1, 0))

    def check() -> None:
        batch = hr.Batch.from_dict(named)
        assert_close((batch.indices, batch.offsets), by_hand(named), 0)

    return Case([named], hr.Batch.from_dict, {"torch": by_hand}, check=check)


def hash_ids(count: int, text: bool, rows: int = 1_000_003) -> Case:
    """Against other hashes, of which neither is fit to keep: Python's changes from run to run."""
    numbers = np.random.randint(0, 1 << 62, count)
    values = [f"user-{number}" for number in numbers] if text else numbers

    def theirs(values: Any) -> Any:
        if text:
            return np.fromiter(map(hash, values), np.int64, count) % rows
        return torch.from_numpy(values).mul(0x1E3779B97F4A7C15).remainder_(rows)

    def check() -> None:
        assert all(0 <= ids.min() <= ids.max() < rows for ids in (hr.hash_ids(values, rows), theirs(values)))

    return Case([values], partial(hr.hash_ids, rows=rows), {"Python" if text else "torch": theirs}, check=check)


def _sweep(title: str, build: Callable[..., Case], label: str, cases: list[tuple[Any, ...]]) -> Comparison:
    return Comparison(title, {label.format(*case): partial(build, *case) for case in cases}, time_fraction=0.4)


CALLS = [(shape, Form()) for shape in SHAPES] + [(shape, form) for shape in (SMALL, USUAL) for form in FORMS]
CALLS += [(TINY, Form(call=call)) for call in ("numpy", "tensors")]
STEPS = [(shape, form if _fbgemm_takes(shape, form) else replace(form, rule="SGD")) for shape, form in CALLS]
STEPS += [(shape, Form(rule)) for shape in (SMALL, USUAL, WIDE) for rule in ("SGD", "Adagrad", "Adam", "Ftrl")]
ROWS = [(1, 8, "float32"), (1009, 19, "float32"), (100_003, 1, "float32"), (50_021, 64, "float32")]
ROWS += [(50_021, 36, "bfloat16"), (509, 2000, "float32")]
STAND_INS = [(shape, pooling) for shape in (TINY, SMALL, USUAL) for pooling in ("sum", None)]
SEARCHES = [
    (*shape, cached) for shape in [(7, 4, 1, 2), (2503, 37, 61, 19), (100_003, 32, 3, 101)] for cached in (False, True)
]
EXISTING = [
    (call, *size, cached)
    for call in ("contains", "scan", "write_rows and delete_rows")
    for size in ((1009, 19), (50_021, 36))
    for cached in (False, True)
]

COMPARISONS = [
    _sweep("Any lookup", partial(lookup_or_step, trains=False), "{}{}", CALLS),
    _sweep("Any step", partial(lookup_or_step, trains=True), "{}{}", STEPS),
    _sweep(
        "Any quantized lookup",
        embeddings.quantized_lookup,
        "{}, int{}",
        [(shape, bits) for shape in (TINY, *SHAPES[7:9], WIDE, MANY, LONG) for bits in (8, 4)],
    ),
    _sweep("A step with an optimizer for each table", own_optimizers, "{}", [(SMALL,), (USUAL,)]),
    _sweep("A lookup in stand-ins", partial(stand_ins, trains=False), "{}, {}", STAND_INS),
    _sweep("A step of stand-ins", partial(stand_ins, trains=True), "{}, {}", STAND_INS),
    _sweep("emb.top_k", search, "{}x{}, {} queries, k {}, cached {}", SEARCHES),
    _sweep("Existing rows", existing_rows, "{}, {}x{}, cached {}", EXISTING),
    _sweep("read_rows", partial(rows, writes=False), "{}x{} {}", ROWS),
    _sweep("write_rows", partial(rows, writes=True), "{}x{} {}", ROWS),
    _sweep(
        "Batch.from_dict",
        from_dict,
        "{} features, {} samples, {}",
        [(*size, form) for size in ((1, 1), (26, 509), (800, 31)) for form in ("ids", "lists", "jagged")],
    ),
    _sweep("hash_ids", hash_ids, "{}, text {}", [(count, text) for count in (3, 100_003) for text in (False, True)]),
]
if HAS_FBGEMM:
    checks = [(shape, dtype) for shape in (TINY, SMALL, MANY, LONG) for dtype in (torch.int64, torch.int32)]
    COMPARISONS.append(_sweep("Any bounds check", embeddings.bounds_check, "{}, {}", checks))

import copy
import gc
import io
import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hotrow as hr
from tests.embeddings.reference import all_rows, filled, random_feature
from tests.support import assert_near, assert_same_bits, assert_same_bits_on_any_thread_count

TABLE = hr.Table("t", 12, 6, "mean", init_range=1)


class Model(torch.nn.Module):
    def __init__(self, optimizer=None, table=TABLE):
        super().__init__()
        torch.manual_seed(0)
        self.emb, self.head = hr.nn.Embeddings([table], optimizer or hr.Adagrad(0.1)), torch.nn.Linear(6, 1)

    def forward(self, seed):
        return self.head(self.pool(*random_feature(np.random.default_rng(seed), 12, 5))).square().sum()

    def pool(self, ids, offsets):
        return self.emb(hr.Batch(ids, offsets))

    def table(self):
        return self.emb.rows("t")

    def optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.5, nesterov=True, foreach=True), self.emb.optimizer


class PlainModel(Model):
    def __init__(self):
        super().__init__()
        self.emb = torch.nn.EmbeddingBag(13, 6, padding_idx=12, _weight=self.emb.read_rows("t", [*range(12), -1]))

    def pool(self, ids, offsets):
        return self.emb(torch.tensor(ids % 13), torch.tensor(offsets[:-1]))

    def table(self):
        return self.emb.weight[:12]

    def optimizers(self):
        dense = torch.optim.SGD(self.head.parameters(), 0.05, momentum=0.5, nesterov=True)
        return dense, torch.optim.Adagrad(self.emb.parameters(), 0.1, eps=0.1)


def plain(model, step):
    model(step).backward()


def accumulated(model, step):
    for part in range(3):
        model(10 * step + part).backward()


def two_lookups_and_tied_weights(model, step):
    (model(step) + model(step + 50) + model.table().sin().sum()).backward()


def zeroed(set_to_none):
    def run(model, step):
        model(99).backward()
        model.zero_grad(set_to_none)
        model(step).backward()

    return run


def clipped(norm_type):
    def run(model, step):
        accumulated(model, step) if step else plain(model, step)
        if isinstance(model, PlainModel):
            return torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type)
        return hr.nn.clip_grad_norm_(model, 0.1, norm_type)

    return run


def frozen_for_a_step(model, step):
    model.emb.requires_grad_(step != 1)
    model(step).backward()


def after_autograd_grad(model, step):
    torch.autograd.grad(model(99), list(model.parameters()))
    model(step).backward()


def recomputed(model, step):
    checkpoint(model, step, use_reentrant=False).backward()


@pytest.mark.parametrize(
    "backward",
    [
        *(plain, accumulated, two_lookups_and_tied_weights, frozen_for_a_step, after_autograd_grad, recomputed),
        *(zeroed(True), zeroed(False), clipped(2), clipped(1), clipped(float("inf"))),
    ],
)
def test_training_matches_plain_torch(backward):
    results = []
    for model in Model(hr.Adagrad(0.1, eps=0.1)), PlainModel():
        optimizers, norms = model.optimizers(), []
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.5)
        for step in range(3):
            norms.append(float(backward(model, step) or 0))
            for optimizer in optimizers:
                optimizer.step()
            for optimizer in optimizers:
                optimizer.zero_grad()
            scheduler.step()
        results.append((model.table(), model.head.weight, torch.tensor(norms)))
    for ours, theirs in zip(*results, strict=True):
        assert_near(ours, theirs)


def test_grad_scaler_unscales_clips_and_skips():
    results = []
    for model in Model(hr.Adagrad(0.1, eps=0.1)), PlainModel():
        optimizers, scaler = model.optimizers(), torch.amp.GradScaler("cpu")
        for step in range(5):
            model.zero_grad()
            loss = model(step) + (model.table()[3].sum() * float("inf") if step in (1, 2) else 0)
            scaler.scale(loss).backward()
            if step == 4:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                if isinstance(model, PlainModel):
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                else:
                    hr.nn.clip_grad_norm_(model, 0.1)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**14
        results.append(model.table())
    assert_near(*results)


def test_rows_change_only_at_step_and_only_once():
    emb = filled(hr.Table("w", 4, 4), hr.SGD(1), hr.nn.Embeddings)
    emb(hr.Batch([0, 0], [0, 2])).sum().backward()
    assert emb.read_rows("w", [0])[0, 0] == 1 and emb.stats().pending_bytes > 0
    emb.optimizer.step()
    emb.optimizer.step()
    assert emb.read_rows("w", [0])[0, 0] == -1 and emb.stats().pending_bytes == 0


@pytest.mark.parametrize("freeze", ["table", "module"])
def test_frozen_table_with_trained_sample_weights(freeze):
    emb = filled(hr.Table("w", 4, 4, trainable=freeze != "table"), hr.SGD(1), hr.nn.Embeddings)
    emb.requires_grad_(freeze != "module")
    weights, before = torch.tensor([0.5, 2], requires_grad=True), all_rows(emb)
    output = emb(hr.Batch([0, 2], [0, 2], weights))
    output.sum().backward()
    emb.optimizer.step()
    assert (output.tolist(), weights.grad.tolist()) == ([[6.5] * 4], [4, 12])
    assert_same_bits(all_rows(emb), before)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weight_gradients_and_unused_features(dtype):
    poolings = {"sum": "sum", "mean": "mean", "none": None}
    tables = [hr.Table("t", 9, 21, features=poolings, dtype=dtype), hr.Table("unused", 3, 2)]
    emb, rng = hr.nn.Embeddings(tables, hr.SGD(1, weight_decay=0.5)), np.random.default_rng(0)
    ids, offsets, weights = map(torch.tensor, random_feature(rng, 9, 7, weighted=True))
    ours = {name: weights.clone().requires_grad_() for name in poolings}
    outputs = emb.lookup_features(hr.Batch.from_dict({n: (ids, offsets, w) for n, w in ours.items()} | {"unused": [1]}))
    (outputs["sum"].sin().sum() + outputs["mean"].sin().sum() + outputs["none"][0].sin().sum()).backward()
    member = (torch.arange(7)[:, None] == torch.arange(7).repeat_interleave(offsets.diff())).double() * (ids >= 0)
    pools = {"sum": member, "mean": member / member.sum(1, keepdim=True).clamp(min=1), "none": torch.eye(len(ids))}
    for name, pool in pools.items():
        theirs = weights.double().requires_grad_()
        (pool.double() @ (theirs[:, None] * emb.read_rows("t", ids))).sin().sum().backward()
        assert_near(ours[name].grad, theirs.grad)
    before = all_rows(emb)
    emb.optimizer.step()
    assert_same_bits(all_rows(emb)[1], before[1])
    assert not np.array_equal(all_rows(emb)[0], before[0])


def test_accumulated_gradients_follow_the_distinct_rows_on_any_thread_count():
    ids = np.random.default_rng(0).integers(0, 3000, 40_000)

    def train():
        torch.manual_seed(0)
        emb = hr.nn.Embeddings([hr.Table("t", 3000, 4, None)], hr.SGD(1))
        for _ in range(3):
            emb(hr.Batch(ids, [0, len(ids)])).backward(torch.randn(len(ids), 4))
        assert emb.stats().pending_bytes <= 3000 * (4 * 4 + 8)
        norm = hr.nn.clip_grad_norm_(emb, 1.0)
        emb.optimizer.step()
        return norm, all_rows(emb)[0]

    assert_same_bits_on_any_thread_count(train)


@pytest.mark.parametrize("owner", ["model", "head"])
def test_forgetting_the_table_optimizer_raises(owner):
    model = Model()
    dense = torch.optim.SGD((model if owner == "model" else model.head).parameters(), 0.1)
    with pytest.raises(RuntimeError, match=r"emb\.optimizer\.step\(\)"):
        for step in range(2):
            dense.zero_grad()
            model(step).backward()
            dense.step()


def test_zeroing_between_the_two_steps_raises():
    model = Model()
    dense, tables = model.optimizers()
    model(0).backward()
    dense.step()
    dense.zero_grad()
    with pytest.raises(RuntimeError, match="step every optimizer first"):
        tables.step()


def test_a_gradient_buffer_reused_too_early_raises():
    emb, grad = Model().emb, torch.ones(1, 6)
    emb(hr.Batch([1], [0, 1])).backward(grad)
    grad.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        emb.optimizer.step()


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(value, dict))


def through_state_dicts(model):
    twin = Model(hr.Adam(9.0), model.emb.tables[0])
    twin.load_state_dict(through_a_file(model.state_dict()), assign=True)
    twin.emb.optimizer.load_state_dict(through_a_file(model.emb.optimizer.state_dict()))
    return twin


@pytest.mark.parametrize("clone", [copy.deepcopy, through_a_file, through_state_dicts])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_copy_resumes_bit_for_bit(clone, dtype):
    def step(model, seed):
        model(seed).backward()
        model.emb.optimizer.step()

    model = Model(hr.Adam(0.1), hr.Table("t", 12, 6, dtype=dtype))
    model.emb.lr = 0.3
    step(model, 0)
    twin, before = clone(model), all_rows(model.emb)
    step(twin, 1)
    assert_same_bits(all_rows(model.emb), before)
    step(model, 1)
    assert_same_bits(all_rows(twin.emb), all_rows(model.emb))


def test_state_dict_is_checked_and_loads_without_an_optimizer():
    trained, serving = Model().emb, hr.nn.Embeddings([TABLE], seed=1)
    with pytest.raises(RuntimeError, match=r"t\.weight must be a tensor of the shape \[12, 6\]"):
        serving.load_state_dict(trained.state_dict() | {"t.weight": torch.zeros(1, 6)})
    with pytest.raises(RuntimeError, match=r"Missing key.*t\.weight"):
        serving.load_state_dict({})
    serving.load_state_dict(trained.state_dict())
    assert_same_bits(all_rows(serving), all_rows(trained))


def test_tables_are_freed_with_their_module():
    model = Model()
    model(0).backward()
    placement = weakref.ref(model.emb._embeddings._storage)
    del model
    gc.collect()
    assert placement() is None


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [(hr.Adam, torch.optim.Adam, {}), (hr.Adagrad, torch.optim.Adagrad, {"cycle_momentum": False})],
)
def test_one_cycle_schedules_the_rate_and_any_momentum(ours, theirs, options):
    emb = hr.nn.Embeddings([TABLE], ours(0.1, eps=1e-8))
    weight = emb.read_rows("t", range(12)).requires_grad_()
    plain = theirs([weight], 0.1, eps=1e-8)
    cycle = torch.optim.lr_scheduler.OneCycleLR
    schedulers = cycle(emb.optimizer, 0.2, total_steps=9), cycle(plain, 0.2, total_steps=9, **options)
    for step in range(8):
        for rows, scheduler in zip((emb.rows("t"), weight), schedulers, strict=True):
            (rows + step).sin().sum().backward()
            scheduler.optimizer.step()
            scheduler.optimizer.zero_grad()
            scheduler.step()
    assert_near(emb.export_weights("t"), weight.detach().double().numpy())


def test_torch_func_is_refused_by_name():
    emb = hr.nn.Embeddings([TABLE], hr.SGD(1))
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.grad(lambda scale: (emb(hr.Batch([1], [0, 1])) * scale).sum())(torch.tensor(1.0))

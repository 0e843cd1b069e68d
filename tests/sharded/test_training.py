"""Each rank runs single-process tables beside the sharded ones, on the mean of all ranks' losses, and compares."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import hotrow as hr
from tests.embeddings.reference import OPTIMIZERS, Reference, values_of
from tests.sharded.support import (
    ADAM,
    HASHED,
    assert_alike,
    features_of,
    loss_of,
    mixed_tables,
    placed,
    train,
    train_alone,
    used_rows,
)
from tests.support import assert_same_bits


def pair(tables, optimizer=ADAM, **options):
    return hr.nn.ShardedEmbeddings(tables, optimizer, seed=5, **options), hr.nn.Embeddings(tables, optimizer, seed=5)


def backward_on_both(sharded, single, step, weighted=False, choose=lambda features, rank: features):
    for rank in range(ranks := dist.get_world_size()):
        features = choose(features_of(single.tables, step, rank, weighted), rank)
        loss, expected = loss_of(single, features, [step, rank])
        if rank == dist.get_rank():
            own_loss, outputs = loss_of(sharded, features, [step, rank])
            assert_alike(outputs, expected)
            if features:
                own_loss.backward()
        if features:
            (loss / ranks).backward()


def step_both(sharded, single):
    sharded.optimizer.step()
    single.optimizer.step()


def trains_like_one_process(pooling, placement, directory):
    for number, optimizer in enumerate(OPTIMIZERS):
        sharded, single = pair(mixed_tables(pooling), optimizer, **placed(placement, directory / str(number)))
        with sharded:
            assert_same_bits(used_rows(sharded), used_rows(single))
            for step in range(5):
                backward_on_both(sharded, single, step, weighted=step % 2)
                step_both(sharded, single)
            assert_alike(used_rows(sharded), used_rows(single))
            assert sharded.stats().locked_lines == 0


@pytest.mark.parametrize("placement", ["memory", "disk"])
@pytest.mark.parametrize("pooling", ["sum", "mean", None])
def test_every_optimizer_trains_like_one_process(ranks, pooling, placement, tmp_path):
    ranks(trains_like_one_process, pooling, placement, tmp_path)


def trains_maxima_like_one_process():
    """Only some ranks have a max feature in a step, and every other step is an `update`."""
    sharded, single = pair([*mixed_tables("max"), hr.Table("summed", 800, 4)])
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for step in range(6):

        def choose(features, rank, step=step):
            return features if (step + rank) % 3 else {"summed": features["summed"]}

        if step % 2:
            backward_on_both(sharded, single, step, choose=choose)
            sharded.optimizer.step()
        else:
            for each in range(ranks):
                batch = hr.Batch.from_dict(choose(features_of(single.tables, step, each), each))
                outputs = single.lookup_features(batch)
                (sum(output.square().sum() for output in outputs.values()) / ranks).backward()
                if each == rank:
                    sharded.update(batch, {name: 2 * output.detach() for name, output in outputs.items()})
        single.optimizer.step()
        assert_alike(used_rows(sharded), used_rows(single))


def test_max_pooling_trains_like_one_process(two_ranks):
    two_ranks(trains_maxima_like_one_process)


def updates_like_the_reference():
    tables = [hr.Table("a", 150, 7, features={"x": "mean", "y": "sum"}), hr.Table("b", 150, 64, None)]
    emb, ranks = hr.nn.ShardedEmbeddings(tables, ADAM, sharding="rows"), dist.get_world_size()
    reference, rng = Reference(emb, ADAM), np.random.default_rng(0)
    for step in range(5):
        features = features_of(tables, step, 0, weighted=True)
        expected = reference.lookup(features)
        grads = [{name: rng.normal(size=each.shape) for name, each in expected.items()} for _ in range(ranks)]
        batch = hr.Batch.from_dict(features)
        for name, output in values_of(emb.lookup_features(batch)).items():
            assert_alike(output.double(), torch.from_numpy(expected[name]))
        emb.update(batch, {name: grad.astype(np.float32) for name, grad in grads[dist.get_rank()].items()})
        reference.update(features, {name: sum(each[name] for each in grads) / ranks for name in expected})
    assert_alike([emb.export_weights(table).astype(float) for table in tables], reference.rows)


def test_update_agrees_with_a_float64_reference(ranks):
    ranks(updates_like_the_reference)


def large_batches(sharding):
    tables = [hr.Table(f"t{n}", 5000, 8, ("sum", "mean")[n % 2], init_range=1) for n in range(12)]
    sharded, single = pair([*tables, hr.Table("big", 200_000, 4, init_range=1)], hr.SGD(0.01), sharding=sharding)
    for step, (bag, distinct) in enumerate([(1, 5000), (20, 5000), (20, 3)]):
        for rank in range(ranks := dist.get_world_size()):
            rng = np.random.default_rng([step, rank])
            batch = hr.Batch(rng.integers(-1, distinct, 13 * 300 * bag), np.arange(13 * 300 + 1) * bag)
            expected = single(batch)
            grad = torch.from_numpy(rng.normal(size=expected.shape)).float()
            expected.backward(grad / ranks)
            if rank == dist.get_rank():
                assert_alike(output := sharded(batch), expected)
                output.backward(grad)
        step_both(sharded, single)
    for table in single.tables:
        assert_alike(sharded.export_weights(table), single.export_weights(table))
    return sharded.stats().bytes_held / single.stats().bytes_held


@pytest.mark.parametrize("sharding", ["auto", "rows"])
def test_large_batches_and_even_shards(ranks, sharding):
    assert ranks(large_batches, sharding) == pytest.approx([1 / ranks.count] * ranks.count, abs=0.01)


def rows_after_training(placement, directory, prefetch):
    tables = [*mixed_tables("mean"), hr.Table("half", 2000, 9, dtype="bfloat16", init_range=1)]
    with hr.nn.ShardedEmbeddings(tables, ADAM, **placed(placement, directory)) as emb:
        batches = [hr.Batch.from_dict(features_of(tables, step, dist.get_rank())) for step in range(8)]
        for batch in emb.pipeline(batches, depth=3) if prefetch else batches:
            emb(batch).square().sum().backward()
            emb.optimizer.step()
        assert emb.stats().locked_lines == 0
        return used_rows(emb)


def test_placement_and_prefetch_do_not_change_a_bit(ranks, tmp_path):
    expected = ranks(rows_after_training, "memory", None, False)[0]
    for placement, prefetch in ("memory", True), ("host store", False), ("disk", True):
        assert_same_bits(ranks(rows_after_training, placement, tmp_path, prefetch), [expected] * ranks.count)


def hashed_tables():
    tables, options = [hr.Table("hashed", HASHED, 6, init_range=1), *mixed_tables()[:2]], {"cache_bytes": 1 << 20}
    sharded, single = hr.nn.ShardedEmbeddings(tables, ADAM, **options), hr.nn.Embeddings(tables, ADAM, **options)
    train(sharded, range(6))
    train_alone(single, range(6), dist.get_world_size())
    assert_alike(used_rows(sharded), used_rows(single))


def test_ids_of_62_bits(ranks):
    ranks(hashed_tables)


def irregular_steps():
    sharded, single = pair([*mixed_tables(), hr.Table("frozen", 500, 4, trainable=False)])
    for step in range(3):  # accumulation
        backward_on_both(sharded, single, step)
    step_both(sharded, single)
    for names in (["first", "large"], ["small"], ["tiny"]), ([], ["other", "frozen"], []), ([], [], []):
        # Adam counts a step only for the tables that some rank used.
        backward_on_both(sharded, single, 3, choose=lambda all, rank, names=names: {n: all[n] for n in names[rank]})
        step_both(sharded, single)
    backward_on_both(sharded, single, 4)
    sharded.zero_grad(), single.zero_grad()
    for emb, ranks in (sharded, [dist.get_rank()]), (single, range(dist.get_world_size())):
        for rank in ranks:
            joined = emb(hr.Batch.from_dict(features_of(emb.tables, 5, rank)))
            tied = emb.rows("shared", torch.tensor([[4, 8], [4, 4 * rank]]))
            ((joined.square().sum() + tied.square().sum()) / len(ranks)).backward()
    step_both(sharded, single)
    backward_on_both(sharded, single, 6)
    step_both(sharded, single)
    assert_alike(used_rows(sharded), used_rows(single))


def test_accumulation_subsets_frozen_tables_and_tied_rows(ranks):
    ranks(irregular_steps)


def some_features_get_no_gradient():
    emb = hr.nn.ShardedEmbeddings(mixed_tables(), ADAM, cache_bytes=1 << 20)
    batch = hr.Batch.from_dict(features_of(emb.tables, 0, 0))
    outputs = emb.lookup_features(batch)
    assert emb.stats().locked_lines > 0
    outputs["large"].sum().backward()
    emb.optimizer.step()
    assert emb.stats().locked_lines == 0


def test_a_step_ends_the_locks_of_features_without_a_gradient(two_ranks):
    two_ranks(some_features_get_no_gradient)


def trained_sample_weights():
    sharded, single = pair([*mixed_tables("mean"), hr.Table("half", 300, 9, dtype="float16", init_range=1)])
    features, grads = features_of(single.tables, 0, 2 * dist.get_rank() + 1 - dist.get_rank() % 2, weighted=True), []
    for emb, prefetch in (single, False), (sharded, False), (sharded, True):
        weights = {name: torch.tensor(each[2], requires_grad=True) for name, each in features.items()}
        batch = hr.Batch.from_dict({name: (*features[name][:2], weights[name]) for name in features})
        if prefetch:
            emb.prefetch(batch)
        outputs = emb.lookup_features(batch)
        loss = emb(batch).square().sum() + outputs["large"].sum() + outputs["half"].sum()
        grads.append(torch.autograd.grad(loss, list(weights.values())))
    assert_alike(grads[1:], [grads[0]] * 2)
    assert sharded.stats().pending_bytes == 0


def test_sample_weights_get_their_gradient(ranks):
    ranks(trained_sample_weights)


def clipping_and_scaling():
    sharded, single = pair(mixed_tables(), hr.SGD(1))
    for step, order in enumerate([2, 1, float("inf")]):
        backward_on_both(sharded, single, step, choose=lambda all, rank, step=step: {} if rank == step else all)
        assert_alike(hr.nn.clip_grad_norm_(sharded, 0.5, order), hr.nn.clip_grad_norm_(single, 0.5, order))
        if step == 1:  # more on top of what has been delivered and scaled
            backward_on_both(sharded, single, 7, choose=lambda all, rank: {} if rank else all)
        step_both(sharded, single)
    scaler, rank = torch.amp.GradScaler("cpu", init_scale=1024), dist.get_rank()
    for poison in float("inf") if rank == 1 else 1, 1:  # one rank's overflow makes all skip the step
        scaler.scale(loss_of(sharded, features_of(single.tables, 0, rank), [0, rank])[0] * poison).backward()
        scaler.step(sharded.optimizer)
        scaler.update()
        sharded.optimizer.zero_grad()
    train_alone(single, [0], dist.get_world_size())
    assert scaler.get_scale() == 512
    assert_alike(used_rows(sharded), used_rows(single))


def test_clipping_and_loss_scaling_see_all_ranks(ranks):
    ranks(clipping_and_scaling)


class Model(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.tables, self.dense = kind(mixed_tables(), ADAM), torch.nn.Linear(93, 2)

    def forward(self, batch, use_tables):
        pooled = self.tables(batch)
        return self.dense(pooled if use_tables else pooled.detach()).tanh().sum()


def inside_ddp(find_unused):
    ours, single, ranks = Model(hr.nn.ShardedEmbeddings), Model(hr.nn.Embeddings), dist.get_world_size()
    ddp = DistributedDataParallel(ours, find_unused_parameters=find_unused, gradient_as_bucket_view=find_unused)
    optimizers = {model: torch.optim.SGD(model.parameters(), 0.01) for model in (ours, single)}

    def inputs(step, rank):
        return hr.Batch.from_dict(features_of(single.tables.tables, step, rank)), not (find_unused and step == rank)

    loader = (inputs(step, dist.get_rank()) for step in range(6))
    for step, own in enumerate(ours.tables.pipeline(loader, key=lambda item: item[0])):
        with ddp.no_sync() if step == 4 else contextlib.nullcontext():
            ddp(*own).backward()
        (sum(single(*inputs(step, rank)) for rank in range(ranks)) / ranks).backward()
        for model, optimizer in optimizers.items() if step != 4 else ():
            hr.nn.clip_grad_norm_(model, 5)
            optimizer.step()
            model.tables.optimizer.step()
            model.zero_grad()
    assert_alike(ours.dense.state_dict(), single.dense.state_dict())
    assert_alike(used_rows(ours.tables), used_rows(single.tables))


@pytest.mark.parametrize("find_unused", [False, True])
def test_a_model_inside_ddp_trains_like_one_process(ranks, find_unused):
    ranks(inside_ddp, find_unused)


def ranks_take_turns(synchronized, compressed):
    ours, single, ranks = Model(hr.nn.ShardedEmbeddings), Model(hr.nn.Embeddings), dist.get_world_size()
    ddp = DistributedDataParallel(ours, find_unused_parameters=True)
    if compressed:
        ddp.register_comm_hook(None, fp16_compress_hook)
    batch = hr.Batch.from_dict(features_of(single.tables.tables, 0, 0))
    for turn in range(1 if compressed else 3):  # the last rank never has one
        with contextlib.nullcontext() if synchronized or turn == 2 else ddp.no_sync():
            ddp(batch, dist.get_rank() == turn < 2).backward()
        (single(batch, turn < 2) / ranks).backward()
    step_both(ours.tables, single.tables)
    assert_alike(used_rows(ours.tables), used_rows(single.tables))


@pytest.mark.parametrize(("synchronized", "compressed"), [(True, False), (False, False), (True, True)])
def test_ddp_s_average_keeps_a_gradient_that_only_some_ranks_have(ranks_of, synchronized, compressed):
    ranks_of(3)(ranks_take_turns, synchronized, compressed)


def prefetches_that_do_not_match():
    sharded, single = pair(mixed_tables(), cache_bytes=1 << 20)
    batches = [hr.Batch.from_dict(features_of(single.tables, step, dist.get_rank())) for step in range(3)]
    for batch in batches:
        sharded.prefetch(batch)
    with torch.no_grad():
        for batch in batches[::-1] if dist.get_rank() else batches:
            assert_alike(sharded(batch), single(batch))
        for batch in batches[0], batches[dist.get_rank()]:
            assert_alike(sharded(batch), single(batch))


def test_ranks_may_use_prefetched_batches_in_any_order(ranks):
    ranks(prefetches_that_do_not_match)


def dropped_prefetches(directory):
    sharded, single = pair(mixed_tables(), path=directory, cache_bytes=1 << 20)
    with sharded:
        train(sharded, [0])
        sharded.checkpoint()
        batches = [hr.Batch.from_dict(features_of(single.tables, step, dist.get_rank())) for step in range(8)]
        for batch in sharded.pipeline(batches, depth=6):
            sharded(batch).sum().backward()
            sharded.optimizer.step()
            break
        sharded.restore()
        train_alone(single, [0], dist.get_world_size())
        with torch.no_grad():
            for batch in sharded.pipeline(batches[2:4]):
                assert_alike(sharded(batch), single(batch))
        assert sharded.stats().locked_lines == 0


def test_prefetched_batches_may_be_dropped(two_ranks, tmp_path):
    two_ranks(dropped_prefetches, tmp_path)


def bytes_sent(rows, bag, sharding):
    emb = hr.nn.ShardedEmbeddings([hr.Table(f"t{n}", 10**5, 32) for n in range(8)], ADAM, sharding=sharding)
    ids = np.random.default_rng(dist.get_rank()).integers(rows, size=8 * 1000 * bag)
    with mock.patch.object(emb._embeddings._storage.ranks, "swap", wraps=emb._embeddings._storage.ranks.swap) as spy:
        emb(hr.Batch(ids, np.arange(8 * 1000 + 1) * bag)).sum().backward()
        emb.optimizer.step()
    assert spy.call_count == 6
    other = 1 - dist.get_rank()
    return sum(sent.itemsize * sizes[other] for (_, sent, _, sizes), _ in spy.call_args_list if sizes)


@pytest.mark.parametrize(
    ("rows", "bag", "sharding", "words"),
    [
        (100, 20, "rows", 8 * 100 / 2 * (1 + 2 * 32)),
        (10**5, 1, "rows", 8 * 1000 / 2 * (1 + 2 * 32)),
        (10**5, 20, "rows", 8 * 1000 * (20 / 2 + 1 + 2 * 32)),
        (10**5, 20, "auto", 8 * 1000 / 2 * (20 + 1 + 2 * 32)),
    ],
)
def test_the_bytes_exchanged_follow_the_documented_formula(two_ranks, rows, bag, sharding, words):
    assert two_ranks(bytes_sent, rows, bag, sharding) == pytest.approx([4 * words] * 2, rel=0.03)


def subgroups():
    dist.new_group([0, 1])  # so that ranks 0 and 2 do not belong to as many groups
    groups = [dist.new_group([0, 2]), dist.new_group([1])]
    group = groups[dist.get_rank() % 2]
    emb = hr.nn.ShardedEmbeddings([hr.Table("t", 50, 2, init_range=0)], hr.SGD(1), group=group)
    (emb(hr.Batch([7], [0, 1])).sum() * dist.get_rank() ** 2).backward()
    emb.optimizer.step()
    return emb.read_rows("t", [7]).tolist()


def test_a_group_of_some_of_the_ranks(ranks_of):
    assert ranks_of(3)(subgroups) == [[[-2, -2]], [[-1, -1]], [[-2, -2]]]


def compiled_model():
    model = Model(hr.nn.ShardedEmbeddings)
    batch = hr.Batch.from_dict(features_of(model.tables.tables, 0, 2 * dist.get_rank()))
    expected, before = model(batch, True), used_rows(model.tables)
    assert_alike(loss := torch.compile(model, backend="eager")(batch, True), expected)
    loss.backward()
    model.tables.optimizer.step()
    assert not np.array_equal(used_rows(model.tables), before)


def test_a_compiled_model_leaves_the_lookup_outside_its_graph(two_ranks):
    two_ranks(compiled_model)

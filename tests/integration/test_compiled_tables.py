"""hr.nn.Embeddings inside a compiled graph. The eager module is the reference; tests/embeddings checks that one."""

import copy
import gc
import os
import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hotrow as hr
from tests.embeddings.reference import all_rows, random_feature
from tests.integration.keyed import StandIn
from tests.support import assert_near, assert_same_bits

BACKEND = os.environ.get("HOTROW_TEST_COMPILER", "aot_eager")
POOLED = [hr.Table("a", 30, 4, init_range=1), hr.Table("b", 20, 6, "mean", init_range=1)]
MIXED = [hr.Table("a", 30, 4, init_range=1), hr.Table("b", 20, 10, None, ["b", "unused"], init_range=1)]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend=BACKEND, fullgraph=True, dynamic=True)


def arrays(samples, features=2):
    """Ids, offsets and weights that train."""
    ids, offsets, weights = map(
        torch.tensor, random_feature(np.random.default_rng(samples), 20, features * samples, weighted=True)
    )
    return ids, offsets, weights.requires_grad_()


def flat(samples):
    ids, offsets, weights = arrays(samples)
    return [hr.Batch(ids, offsets, weights)], weights


def by_name(samples):
    ids, offsets, weights = arrays(samples, 1)
    return [hr.Batch.from_dict({"b": (ids, offsets, weights), "a": np.arange(samples) % 30, "unused": [1, 2]})], weights


def from_numpy(samples):
    return [hr.Batch(*(array.detach().numpy() for array in arrays(samples)))], None


def keyed(samples):
    ids, offsets, weights = arrays(samples, 3)
    return [StandIn(["b", "other", "a"], ids, offsets.diff(), weights)], weights


def loose(features):
    return lambda samples: (given := arrays(samples, features), given[2])


def lookup(emb, batch):
    return emb(batch)


def twice_and_tied(emb, batch):
    return emb(batch) + emb(batch) + emb.rows("a").sin().sum() + emb.rows("b", torch.tensor([[1, 1], [4, -1]])).sum()


def features(emb, batch):
    named = emb.lookup_features(batch)
    return hr.jagged_to_padded_dense(*named["b"], 3).sum(1) * named["a"].sum(1, keepdim=True)


def made_inside(emb, ids, offsets, weights):
    return emb(hr.Batch(ids, offsets, weights))


def named_inside(emb, ids, offsets, weights):
    return emb(hr.Batch.from_dict({"b": (ids, offsets, weights), "a": offsets[1:] % 30}))


def recomputed(emb, batch):
    return checkpoint(lambda: emb(batch).sin(), use_reentrant=False)


class Model(torch.nn.Module):
    def __init__(self, pool=lookup, tables=POOLED, **options):
        super().__init__()
        torch.manual_seed(0)
        self.emb = hr.nn.Embeddings(tables, hr.Adagrad(0.1, eps=0.1, weight_decay=0.1), **options)
        self.head, self.pool = hr.nn.Linear(10, 3, activation="gelu"), pool

    def forward(self, *inputs):
        return self.head(self.pool(self.emb, *inputs)).square().mean()


@pytest.mark.parametrize(
    ("pool", "make", "tables"),
    [
        (lookup, flat, POOLED),
        (lookup, from_numpy, POOLED),
        (lookup, keyed, POOLED),
        (lookup, flat, MIXED[1:]),
        (twice_and_tied, flat, POOLED),
        (features, by_name, MIXED),
        (made_inside, loose(2), POOLED),
        (named_inside, loose(1), POOLED),
        (recomputed, flat, POOLED),
    ],
)
def test_one_graph_trains_the_tables_on_every_batch_size(pool, make, tables):
    results = []
    for wrap in compiled, lambda model: model:
        model, seen = Model(pool, tables), []
        run = wrap(model)
        for step, samples in enumerate([13, 7, 32, 2]):
            inputs, weights = make(samples)
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                loss = run(*inputs)
            del inputs
            loss.backward()
            seen += [loss, hr.nn.clip_grad_norm_(model, 1.0), *([] if weights is None else [weights.grad])]
            model.emb.optimizer.step()
        results.append([*seen, *all_rows(model.emb), model.head.weight.grad])
    for pair in zip(*results, strict=True):
        assert_near(*pair)


def test_the_rows_of_a_feature_that_the_loss_ignores_do_not_decay():
    before = all_rows(emb := Model().emb)
    compiled(lambda batch: emb.lookup_features(batch))(*flat(5)[0])["a"].sum().backward()
    emb.optimizer.step()
    assert [np.array_equal(*pair) for pair in zip(all_rows(emb), before, strict=True)] == [False, True]


def test_a_copy_shares_the_graph_but_not_the_rows_and_both_are_freed():
    model, run = Model(), compiled(lookup)
    twin, before = copy.deepcopy(model), all_rows(model.emb)
    kept = run(model.emb, *flat(5)[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        run(twin.emb, *flat(5)[0]).sum().backward()
    for each in model, twin:
        each.emb.optimizer.step()
    assert_same_bits(all_rows(model.emb), before)
    assert not np.array_equal(all_rows(twin.emb)[0], before[0])
    placements = [weakref.ref(each.emb._embeddings._storage) for each in (model, twin)]
    del model, twin, each, kept
    gc.collect()
    assert [placement() for placement in placements] == [None, None]


def test_gradients_accumulate_and_a_graph_follows_freezing_and_no_grad():
    results = []
    for wrap in compiled, lambda model: model:
        model = Model(twice_and_tied)
        run, (first,), (second,) = wrap(model), from_numpy(13)[0], from_numpy(7)[0]
        for trains in True, False, True:
            model.emb.requires_grad_(trains)
            for loss in [run(first), run(second), run(first)]:
                loss.backward()
            model.emb.optimizer.step()
        with torch.no_grad():
            results.append([run(first), *all_rows(model.emb)])
    for pair in zip(*results, strict=True):
        assert_near(*pair)


def test_a_graph_uses_and_ends_the_locks_of_a_prefetch():
    model = Model(cache_bytes=1 << 20)
    run, batches = compiled(model), []
    for samples in 13, 7:
        batches += from_numpy(samples)[0]
        model.emb.prefetch(batches[-1])
        run(batches[-1]).backward()
        assert model.emb.stats().locked_lines > 0
        model.emb.optimizer.step()
        assert model.emb.stats().locked_lines == 0


def test_bad_batches_raise_as_they_do_eagerly():
    emb, run = Model().emb, compiled(made_inside)
    ids, offsets = torch.arange(7), torch.tensor([0, 1, 2, 3, 7])
    with torch.inference_mode():
        assert_same_bits(run(emb, ids, offsets, None), emb(hr.Batch(ids, offsets)))
        with pytest.raises(IndexError, match="sample 1 of feature 'b'"):
            run(emb, ids + 15, offsets, None)
        with pytest.raises(ValueError, match="offsets"):
            run(emb, ids, offsets.flip(0), None)
        with pytest.raises(ValueError, match="no table has the features"):
            compiled(lookup)(emb, hr.Batch.from_dict({"c": [1, 2]}))


def test_a_batch_can_leave_the_graph_that_made_it():
    emb, (ids, offsets, _) = Model().emb, arrays(5)
    batch, expected = compiled(lambda: hr.Batch(ids, offsets))(), emb(hr.Batch(ids, offsets))
    ids.zero_()
    assert_same_bits(emb(batch), expected)


def test_a_graph_that_breaks_at_a_lookup_does_not_trace_into_it():
    """Only the offsets tell how many rows an unpooled feature has."""
    emb, ([batch], _) = hr.nn.Embeddings(MIXED, hr.SGD(0.1)), by_name(3)
    traced = []

    def note(graph, _):
        traced.extend(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return graph

    def rows():
        return emb.lookup_features(batch)["b"][0] * 2

    torch.compiler.reset()
    assert_same_bits(torch.compile(rows, backend=note)(), rows())
    assert traced and not [trace for trace in traced if "storage" in trace or "resolver" in trace]

"""What every storage must do. Each check gets a way to make tables there, and a directory.

With several ranks, all make the same calls, so that the mean of their gradients is each one's.
"""

import copy
from functools import partial

import numpy as np
import pytest
import safetensors.numpy
import torch

import hotrow as hr
from hotrow.spec import MAX_POOLED, Query
from tests.living.model import everywhere

TABLES = [hr.Table("large", 900, 4, init_range=1), hr.Table("small", 9, 2, "mean", dtype="float16", init_range=0)]
BATCH = hr.Batch.from_dict({"large": [[1, 2, 2], [], [899, -1]], "small": [[3], [3, 4], []]})
ONES = np.ones((3, 6), np.float32)
FIRST = [hr.Embeddings(TABLES, device="cpu").export_weights(table) for table in TABLES]


def after(steps):
    """The weights after that many steps of SGD(1) on ONES."""
    large, small = (weights.copy() for weights in FIRST)
    for _ in range(steps):
        large[[1, 2, 899]] -= np.float32([[1], [2], [1]])
        small[[3, 4]] -= np.float32([[1.5], [0.5]])
    return [large, small]


def train(emb, steps=1):
    for _ in range(steps):
        emb.update(BATCH, ONES)
    return emb


def assert_holds(emb, expected):
    np.testing.assert_equal([emb.export_weights(table) for table in TABLES], expected)
    np.testing.assert_equal([np.asarray(emb.read_rows(table, range(table.rows))) for table in TABLES], expected)


def lookups_pool_the_rows(make, directory):
    large, small = after(1)
    expected = np.zeros((3, 6), np.float32)
    expected[0, :4], expected[2, :4] = large[1] + 2 * large[2], large[899]
    expected[0, 4:], expected[1, 4:] = small[3], (small[3] + small[4]) / 2
    emb = train(make())
    np.testing.assert_allclose(emb(BATCH).detach(), expected, atol=1e-6)
    np.testing.assert_equal(emb.lookup_features(BATCH)["small"].detach().numpy(), expected[:, 4:])


def autograd_and_update_take_the_same_step(make, directory):
    emb = make()
    for batch in emb.pipeline([BATCH] * 2):
        emb(batch).sum().backward()
        emb.optimizer.step()
    assert_holds(train(emb), after(3))
    assert emb.stats().locked_lines == 0


def sample_weights_get_their_gradient(make, directory):
    weights = torch.ones(2, requires_grad=True)
    make().lookup_features(hr.Batch.from_dict({"large": ([5, 6], [0, 2], weights)}))["large"].sum().backward()
    np.testing.assert_allclose(weights.grad, FIRST[0][[5, 6]].sum(1), atol=1e-6)


def a_max_trains_its_winners(make, directory):
    """The bags are long enough that owners would pool them, were they sums."""
    emb = make(tables=[hr.Table("t", 900, 5, features={"max": "max", "sum": "sum"})])
    weight = torch.from_numpy(np.random.default_rng(0).integers(-4, 3, (900, 5))).float().requires_grad_()
    emb.import_weights("t", weight.detach())
    ids, offsets, scales = torch.arange(60) * 7 % 50, torch.tensor([0, 40, 40, 60]), torch.full((60,), 2.0)
    grad, twin = torch.arange(30.0).view(3, 10), torch.optim.SGD([weight], 1)
    for way, passes in ("backward", 1), ("update", 1), ("backward", 2):
        batch = hr.Batch.from_dict({"max": (ids, offsets), "sum": (ids, offsets, scales.requires_grad_(passes == 2))})
        pool = partial(torch.nn.functional.embedding_bag, ids, weight, offsets[:-1])
        expected = torch.cat([pool(mode="max"), 2 * pool(mode="sum")], 1)
        emb.prefetch(batch)
        out = emb(batch)
        assert torch.equal(out, expected)
        for _ in range(passes):
            expected.backward(grad, retain_graph=True)
            if way == "update":
                emb.update(batch, grad)
            else:
                out.backward(grad, retain_graph=True)
        emb.optimizer.step()
        twin.step()
        twin.zero_grad()
        np.testing.assert_equal(emb.export_weights("t"), weight.detach().numpy())
        assert emb.stats().locked_lines == 0


def a_query_may_ask_any_table_for_a_max(make, directory):
    storage, rows = make()._embeddings._storage, FIRST[0][[5, 6, 7]]
    query = Query(storage.layout, np.array([[0, MAX_POOLED, 0, 1]]), np.array([5, 6, 7]), np.array([0, 3]))
    np.testing.assert_equal(storage.lookup(query, ONES, True, False), rows.max(0, keepdims=True))
    np.testing.assert_equal(storage.winners(query, False), [rows.argmax(0, keepdims=True) + 1])


def clipping_sees_the_gradient_by_row(make, directory):
    (emb := make())(BATCH).sum().backward()
    assert hr.nn.clip_grad_norm_(emb, 1e9).item() == pytest.approx((4 * (1 + 4 + 1) + 2 * (2.25 + 0.25)) ** 0.5)


def written_rows_saturate_and_the_last_wins(make, directory):
    emb, expected = make(), after(0)
    emb.write_rows("small", [2, -1, 2], [[1, 1], [2, 2], [7e4, -3]])
    expected[1][2] = 65504, -3
    assert_holds(emb, expected)


def refused_calls_change_nothing(make, directory):
    emb, only_one_row = train(make()), ONES.copy()
    only_one_row[2, 0] = np.nan
    refusals = [
        (IndexError, lambda: emb.update(hr.Batch.from_dict({"large": [1, 2, 900], "small": [1, 1, 1]}), ONES)),
        (ValueError, lambda: emb.update(BATCH, ONES[:2])),
        (FloatingPointError, lambda: emb.update(BATCH, only_one_row)),
        (FloatingPointError, lambda: ((1e20 * emb(BATCH)).sum().backward(), emb.optimizer.step())),
        (IndexError, lambda: emb.write_rows("small", [1, 9], ONES[:2, :2])),
        (ValueError, lambda: emb.import_weights("small", ONES)),
        (ValueError, emb.restore),
        (TypeError, lambda: emb.checkpoint("text")),
        (FileNotFoundError, lambda: emb.load(directory / "nothing")),
    ]
    for error, call in refusals:
        with pytest.raises(error):
            call()
    emb.optimizer.step()
    assert_holds(train(emb), after(2))


def checkpoints_go_back_and_forth(make, directory):
    emb = make()
    ids = [train(emb).checkpoint(b"%d" % steps, keep=steps == 1) for steps in range(1, 5)]
    assert emb.checkpoints() == [ids[0], *ids[2:]]
    for id, steps in (ids[0], 1), (None, 4), (ids[2], 3):
        assert train(emb).restore(id) == b"%d" % steps
        assert_holds(emb, after(steps))
    emb.release(ids[0])
    assert emb.checkpoints() == ids[2:]
    assert emb.repair() == {}
    assert_holds(emb, after(3))


def a_state_dict_goes_back(make, directory):
    emb = train(make())
    state = copy.deepcopy(emb.state_dict())
    train(emb).load_state_dict(state)
    assert_holds(emb, after(1))


def a_copy_has_every_row_and_the_state(make, directory):
    expected = train(hr.Embeddings(TABLES, hr.Adam(1), seed=5), 2)
    train(make(hr.Adam(1), seed=5)).save(directory / "copy")
    (other := train(make(hr.Adam(1), "other"), 3)).load(directory / "copy")
    assert_holds(train(other), [expected.export_weights(table) for table in TABLES])


def exports_and_imports_have_every_row(make, directory):
    emb, other = train(make()), make(name="other")
    emb.export_safetensors(directory / "all")
    exported = safetensors.numpy.load_file(directory / "all")
    np.testing.assert_equal([exported[f"{table.name}.weight"] for table in TABLES], after(1))
    train(emb).export_safetensors(directory / "written", written_only=True)
    other.import_safetensors(directory / "written")
    assert_holds(other, after(2))
    for table, weights in zip(TABLES, after(5), strict=True):
        other.import_weights(table, weights)
    assert_holds(other, after(5))


def a_quantized_copy_has_every_row(make, directory):
    with train(make()).quantize("float16", directory / "half") as half:
        assert_holds(half, [weights.astype(np.float16) for weights in after(1)])
        with pytest.raises(RuntimeError, match="read-only"):
            half.write_rows("small", [0], [[1, 1]])


def deleted_rows_start_afresh_and_a_restore_brings_them_back(make, directory):
    emb, fresh, ids = train(make(hr.Adagrad(1))), train(make(hr.Adagrad(1), "fresh")), [1, 2, 3, -1, 899]
    emb.checkpoint()
    emb.delete_rows("large", [2, 2, 3, -1])
    emb.compact()
    assert emb.contains("large", ids).tolist() == [True, False, False, False, True]
    assert torch.equal(emb.read_rows("large", [2]), torch.from_numpy(FIRST[0][[2]]))
    own = {id: row for ids, rows in emb.scan("large") for id, row in zip(ids.tolist(), rows.tolist(), strict=True)}
    found = {id: row for its in everywhere(own) for id, row in its.items()}
    assert found == dict(zip([1, 899], fresh.read_rows("large", [1, 899]).tolist(), strict=True))
    assert torch.equal(train(emb).read_rows("large", [2]), fresh.read_rows("large", [2]))
    emb.delete_rows("large", ids)
    assert emb.advance(5) == {"large": 0, "small": 0}
    emb.restore()
    assert (emb.contains("large", ids).tolist(), emb.time) == ([True, True, False, False, True], None)


def top_k_searches_the_rows_that_exist(make, directory):
    emb, rng = make(), np.random.default_rng(0)
    ids, rows = np.arange(0, 900, 3), rng.integers(1, 4, (300, 4)).astype(np.float32)
    emb.write_rows("large", ids, rows)
    rng = np.random.default_rng(emb._embeddings._storage.ranks.rank)  # each has queries of its own
    for sign, k in (1, 7), (-1, 7), (1, 302):  # with -1, rows that do not exist would win
        queries = sign * rng.integers(1, 4, (rng.integers(1, 5), 4)).astype(np.float32)
        excluded = rng.choice(ids, (len(queries), 60))
        scores, found = emb.top_k(
            "large", torch.from_numpy(queries), k, exclude=(excluded.ravel(), np.arange(len(queries) + 1) * 60)
        )
        for number, query in enumerate(queries):
            best = sorted(
                (-score, id) for score, id in zip(rows @ query, ids, strict=True) if id not in excluded[number]
            )
            best = (best + [(np.inf, -1)] * k)[:k]
            assert list(zip((-scores[number]).tolist(), found[number].tolist(), strict=True)) == best
    emb.write_rows("small", [2, 7], [[1, 0], [3, 1]])
    with emb.quantize("int8", directory / "int8") as copy:
        for each in emb, copy:
            assert each.top_k("small", np.ones((1, 2), np.float32), 2)[1].tolist() == [[7, 2]]


CHECKS = [
    top_k_searches_the_rows_that_exist,
    deleted_rows_start_afresh_and_a_restore_brings_them_back,
    lookups_pool_the_rows,
    autograd_and_update_take_the_same_step,
    sample_weights_get_their_gradient,
    a_max_trains_its_winners,
    a_query_may_ask_any_table_for_a_max,
    clipping_sees_the_gradient_by_row,
    written_rows_saturate_and_the_last_wins,
    refused_calls_change_nothing,
    checkpoints_go_back_and_forth,
    a_state_dict_goes_back,
    a_copy_has_every_row_and_the_state,
    exports_and_imports_have_every_row,
    a_quantized_copy_has_every_row,
]


def run(check, kind, placement, directory):
    def make(optimizer=None, name="tables", tables=TABLES, **options):
        options |= {} if placement == "arrays" else {"cache_bytes": 2000}
        return kind(tables, optimizer or hr.SGD(1), path=directory / name if placement == "disk" else None, **options)

    check(make, directory)

"""Models that change: additions in place, loading some tables, and an optimizer for each table."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint.state_dict as distributed_state

import hotrow as hr
from tests.store.training import OPTIMIZER, TABLES, contents, make, train

USERS, PRODUCTS, FROZEN = TABLES
NEW = hr.Table("new", 70, 6, optimizer=hr.Ftrl(0.5))


def by_name(emb):
    return {table.name: its for table, *its in zip(emb.tables, *contents(emb), strict=True)}


def test_tables_rows_and_features_are_added_in_place(tmp_path):
    with train(make(tmp_path), 0, 3) as emb:
        earlier, before = emb.checkpoint(), by_name(emb)
    changed = [NEW, FROZEN, replace(USERS, rows=4000, pooling="mean"), PRODUCTS]
    with make(tmp_path, tables=changed) as emb:
        assert by_name(emb)["products"] == before["products"]
        assert by_name(emb)["users"][0].startswith(before["users"][0])
        (twin := make(tables=changed)).load(tmp_path, ["users", "products"])
        assert contents(train(emb, 3, 6)) == contents(train(twin, 3, 6))
    with hr.Embeddings.open(tmp_path) as emb:
        assert (emb.tables, contents(emb)) == (tuple(changed), contents(twin))
        emb.restore(earlier)
        assert by_name(emb)["products"] == before["products"] and not emb.contains("new", range(70)).any()
    with pytest.raises(ValueError, match="there is a table 'new' too"):
        make(tmp_path)


def test_an_addition_that_is_never_committed_leaves_no_trace(tmp_path):
    train(make(tmp_path), 0, 3).close()
    with pytest.raises(ZeroDivisionError), make(tmp_path, tables=[NEW, *TABLES]) as emb:
        train(emb, 3, 20)
        raise ZeroDivisionError
    assert contents(make(tmp_path)) == contents(train(make(), 0, 3))


@pytest.mark.parametrize("frozen", [{"optimizer": None}, {"tables": [replace(t, trainable=False) for t in TABLES]}])
def test_a_frozen_table_keeps_its_state_until_it_trains_again(tmp_path, frozen):
    train(make(tmp_path / "a"), 0, 3).close()
    with make(tmp_path / "a", **frozen) as emb:
        emb.write_rows("users", range(3000), emb.read_rows("users", range(3000)))
        emb.save(tmp_path / "b")
    for name in "ab":
        with pytest.raises(ValueError, match="optimizer of table 'users' is Adam, not Ftrl"):
            make(tmp_path / name, optimizer=hr.Ftrl(1))
        assert contents(train(make(tmp_path / name), 3, 6)) == contents(train(make(), 0, 6))


def test_a_table_without_state_gains_some_in_place(tmp_path):
    train(make(tmp_path, optimizer=hr.SGD(0.1)), 0, 3).close()
    tables = [USERS, replace(FROZEN, trainable=True), replace(PRODUCTS, optimizer=hr.SGD(0.1))]
    (twin := make(tables=tables, optimizer=hr.Adagrad(0.1))).load(tmp_path, tables)
    for start in 3, 30:  # the second time, the segments have records of both sizes
        with make(tmp_path, tables=tables, optimizer=hr.Adagrad(0.1)) as emb:
            assert contents(train(emb, start, start + 9))[0] == contents(train(twin, start, start + 9))[0]


@pytest.mark.parametrize("cache_bytes", [None, 9999])
def test_loading_some_tables(tmp_path, cache_bytes):
    (source := train(make(tmp_path, seed=3), 0, 3)).checkpoint()
    tables = [replace(PRODUCTS, optimizer=hr.Adagrad(0.1)), NEW, USERS]
    before = by_name(emb := train(make(None, cache_bytes, tables), 5, 9))
    with pytest.raises(ValueError, match="no table 'new'"):
        emb.load(tmp_path, ["users", "new"])
    assert by_name(emb) == before
    emb.load(tmp_path, ["users", "products"])
    assert (by_name(emb)["users"], by_name(emb)["new"]) == (by_name(source)["users"], before["new"])
    np.testing.assert_equal(emb.export_weights("products"), source.export_weights("products"))
    assert not emb._storage.reader()(0, np.arange(500))[:, 12:].any()


def test_a_hashed_table_loads_only_under_its_own_seed(tmp_path):
    hr.Embeddings(tables := [hr.Table("t", 2**48, 2)], path=tmp_path, seed=3).close()
    with pytest.raises(ValueError, match="seed=3"):
        hr.Embeddings(tables, cache_bytes=999).load(tmp_path, "t")


def test_each_table_steps_as_it_would_alone():
    rules = [OPTIMIZER, hr.SGD(0.2), hr.Ftrl(0.3, 0.1), hr.RowwiseAdagrad(0.4), hr.Adam(0.5, (0.5, 0.5))]
    tables = [hr.Table(str(n), 30, 5, optimizer=rule if n else None) for n, rule in enumerate(rules)]
    together, rng = hr.Embeddings(tables, OPTIMIZER), np.random.default_rng(0)
    alone = [hr.Embeddings([hr.Table(str(n), 30, 5)], rule) for n, rule in enumerate(rules)]
    for lr in 0.1, 0.7:
        together.set_lr("2", lr)
        alone[2].lr = lr
        ids, grads = rng.integers(30, size=(5, 9)), rng.normal(size=(5, 9, 5)).astype(np.float32)
        together.update(hr.Batch(ids.ravel(), np.arange(46)), np.hstack(grads))
        for emb, its_ids, grad in zip(alone, ids, grads, strict=True):
            emb.update(hr.Batch(its_ids, np.arange(10)), grad)
    assert contents(together)[0] == [contents(emb)[0][0] for emb in alone]


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_a_scheduler_sees_a_group_for_each_optimizer(tmp_path, attached, shared):
    tables = [hr.Table(name, 3, 1, init_range=0, optimizer=hr.SGD(lr)) for name, lr in (("a", 4), ("b", 8))]
    tables.append(hr.Table("c", 3, 1, init_range=0, optimizer=None if shared else hr.SGD(2)))
    emb = hr.nn.Embeddings(tables, hr.SGD(2) if shared else None, path=tmp_path)
    model = torch.nn.ModuleList([emb, torch.nn.Linear(1, 1)])
    optimizer = hr.nn.attach_tables(torch.optim.Adam(model.named_parameters()), model) if attached else emb.optimizer
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(2):
        model[1](emb(hr.Batch([0, 0, 0], [0, 1, 2, 3])).sum(1, True).detach()).backward()
        emb(hr.Batch([0, 0, 0], [0, 1, 2, 3])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        optimizer.load_state_dict(optimizer.state_dict())
        if attached:
            saved = distributed_state.get_optimizer_state_dict(model, optimizer)
            distributed_state.set_optimizer_state_dict(model, optimizer, saved)
    assert [emb.read_rows(name, [0]).item() for name in "abc"] == [-6, -12, -3]
    assert {group.get("table"): group["lr"] for group in optimizer.param_groups}["b"] == 2
    emb.close()
    assert [hr.nn.Embeddings.open(tmp_path, read_only=True).get_lr(name) for name in "abc"] == [1, 2, 0.5]


def add_a_large_table(path):
    """It would change which of the others stay whole."""
    tables = [hr.Table(name, rows, 2) for name, rows in (("a", 900), ("b", 40), ("c", 50))]
    with hr.nn.ShardedEmbeddings(tables, path=path) as emb:
        for table in tables:
            emb.write_rows(table, range(table.rows), np.ones((table.rows, 2), np.float32))
    hr.nn.ShardedEmbeddings([hr.Table("large", 10**6, 2), hr.Table("d", 60, 2), *tables], path=path).close()
    with hr.nn.ShardedEmbeddings.open(path) as emb:
        assert len(emb.tables) == 5 and all((emb.export_weights(table) == 1).all() for table in tables)


def test_sharded_tables_keep_their_owners_when_others_are_added(tmp_path, two_ranks):
    two_ranks(add_a_large_table, tmp_path)


@pytest.mark.parametrize("attached", [False, True])
def test_rates_are_loaded_by_their_tables_names(attached):
    def build(**rates):
        emb = hr.nn.Embeddings([hr.Table(name, 3, 1, optimizer=hr.SGD(lr)) for name, lr in rates.items()])
        model = torch.nn.ModuleList([emb, torch.nn.Linear(1, 1)])
        return emb, hr.nn.attach_tables(torch.optim.Adam(model.parameters()), model) if attached else emb.optimizer

    saved, (emb, optimizer) = build(a=1, b=2)[1].state_dict(), build(b=3, a=4)
    optimizer.load_state_dict(saved)
    assert [emb.get_lr(name) for name in "ab"] == [1, 2]
    emb, optimizer = build(b=3, c=4)
    with pytest.raises(ValueError, match=r"tables \['a', 'b'\], not \['b', 'c'\]"):
        optimizer.load_state_dict(saved)
    assert [emb.get_lr(name) for name in "bc"] == [3, 4]


@pytest.mark.parametrize("options", [{}, {"cache_bytes": 999}], ids=str)
def test_steps_are_loaded_by_their_tables_names(options):
    def steps_after_loading(names, state, strict=True):
        emb = hr.nn.Embeddings([hr.Table(name, 3, 1) for name in names], OPTIMIZER, **options)
        emb.load_state_dict(state, strict)
        return emb.state_dict()["steps"].tolist()

    state = hr.nn.Embeddings([hr.Table(name, 3, 1) for name in "ab"], OPTIMIZER, **options).state_dict()
    state["steps"] = torch.tensor([5, 7])
    assert steps_after_loading("ba", state) == [7, 5]
    assert steps_after_loading("cba", state, strict=False) == [0, 7, 5]
    assert steps_after_loading("b", state, strict=False) == [7]
    assert steps_after_loading("ba", dict(state)) == [5, 7]
    if not options:  # torch.distributed.checkpoint asks a save by 0.1.0 for every key
        assert {key for key in state if "." not in key} == {"anchor", "steps"}


def train_after_unfreezing():
    emb = hr.nn.ShardedEmbeddings([hr.Table("a", 9, 1), hr.Table("b", 9, 1, optimizer=hr.SGD(1))], hr.SGD(1))
    model = torch.nn.Sequential(emb, torch.nn.Linear(2, 1)).requires_grad_(False).requires_grad_(True)
    wrapper = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = hr.nn.attach_tables(torch.optim.SGD(model.parameters(), 0.1), model)
    for _ in range(3):
        wrapper(hr.Batch.from_dict({"a": [1], "b": [2]})).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_unfreezing_leaves_ddp_no_parameter_without_a_gradient(two_ranks):
    two_ranks(train_after_unfreezing)
    emb = hr.nn.Embeddings([USERS, NEW], OPTIMIZER)
    for twin in copy.deepcopy(emb), pickle.loads(pickle.dumps(emb)):
        for parameter in twin.parameters():
            parameter.requires_grad = True
        assert [parameter.requires_grad for parameter in twin.parameters()] == [True, False]


def test_an_own_rate_below_zero_stops_steps_and_no_commit(tmp_path):
    with hr.nn.Embeddings([NEW], path=tmp_path) as emb:
        emb.optimizer.param_groups[0]["lr"] = -0.1
        emb.rows("new", [1]).sum().backward()
        with pytest.raises(ValueError, match="lr must be at least 0"):
            emb.optimizer.step()
        emb.checkpoint()
    assert hr.Embeddings.open(tmp_path).get_lr("new") == 0.5


def test_fresh_state_comes_with_a_fresh_count_of_steps(tmp_path):
    with train(make(tmp_path, tables=[USERS], optimizer=hr.SGD(0.1)), 0, 3) as emb:
        earlier = emb.checkpoint()
    (twin := make(tables=[USERS])).load(tmp_path, "users")
    for start in 3, 5:
        with make(tmp_path, tables=[USERS]) as emb:
            assert contents(train(emb, start, start + 2)) == contents(train(twin, start, start + 2))
    with make(tmp_path, tables=[USERS]) as emb:
        emb.restore(earlier)
        assert emb._storage.count_steps() == [0]


@pytest.mark.parametrize("move", ["restore", "refresh"])
def test_a_reader_keeps_to_its_own_rows_when_the_writer_adds_some(tmp_path, move):
    def build(rows, **options):
        return hr.nn.Embeddings([hr.Table("t", rows, 2, admit_after=2)], hr.SGD(1), cache_bytes=9999, **options)

    build(100, path=tmp_path / "a").close()
    reader = build(100, path=tmp_path / "a", read_only=True)
    with build(10**6, path=tmp_path / "a") as writer:
        writer.update(hr.Batch.from_dict({"t": [1, 1, 2, 900, 900, 901]}), np.ones((6, 2), np.float32))
        writer.checkpoint()
    getattr(reader, move)()
    reader.save(tmp_path / "copy")
    (copied := build(100)).load(tmp_path / "copy")
    (loaded := build(100)).load_state_dict(reader.state_dict())
    for emb in reader, copied, loaded, reader.quantize("int8"):
        assert [ids.tolist() for ids, _ in emb.scan("t")] == [[1]]


@pytest.mark.parametrize("options", [{}, {"cache_bytes": 9999}], ids=str)
def test_adam_s_state_does_not_pass_for_ftrl_s(options):
    adam, ftrl, twin = (hr.nn.Embeddings([USERS], rule, **options) for rule in (OPTIMIZER, hr.Ftrl(1), hr.Ftrl(1)))
    train(ftrl._embeddings, 0, 2)
    for source, target in (ftrl, adam), (adam, twin):
        with pytest.raises(RuntimeError, match=r"users\.ftrl_state"):
            target.load_state_dict(source.state_dict())
    twin.load_state_dict(ftrl.state_dict())
    assert contents(twin) == contents(ftrl)
    hr.nn.Embeddings([USERS], **options).load_state_dict(ftrl.state_dict())


def test_a_frozen_table_needs_no_state_to_load(tmp_path):
    train(make(tmp_path), 0, 3).close()
    with hr.nn.Embeddings(TABLES, path=tmp_path) as emb:
        emb.load_state_dict((twin := hr.nn.Embeddings(TABLES)).state_dict())
        np.testing.assert_equal(emb.export_weights("users"), twin.export_weights("users"))


def load_different_tables(path):
    (emb := hr.nn.ShardedEmbeddings(TABLES)).save(path)
    with pytest.raises(ValueError, match="the same tables"):
        emb.load(path, [torch.distributed.get_rank()])
    emb.load(path, [0])


def test_all_ranks_must_load_the_same_tables(tmp_path, two_ranks):
    two_ranks(load_different_tables, tmp_path)


def test_a_refused_load_does_not_recommend_itself(tmp_path):
    make(tmp_path).close()
    with pytest.raises(ValueError, match="scan and write_rows") as refusal:
        make(tables=[replace(USERS, rows=9)]).load(tmp_path, "users")
    assert "tables=[" not in str(refusal.value)

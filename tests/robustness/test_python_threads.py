"""Eight Python threads on the same objects, switching as often as the interpreter can.

The tables count. Every update adds 1 to all the rows of one batch, so whoever sees them differ has seen half a step.
"""

import copy
import itertools
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import torch

import hotrow as hr
from tests.robustness.judge import floats
from tests.support import assert_same_bits, run_python

THREADS, ROWS, DIM = 8, 300, 5
TABLES = [hr.Table("a", ROWS, DIM, init_range=0), hr.Table("b", ROWS, 2 * DIM, init_range=0)]
PLACES = ["in memory", "in host memory", "on disk"]
GRAD = -np.ones((ROWS, 3 * DIM), np.float32)


@pytest.fixture(autouse=True)
def hasty_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def together(work):
    """`work(number)` on each thread, from the same moment."""
    start = threading.Barrier(THREADS)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(run, range(THREADS)))


def counting(place, directory, kind=hr.Embeddings):
    """A cache holds a third of the rows."""
    cache = {} if place == "in memory" else {"cache_bytes": ROWS * 40}
    return kind(TABLES, hr.SGD(1.0), **cache, path=directory / "tables" if place == "on disk" else None)


def every_row():
    return hr.Batch(np.tile(np.arange(ROWS), 2), np.arange(2 * ROWS + 1))


def count_in(*arrays):
    [count] = np.unique(np.concatenate([np.ravel(array) for array in arrays]))
    return int(count)


def test_the_first_use_of_what_is_made_lazily():
    x, weight = floats(3, 40), floats(30, 40)
    inputs, expected = [x, torch.from_numpy(x)], hr.linear(x, hr.pack_weight(weight))
    collections = [hr.Embeddings(TABLES, cache_bytes=size) for size in (None, 1000)]
    shared = [
        (hr.pack_weight(weight), hr.optimize(torch.nn.Linear(40, 30, False), inference=True), every_row())
        for _ in range(30)
    ]
    for _, layer, _ in shared:
        layer.weight.copy_(torch.from_numpy(weight))  # so that it packs again
    step = threading.Barrier(THREADS, timeout=60)

    def use(number):
        for packed, layer, batch in shared:
            step.wait()
            assert_same_bits(hr.linear(inputs[number % 2], packed), expected)
            assert_same_bits(hr.linear(x, pickle.loads(pickle.dumps(packed))), expected)
            assert_same_bits(layer(inputs[1]), expected)
            collections[number % 2].prefetch(batch)
            assert count_in(collections[number % 2].lookup(batch)) == 0

    together(use)


@pytest.mark.parametrize("place", PLACES)
def test_every_method_sees_whole_steps_and_none_is_lost(place, tmp_path):
    emb, shared = counting(place, tmp_path), every_row()

    def saved(path):
        emb.save(path)
        with hr.Embeddings.open(path, read_only=True) as copy:
            return copy.lookup(shared)

    def exported(path):
        emb.export_safetensors(path)
        return np.hstack(list(safetensors.numpy.load_file(path).values()))

    def checkpointed(_):
        id = emb.checkpoint(keep=True)
        with hr.Embeddings(TABLES) as reader:
            if place == "on disk":
                reader.restore_from(tmp_path / "tables", id)
            emb.release(id)
            return (reader if place == "on disk" else emb).lookup(shared)

    looks = [
        saved,
        exported,
        checkpointed,
        lambda _: emb.export_weights("b"),
        lambda _: emb.read_rows("a", np.arange(ROWS)),
        lambda _: emb.quantize("float16").lookup(shared),
        lambda _: emb.stats() and np.hstack(list(emb.lookup_features(shared).values())),
        lambda _: (copy.deepcopy(emb) if place == "in memory" else emb).lookup(shared),
    ]

    def work(number):
        for step, batch in enumerate(emb.pipeline([shared, every_row(), shared] * 6)):
            before = count_in(emb.lookup(batch))
            emb.update(batch, GRAD)
            assert count_in(looks[(number + step) % len(looks)](tmp_path / f"{number}-{step}")) > before

    together(work)
    assert count_in(emb.lookup(shared)) == THREADS * 18
    assert emb.stats().locked_lines == 0


@pytest.mark.parametrize("place", PLACES)
def test_going_back_while_others_train(place, tmp_path):
    emb, shared = counting(place, tmp_path), every_row()
    emb.update(shared, 1000 * GRAD)
    emb.checkpoint(b"extra")
    emb.save(tmp_path / "copy")

    def work(number):
        for batch in emb.pipeline([shared, every_row()] * 10):
            if number == 0:
                assert emb.restore() == b"extra"
            elif number == 1:
                emb.load(tmp_path / "copy")
            else:
                emb.update(batch, GRAD)
            assert count_in(emb.lookup(batch)) >= 1000

    together(work)
    emb.restore()
    assert count_in(emb.lookup(shared)) == 1000
    assert emb.stats().locked_lines == 0


@pytest.mark.parametrize("kind", [hr.Embeddings, hr.nn.Embeddings], ids=["arrays", "module"])
@pytest.mark.parametrize("moment", [0, 3, 10, 30, 60])
def test_closing_keeps_exactly_the_updates_that_returned(moment, kind, tmp_path):
    emb, shared, calls = counting("on disk", tmp_path, kind), every_row(), itertools.count()

    def work(number):
        updates = 0
        try:
            for step in itertools.count():
                if next(calls) >= moment and number % 4 == 0:
                    emb.close()
                emb.prefetch(batch := shared if step % 2 else every_row())
                emb.update(batch, GRAD)
                updates += 1
                with torch.no_grad():
                    assert count_in(emb.lookup(batch)) >= updates
                if number == 1:
                    emb.checkpoint()
                if number == 2:
                    emb.stats()
                    emb.save(tmp_path / "copy")
        except ValueError as error:
            if "closed" not in str(error):
                raise
        return updates

    updates = sum(together(work))
    with hr.Embeddings.open(tmp_path / "tables") as reopened:
        assert count_in(reopened.lookup(shared)) == updates


@pytest.mark.parametrize("stepping", [False, True], ids=["one step", "each steps"])
@pytest.mark.parametrize("place", PLACES)
def test_every_backward_pass_of_a_module_counts_once(place, stepping, tmp_path):
    emb, shared = counting(place, tmp_path, hr.nn.Embeddings), every_row()

    def work(number):
        for batch in [shared, every_row()] * 8:
            out = emb(batch)
            count_in(out.detach())
            (-out.sum()).backward()
            if stepping:
                emb.optimizer.step()

    together(work)
    emb.optimizer.step()
    with torch.no_grad():
        assert count_in(emb(shared)) == THREADS * 16
    assert emb.stats().locked_lines == emb.stats().pending_bytes == 0


def test_dense_modules_give_each_thread_its_own_gradients():
    model = torch.nn.Sequential(hr.nn.Linear(200, 300, activation="gelu"), hr.nn.LayerNorm(300), hr.nn.RMSNorm(300))

    def gradients(number):
        out = model(torch.from_numpy(floats(1 + 150 * number, 200)))
        return torch.autograd.grad(out, list(model.parameters()), torch.from_numpy(floats(*out.shape)))

    expected = [gradients(number) for number in range(THREADS)]
    for _ in range(3):
        assert_same_bits(together(gradients), expected)


def test_modules_are_made_while_other_threads_step():
    """Every optimizer's step looks at all the tables that exist."""
    kept = [hr.nn.Embeddings(TABLES, hr.SGD(1.0)) for _ in range(50)]

    def work(number):
        parameter = torch.zeros(1, requires_grad=True)
        parameter.grad, optimizer = -torch.ones(1), torch.optim.SGD([parameter], 1.0)
        for _ in range(30):
            optimizer.step()
            kept.append(hr.nn.Embeddings(TABLES))
        return parameter.item()

    assert together(work) == [30] * THREADS


def test_calls_work_at_every_moment_of_torchs_import():
    """As when a loader's thread is running, and another first asks for `hr.nn`."""
    code = """
        import sys, numpy as np, hotrow as hr

        x, emb, moments = np.ones((4, 4), np.float32), hr.Embeddings([hr.Table("t", 9, 4)], hr.SGD(1)), []
        packed = hr.pack_weight(x)

        class Meanwhile:
            def find_spec(self, name, *_):
                if name.startswith("torch."):
                    moments.append(name)
                    assert hr.linear(x, packed, None, "gelu").sum() > 0 and hr.matmul(x, x).sum() == 64
                    assert hr.jagged_index_select(hr.softmax(x), [0, 4], [0])[0].sum() == 4
                    emb.update(hr.Batch.from_dict({"t": hr.hash_ids(list("abcd"), 9)}), x)
                    assert hr.get_num_threads() > 0 and hr.linear(x, x, None, "gelu").sum() > 0

        sys.meta_path.insert(0, Meanwhile())
        import torch
        print(len(moments), hr.matmul(torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)).requires_grad)
    """
    moments, recorded = run_python(code=code).split()
    assert int(moments) > 100
    assert recorded == "True"

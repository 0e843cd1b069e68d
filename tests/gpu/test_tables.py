"""What the shared cases cannot show of tables on a GPU: CUDA batches, streams, moves, and agreement with the CPU."""

import contextlib
import copy
import pickle
import re

import numpy as np
import pytest
import torch

import hotrow as hr
from tests.cache.support import bytes_for, singles, wait_for_prefetch
from tests.embeddings.reference import OPTIMIZERS, all_rows, random_features, values_of
from tests.gpu.streams import pretend_cuda
from tests.store.support import in_child
from tests.support import assert_near, assert_same_bits

pytestmark = [pytest.mark.unrouted, pytest.mark.usefixtures("cuda")]

TABLES = [
    hr.Table("a", 40, 6, features={"sum": "sum", "mean": "mean", "none": None}, init_range=1),
    hr.Table("b", 9, 133, dtype="bfloat16", init_range=1),
]
PLACEMENTS = pytest.mark.parametrize("options", [{}, {"cache_bytes": 3000}], ids=["arrays", "cache"])


@pytest.fixture
def cuda(gpu):
    with pretend_cuda() if gpu.type == "cpu" else contextlib.nullcontext():
        yield


def batch_on(device, seed, weighted=False):
    features = random_features(np.random.default_rng(seed), TABLES, 7, weighted=weighted)
    return hr.Batch.from_dict(
        {name: tuple(torch.tensor(array, device=device) for array in arrays) for name, arrays in features.items()}
    )


def train(emb, batch, names=("sum", "mean", "none", "b")):
    outputs = values_of(emb.lookup_features(batch))
    sum(outputs[name].square().sum() for name in names).backward()


def rows_of(emb):
    return all_rows(emb._embeddings)


@pytest.mark.sanitized
@PLACEMENTS
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: type(optimizer).__name__)
def test_training_follows_the_cpu(optimizer, options):
    results = []
    for device in "cpu", "cuda":
        emb = hr.nn.Embeddings(TABLES, optimizer, device=device, **options)
        train(emb, batch_on(device, 0, weighted=True))
        emb.optimizer.step()
        train(emb, batch_on("cpu", 1), ["mean"])
        train(emb, batch_on(device, 2), ["sum", "none"])
        emb.rows("a", torch.arange(5, device=device)).sum().backward()
        norm = hr.nn.clip_grad_norm_(emb, 1.0)
        emb.optimizer.step()
        assert emb.read_rows("a", [0]).device.type == emb.anchor.device.type == device
        results.append([norm.cpu(), *rows_of(emb)])
    assert_near(results[1][0], results[0][0])
    assert_near(results[1][1], results[0][1])
    assert results[1][2] == pytest.approx(results[0][2], rel=2**-7)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_weights_get_their_gradient_where_they_are(device):
    emb = hr.nn.Embeddings([hr.Table("w", 4, 4)], device="cuda")
    emb.write_rows("w", torch.arange(4, device="cuda"), torch.arange(1.0, 5, device="cuda")[:, None].expand(4, 4))
    weights = torch.tensor([0.5, 2], device=device, requires_grad=True)
    emb(hr.Batch([0, 2], [0, 2], weights)).sum().backward()
    assert (weights.grad.tolist(), weights.grad.device.type) == ([4, 12], device)


@pytest.mark.sanitized
def test_features_on_the_device_are_joined_as_on_the_host():
    def batch(device, last_offset=3):
        ids = torch.arange(12, device=device)
        features = {"none": ids[:0], "one": ids[::5].int(), "three": ids.view(4, 3), "empty": ids[:0].view(2, 0)}
        features |= {
            f"pair {i}": (ids[i % 9 :][:3], torch.tensor([0, 0, last_offset], device=device)) for i in range(70)
        }
        return hr.Batch.from_dict(features)

    ours, expected = batch("cuda"), batch("cpu")
    assert (repr(ours), ours._bags) == (repr(expected), expected._bags)
    assert_same_bits((ours.indices, ours.offsets), (expected.indices, expected.offsets))
    with pytest.raises(ValueError, match="feature 'pair 0': offsets"):
        batch("cuda", last_offset=4)


@pytest.mark.parametrize("foreach", [False, True])
def test_a_gradient_zeroed_in_place_is_not_applied(foreach):
    emb = hr.nn.Embeddings([hr.Table("w", 4, 1, init_range=0)], hr.SGD(1), device="cuda")
    emb(singles([0])).sum().backward()
    torch.optim.SGD(emb.parameters(), foreach=foreach).zero_grad(set_to_none=False)
    emb.optimizer.step()
    assert emb.read_rows("w", [0]).tolist() == [[0]]


@pytest.mark.sanitized
@pytest.mark.parametrize("apart", [False, True])
def test_rows_with_three_levels_of_pieces_and_many_tables(apart):
    rng, rows = np.random.default_rng(0), 2**63 - 1 if apart else 9
    tables = [hr.Table(f"t{number}", rows, 5, init_range=0) for number in range(70)]
    ids = {table.name: rng.integers(-1, 9, 70) for table in tables}
    ids["t33"] = rng.permutation(np.repeat(np.arange(-1, 8), [90, 1, 64, 65, 128, 129, 4096, 4097, 63]))
    grads = {name: rng.integers(-9, 9, (len(each), 5)).astype(np.float32) for name, each in ids.items()}
    emb = hr.Embeddings(tables, hr.SGD(1), device="cuda", cache_bytes=1 << 16 if apart else None)
    emb.update(hr.Batch.from_dict(ids), grads)
    for name in "t0", "t32", "t33", "t34", "t69":
        expected = np.zeros((10, 5), np.float32)
        np.subtract.at(expected, ids[name], grads[name])
        assert (emb.read_rows(name, range(9)) == expected[:9]).all()


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("ids", "offsets"), [([0, 1, 9, 40], [0, 1, 4]), ([1, -2], [0, 2]), ([0, 1], [0, 3, 2]), ([0], [0, 0])]
)
def test_a_bad_batch_raises_the_cpus_exception_and_changes_nothing(ids, offsets):
    errors = []
    for device in "cpu", "cuda":
        emb = hr.Embeddings(TABLES, hr.SGD(1), device=device)
        given, before = [torch.tensor(each, device=device) for each in (ids, offsets)], all_rows(emb)
        with pytest.raises((IndexError, ValueError)) as in_update:
            emb.update(hr.Batch.from_dict({"b": tuple(given), "sum": [3]}), {"sum": torch.ones(1, 6, device=device)})
        with pytest.raises((IndexError, ValueError)) as by_itself:
            hr.bounds_check_indices(torch.tensor([9], device=device), *given)
        errors.append([repr(in_update.value), repr(by_itself.value)])
        assert_same_bits(all_rows(emb), before)
    assert errors[0] == errors[1]


@PLACEMENTS
def test_bad_ids_are_dropped_and_repaired_on_the_device(options):
    emb = hr.Embeddings([hr.Table("w", 4, 3, None)], device="cuda", bounds_check="warning", **options)
    ids, offsets = torch.tensor([1, 4, -9, 3], device="cuda"), torch.tensor([0, 4], device="cuda")
    with pytest.warns(RuntimeWarning, match="id 4 .* 1 more"):
        values, its_offsets = emb.lookup_features(hr.Batch(ids, offsets))["w"]
    assert_same_bits(values, emb.read_rows("w", [1, -1, -1, 3]))
    assert its_offsets.is_cuda and ids.tolist() == [1, 4, -9, 3]
    offsets[1] = 7
    assert hr.bounds_check_indices([4], ids, offsets, "ignore") == 3
    assert (ids.tolist(), offsets.tolist()) == ([1, 0, 0, 3], [0, 4])


def test_tables_on_the_cpu_refuse_cuda_tensors():
    emb, ids = hr.Embeddings([hr.Table("w", 4, 1)], hr.SGD(1), device="cpu"), torch.tensor([0], device="cuda")
    one = torch.ones(1, 1, device="cuda")
    for call in (
        lambda: emb.lookup(hr.Batch(ids, [0, 1])),
        lambda: emb.lookup(hr.Batch([0], [0, 1], one[0])),
        lambda: emb.read_rows("w", ids),
        lambda: emb.write_rows("w", [0], one),
        lambda: emb.update(singles([0]), one),
        lambda: emb.update(singles([0]), {"w": one}),
    ):
        with pytest.raises(ValueError, match=re.escape("the tables are on cpu, and")):
            call()


@PLACEMENTS
def test_a_module_moves_with_its_rows_state_and_steps(options):
    moving, staying = (hr.nn.Embeddings(TABLES, hr.Adam(0.1), device="cpu", **options) for _ in range(2))
    for step, device in enumerate(["cpu", "cuda", "cpu"]):
        before = rows_of(moving)
        assert torch.nn.Sequential(moving).to(device)[0].device.startswith(device)
        assert_same_bits(rows_of(moving), before)
        for emb in moving, staying:
            train(emb, batch_on(emb.device, step), ["mean"])
            if step == 0:
                with pytest.raises(RuntimeError, match="pending gradient"):
                    emb.cuda()
            emb.optimizer.step()
            emb.zero_grad()
    assert_near(rows_of(moving)[0], rows_of(staying)[0])


@PLACEMENTS
@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_tables_saved_on_one_back_end_open_on_the_other(source, target, options, tmp_path):
    emb = hr.nn.Embeddings(TABLES, hr.Adam(0.1), device=source, seed=3, **options)
    train(emb, batch_on(source, 0))
    emb.optimizer.step()
    emb.save(tmp_path / "copy")
    loaded = hr.nn.Embeddings(TABLES, hr.Adam(0.1), device=target)
    loaded.load(tmp_path / "copy")
    with hr.nn.Embeddings.open(tmp_path / "copy", device=target, cache_bytes=3000) as opened:
        for number, table in enumerate(TABLES):
            records = [
                each._embeddings._storage.reader()(number, np.arange(table.rows)) for each in (emb, loaded, opened)
            ]
            assert_same_bits(records[1:], records[:1] * 2)


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8", "int4"])
def test_first_rows_have_the_cpus_bits(dtype):
    tables = [hr.Table(str(dim), 20, dim, dtype=dtype) for dim in (1, 7, 131)]
    places = [{"device": "cpu"}, {"device": "cuda"}, {"device": "cuda", "cache_bytes": 900}]
    all_three = [hr.Embeddings(tables, hr.Adagrad(1), **place) for place in places]
    for number in range(len(tables)):
        records = [emb._storage.reader()(number, np.arange(20)) for emb in all_three]
        assert_same_bits(records[1:], records[:1] * 2)


def test_copies_and_state_dicts_stay_on_the_device():
    emb = hr.Embeddings(TABLES, hr.Adam(0.1), device="cuda", seed=1)
    for twin in copy.deepcopy(emb), pickle.loads(pickle.dumps(emb)):
        assert twin.device == emb.device
        assert_same_bits(all_rows(twin), all_rows(emb))
    assert emb.quantize("int8").device == emb.device
    source, target = (hr.nn.Embeddings(TABLES, device=device, seed=len(device)) for device in ("cuda", "cpu"))
    assert source.state_dict()["a.weight"].is_cuda
    target.load_state_dict(source.state_dict())
    assert_same_bits(rows_of(target), rows_of(source))


def test_lookups_make_the_cpu_caches_decisions():
    counts = []
    for device in "cpu", "cuda":
        emb = hr.Embeddings(TABLES, device=device, cache_bytes=2000)
        for seed in range(6):
            emb.lookup_features(batch_on(device, seed))
        stats = emb.stats()
        counts.append((stats.hits, stats.misses, stats.conflict_misses, stats.evictions))
    assert counts[0] == counts[1] and min(counts[0]) > 0


# compute-sanitizer itself hangs once several threads launch kernels at the same time.
@pytest.mark.parametrize("cache_bytes", [pytest.param(None, marks=pytest.mark.sanitized), bytes_for(20, 32)])
def test_steps_on_changing_streams_and_prefetches_stay_in_order(cache_bytes):
    emb = hr.Embeddings([hr.Table("w", 60, 8, init_range=0)], hr.SGD(1), device="cuda", cache_bytes=cache_bytes)
    streams, rng, expected = [torch.cuda.Stream() for _ in range(3)], np.random.default_rng(0), np.zeros(60)
    all_ids = rng.integers(0, 60, (6, 15))
    batches = [hr.Batch(torch.tensor(ids, device="cuda" if ids[0] % 2 else "cpu"), range(16)) for ids in all_ids]
    outputs, before = [], []
    for step, batch in enumerate(emb.pipeline(batches)):
        with torch.cuda.stream(streams[step % 3]):
            outputs.append(emb.lookup(batch))
        with torch.cuda.stream(streams[(step + 1) % 2]):
            emb.update(batch, -torch.ones(15, 8, device="cuda"))
        before.append(expected[all_ids[step]].tolist())
        np.add.at(expected, all_ids[step], 1)
    assert (emb.read_rows("w", range(60)) == expected[:, None]).all()
    for step, output in enumerate(outputs):
        with torch.cuda.stream(streams[step % 3]):
            assert output[:, 0].tolist() == before[step]


def test_a_prefetch_waits_for_the_update_of_what_it_evicts_and_for_nothing_else(gpu):
    if gpu.type == "cuda":
        pytest.skip("it reads the emulated streams' clocks")
    emb = hr.Embeddings([hr.Table("w", 9, 4)], hr.SGD(1), device="cuda", cache_bytes=bytes_for(2, 16))
    main, side = torch.cuda.current_stream(), emb._storage.backend.turn(emb._layout).side
    emb.update(singles([0, 1]), torch.ones(2, 4, device="cuda"))
    updated = main.clock[main]
    torch.ones(3, device="cuda").sin()
    emb.prefetch(batch := singles([2, 3]))
    wait_for_prefetch(emb, batch)
    assert side.clock[main] == updated < main.clock[main]


def test_a_prefetch_waits_for_ids_that_another_stream_is_uploading():
    emb = hr.Embeddings([hr.Table("w", 9, 4)], hr.SGD(1), device="cuda", cache_bytes=999)
    emb.lookup(batch := hr.Batch(torch.tensor([5, 1, 5]), range(4)))  # an ndarray result would wait
    emb.prefetch(batch)
    wait_for_prefetch(emb, batch)
    assert_same_bits(emb.lookup(batch), emb.read_rows("w", [5, 1, 5]))


def test_a_forked_child_is_refused_and_does_not_hang():
    emb = hr.Embeddings([hr.Table("w", 9, 4)], device="cuda", cache_bytes=999)

    def look_up():
        with pytest.raises(RuntimeError, match="forked"):
            emb.lookup(singles([0]))

    in_child(look_up)


def test_the_pretence_catches_what_a_gpu_would(gpu):
    if gpu.type == "cuda":
        pytest.skip("it tests the emulation")
    tensor, other = torch.ones(3, device="cuda"), torch.cuda.Stream()
    with pytest.raises(TypeError):
        np.asarray(tensor + 1)
    with pytest.raises(AssertionError, match="mixes"):
        tensor + torch.ones(3)
    with torch.cuda.stream(other), pytest.raises(AssertionError, match="does not wait"):
        tensor.sin()
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other), pytest.raises(AssertionError, match="hand out again"):
        tensor.sin()

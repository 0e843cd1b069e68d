import numpy as np
import pytest
import torch

import hotrow as hr
from tests.cache.support import singles, wait_for_prefetch, wait_until
from tests.support import assert_same_bits

TABLES = [hr.Table("w", 500, 8)]


def make_batches(count):
    return [singles(np.random.default_rng(seed).integers(0, 500, 40)) for seed in range(count)]


@pytest.fixture
def emb():
    return hr.Embeddings(TABLES, hr.SGD(0.1), cache_bytes=5000)


@pytest.mark.parametrize("depth", [0, 1, 2, 50])
def test_pipelined_training_has_the_bits_of_plain_training(depth, tmp_path):
    items = [{"ids": batch, "scale": number} for number, batch in enumerate(make_batches(8) * 3)]
    items[3:3] = [items[2]] * 3
    plain = hr.nn.Embeddings(TABLES, hr.Adam(0.1))
    cached = hr.nn.Embeddings(TABLES, hr.Adam(0.1), path=tmp_path / "tables", cache_bytes=8000)
    for model, loader in ((plain, items), (cached, cached.pipeline(items, key=lambda item: item["ids"], depth=depth))):
        for item in loader:
            (model(item["ids"]) * item["scale"]).square().sum().backward()
            model.optimizer.step()
            model.optimizer.zero_grad()
    assert_same_bits(cached.read_rows("w", torch.arange(500)), plain.read_rows("w", torch.arange(500)))
    assert cached.stats().evictions + cached.stats().conflict_misses > 0  # a deep pipeline may lock every line


def test_it_runs_depth_items_ahead(emb):
    batches, taken = make_batches(6), []
    loader = (taken.append(batch) or batch for batch in batches)
    for number, batch in enumerate(emb.pipeline(loader, depth=2)):
        assert batch is batches[number]
        assert len(taken) == min(number + 3, 6)
        wait_for_prefetch(emb, taken[-1])


@pytest.mark.parametrize("ending", ["break", "exception", "exhaustion"])
def test_no_locks_outlive_the_loop(ending, emb):
    batches = make_batches(6)

    def loop():
        for number, batch in enumerate(emb.pipeline(batches)):
            wait_for_prefetch(emb, batch)
            assert emb.stats().locked_lines > 0
            if number == 1 and ending == "break":
                break
            if number == 1 and ending == "exception":
                raise KeyError

    if ending == "exception":
        with pytest.raises(KeyError):
            loop()
    else:
        loop()
    wait_until(lambda: emb.stats().locked_lines == 0)


def test_errors_come_after_the_items_before_them(emb):
    def failing():
        yield from make_batches(3)
        raise KeyError("the loader")

    for loader, error in ((failing(), KeyError), ([*make_batches(3), singles([500]), singles([1])], IndexError)):
        seen = []
        with pytest.raises(error):
            seen.extend(emb.pipeline(loader))
        assert len(seen) == 3


def test_tables_in_memory_take_the_same_loop():
    batches = make_batches(4)
    assert list(hr.Embeddings(TABLES).pipeline(batches)) == batches


def test_bad_arguments_are_refused_at_the_call(emb):
    with pytest.raises(ValueError, match="depth"):
        emb.pipeline([], depth=-1)
    with pytest.raises(TypeError, match="key"):
        emb.pipeline([], key="ids")
    with pytest.raises(TypeError, match="iterable"):
        emb.pipeline(3)

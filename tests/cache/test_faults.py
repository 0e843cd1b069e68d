"""A failing disk, Ctrl-C, fork and many threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hotrow as hr
from tests.cache.support import bytes_for, singles, wait_for_prefetch
from tests.store.support import file_size_limit
from tests.support import assert_same_bits, run_python

ROWS, DIM = 6000, 64
TABLES = [hr.Table("w", ROWS, DIM)]
EVERY_ID = np.arange(ROWS)


def on_disk(path, **options):
    return hr.Embeddings(TABLES, hr.SGD(1.0), path=path, cache_bytes=bytes_for(500, 4 * DIM), **options)


def ones(count):
    return np.ones((count, DIM), np.float32)


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_loses_no_dirty_row(background, tmp_path):
    emb, reference = on_disk(tmp_path), hr.Embeddings(TABLES, hr.SGD(1.0))
    for each in (emb, reference):
        each.update(singles(EVERY_ID[:100]), ones(100))
    emb.checkpoint()
    at_checkpoint = reference.read_rows("w", EVERY_ID)
    failures, pad_sizes = 0, []
    with file_size_limit(0):
        for ids in np.tile(EVERY_ID, 2).reshape(-1, 300):
            batch = singles(ids)
            if background:
                emb.prefetch(batch)
                wait_for_prefetch(emb, batch)
            try:
                emb.update(batch, ones(300))
                reference.update(batch, ones(300))
            except OSError:
                failures += 1
                pad_sizes.append(emb.stats().pad_bytes)
        with pytest.raises(OSError):
            emb.checkpoint()
    assert failures > 20
    assert max(pad_sizes) == pad_sizes[0]
    assert emb.stats().locked_lines == 0
    with hr.Embeddings.open(tmp_path, read_only=True) as reader:
        assert_same_bits(reader.read_rows("w", EVERY_ID), at_checkpoint)
    emb.close()
    with on_disk(tmp_path) as reopened:
        assert_same_bits(reopened.read_rows("w", EVERY_ID), reference.read_rows("w", EVERY_ID))


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_read_is_never_served_and_is_tried_again(background, tmp_path):
    values = np.random.default_rng(0).standard_normal((400, DIM), np.float32)
    with on_disk(tmp_path) as emb:
        emb.write_rows("w", EVERY_ID[:400], values)
    emb = on_disk(tmp_path)
    segment = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    intact = segment.read_bytes()
    with segment.open("r+b") as file:
        file.seek(20_000)
        file.write(bytes(100))
    batch = singles(EVERY_ID[:400])
    for _ in range(2):
        if background:
            emb.prefetch(batch)
            wait_for_prefetch(emb, batch)
        with pytest.raises(OSError, match=segment.name):
            emb.lookup(batch)
        assert emb.stats().locked_lines == 0
    with segment.open("r+b") as file:
        file.write(intact)
    assert_same_bits(emb.lookup(batch), values)


@pytest.mark.parametrize("lines", [0, 40, 3000])
def test_threads_lose_no_update_and_see_no_half_of_one(lines, tmp_path):
    emb = hr.Embeddings([hr.Table("w", 2000, DIM, init_range=0)], hr.SGD(1.0), path=tmp_path, cache_bytes=lines * 280)
    shared = singles(np.arange(0, 2000, 7))

    def train(seed):
        random, updates = np.random.default_rng(seed), np.zeros(2000)
        for step in range(30):
            ids = np.arange(0, 2000, 7) if step % 3 == 0 else random.integers(0, 2000, 300)
            batch = shared if step % 3 == 0 else singles(ids)
            if random.random() < 0.5:
                emb.prefetch(batch)
            rows = emb.lookup(batch)
            assert (rows == rows[:, :1]).all()
            emb.update(batch, -ones(len(ids)))
            np.add.at(updates, ids, 1)
            if seed == 0 and step % 10 == 0:
                emb.checkpoint()
        return updates

    with ThreadPoolExecutor(8) as threads:
        updates = sum(threads.map(train, range(8)))
    assert (emb.read_rows("w", np.arange(2000)) == updates[:, None]).all()


def test_threads_serve_from_one_read_only_cache(tmp_path):
    values = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
    with on_disk(tmp_path) as emb:
        emb.write_rows("w", EVERY_ID, values)
    reader = hr.Embeddings.open(tmp_path, read_only=True, cache_bytes=bytes_for(700, 4 * DIM))

    def serve(seed):
        random = np.random.default_rng(seed)
        for _ in range(60):
            ids = random.zipf(1.2, 200) % ROWS
            assert_same_bits(reader.lookup(singles(ids)), values[ids])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(serve, range(8)))
    assert reader.stats().locked_lines == 0
    assert reader.stats().evictions > 0


def test_ctrl_c_at_any_moment_leaves_whole_steps(tmp_path):
    run_python(
        tmp_path,
        code="""
        import random, signal, sys
        import numpy as np
        import hotrow as hr

        def open_tables():
            return hr.Embeddings([hr.Table("w", 600, 8, init_range=0)], hr.SGD(1), path=sys.argv[1], cache_bytes=9000)

        emb, ids, gradient = open_tables(), np.arange(600), -np.ones((600, 8), np.float32)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for _ in range(400):
            try:
                # It repeats, since one that lands in a finalizer is lost.
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3), 1)
                for batch in emb.pipeline(hr.Batch(np.roll(ids, n), np.arange(601)) for n in range(10**9)):
                    emb.lookup(batch)
                    emb.update(batch, gradient)
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0)
            rows = emb.read_rows("w", ids)
            assert (rows == rows[0, 0]).all()
        emb.close()
        assert rows[0, 0] > 0 and (open_tables().read_rows("w", ids) == rows).all()
        """,
    )


@pytest.mark.parametrize("place", ["host memory", "read-only", "writable"])
def test_a_fork_in_the_middle_of_prefetches(place, tmp_path):
    run_python(
        tmp_path,
        place,
        code="""
        import os, sys
        import numpy as np
        import hotrow as hr

        path, place = sys.argv[1:]
        ids, values = np.arange(20_000), np.random.default_rng(0).standard_normal((20_000, 16), np.float32)
        emb = hr.Embeddings(
            [hr.Table("w", 20_000, 16)], hr.SGD(1), path=None if place == "host memory" else path, cache_bytes=300_000
        )
        emb.write_rows("w", ids, values)
        if place == "read-only":
            emb.close()
            emb = hr.Embeddings.open(path, read_only=True, cache_bytes=300_000)

        def check(batches):
            for number, batch in enumerate(batches):
                emb.prefetch(batch)
                assert (emb.lookup(batch) == values[number::4]).all()

        for _ in range(10):
            batches = [hr.Batch(ids[number::4], np.arange(5001)) for number in range(4)]
            for batch in batches:
                emb.prefetch(batch)
            if (child := os.fork()) == 0:
                try:
                    check(batches)
                except RuntimeError as error:
                    sys.exit(0 if place == "writable" and "forked" in str(error) else 1)
                sys.exit(place == "writable")
            check(batches)
            assert os.waitpid(child, 0)[1] == 0
        """,
    )


def test_the_interpreter_exits_with_prefetches_in_flight(tmp_path):
    run_python(
        tmp_path,
        code="""
        import sys
        import numpy as np
        import hotrow as hr

        emb = hr.Embeddings([hr.Table("w", 2**40, 64)], hr.SGD(1), path=sys.argv[1], cache_bytes=1 << 20)
        emb.write_rows("w", np.arange(20_000), np.ones((20_000, 64), np.float32))
        for start in range(200):
            emb.prefetch(hr.Batch(np.arange(start, 40_000, 5), [0, len(range(start, 40_000, 5))]))
        """,
    )

"""Tables, batches and cache sizes that the cache's tests share."""

import time

import numpy as np

import hotrow as hr
from hotrow.cpu.cache.directory import SLOT_BYTES


def bytes_for(lines, record_bytes):
    return lines * (record_bytes + SLOT_BYTES)


def bags(*ids):
    """A batch of one feature."""
    return hr.Batch(np.array([id for bag in ids for id in bag], np.int64), np.cumsum([0, *map(len, ids)]))


def singles(ids):
    """A batch of one feature, with one id a bag."""
    return hr.Batch(np.asarray(ids, np.int64), np.arange(len(ids) + 1))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def wait_for_prefetch(emb, batch):
    """Returns once a background thread has taken up the batch's prefetch and finished it."""
    reservation = emb._resolver.query(batch).reservation
    wait_until(lambda: reservation.located is not None or reservation.error is not None)

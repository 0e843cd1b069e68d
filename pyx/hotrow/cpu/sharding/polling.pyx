"""Waits briefly without sleeping. Before Python 3.13, `os.sched_yield` would keep the GIL from other threads."""

from time import perf_counter

from libc.stdint cimport uint64_t

from hotrow.cpu.cache.slots cimport word_load, word_replace
from hotrow.cpu.embeddings.queries cimport data_of


cdef extern from "<sched.h>" nogil:
    int sched_yield()


def poll(is_done, double seconds):
    """Returns once `is_done()`, or after so many seconds. Meanwhile any other thread may have the core."""
    cdef double end = perf_counter() + seconds
    while not is_done() and perf_counter() < end:
        with nogil:
            sched_yield()


def arrive(counter, uint64_t ranks, double seconds):
    """A barrier on a word of shared memory. It gives every rank the same answer: whether all came in time.

    The word is twice the arrivals so far, plus 1 if a rank has given up on this round, which it can do only while some
    are missing. Rounds must take turns between two words, so that none is reused while a rank still looks at it.
    """
    cdef uint64_t* word = <uint64_t*>data_of(counter)
    cdef uint64_t seen = word_load(word)
    while not word_replace(word, &seen, (seen if seen // 2 % ranks else seen // 2 * 2) + 2):
        pass
    cdef uint64_t complete = 2 * (seen // 2 // ranks + 1) * ranks
    cdef double end = perf_counter() + seconds
    while True:
        seen = word_load(word)
        if seen & 1 or seen >= complete:
            return not seen & 1
        if perf_counter() >= end:
            word_replace(word, &seen, seen | 1)
        else:
            with nogil:
                sched_yield()

"""Ctrl-C and signal handlers, which Python runs when a function starts or a compiled one returns."""

import itertools
import os
import sys
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import hotrow as hr
from tests.store.training import contents, make, train

TABLES = [hr.Table("users", 40, 2)]


def trained(steps, path=None, **options):
    return train(make(path, tables=TABLES, **options), 0, steps)


def interrupt(call, moment):
    """Presses Ctrl-C at this one of the moments in `call`. Returns False if it has fewer."""
    moments = itertools.count()

    def profile(frame, event, compiled):
        if event == "c_return" and compiled.__name__ == "__enter__":  # Python 3.15 shows it, but runs no handler there
            return
        module, function = frame.f_globals["__name__"], frame.f_code.co_name
        counts = module.startswith("hotrow.") and "progress" not in module and not function.startswith("<")
        if counts and event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        sys.setprofile(profile)
        try:
            call()
        finally:
            sys.setprofile(None)
    return next(moments) > moment


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Ctrl-C in a finalizer
@pytest.mark.parametrize("method", ["restore", "load", "close"])
def test_ctrl_c_leaves_the_old_state_or_the_new(tmp_path, monkeypatch, method):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    trained(1, seed=9).save(tmp_path / "copy")
    states = contents(trained(2)), contents(trained(1, seed=9 if method == "load" else 0))
    for moment in itertools.count(step=1 if method == "close" else 3):
        emb = trained(1, path := tmp_path / str(moment))
        emb.checkpoint()
        train(emb, 1, 2)
        interrupted = interrupt(
            partial(emb.load, tmp_path / "copy") if method == "load" else getattr(emb, method), moment
        )
        state = states[0] if method == "close" else contents(emb)
        emb.close()
        with make(path, tables=TABLES) as reopened:
            assert contents(reopened) == state
        assert state in states
        if not interrupted:
            break
    assert moment > 50


@pytest.mark.parametrize("during", ["lookup_rows", "update_rows", "fsync"])
def test_a_signal_handler_cannot_commit_in_the_middle_of_a_call(tmp_path, monkeypatch, during):
    emb = trained(4, tmp_path)
    owner, refused = os if during == "fsync" else emb._storage.backend, []
    original = getattr(owner, during)

    def followed_by_a_handler(*arguments):
        result = original(*arguments)
        for call in emb.checkpoint, emb.restore, emb.close:
            with pytest.raises(RuntimeError, match="signal handler") as caught:
                call()
            refused.append(caught)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(owner, during, followed_by_a_handler)
        train(emb, 4, 5).checkpoint()
    assert refused
    assert contents(make(tmp_path, tables=TABLES, read_only=True)) == contents(trained(5))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_advance_that_is_repeated_fades_the_counts_once():
    tables = [hr.Table(name, 9, 1, admit_after=2, expire_after=3) for name in "ab"]
    for moment in itertools.count():
        (emb := hr.Embeddings(tables, hr.SGD(1), cache_bytes=999)).advance(0)
        emb.update(hr.Batch([1, 1], [0, 1, 2]), np.ones((1, 2), np.float32))
        if not interrupt(partial(emb._storage.advance, 2), moment):
            break
        emb.advance(2)
        assert [entries["age"].tolist() for entries in emb._storage.history().waiting.values()] == [[2], [2]]

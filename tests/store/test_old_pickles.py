"""What version 0.1.0 pickled still opens. Each set of tables there has had one Adagrad step, with a gradient of -3."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow.cpu.runtime.machine import instruction_sets
from hotrow.store import UNNAMED
from tests.store.counting import count, make, step
from tests.support import run_python

FILES = Path(__file__).parent / "pickles1"
TABLES = [hr.Table("a", 6, 2, init_range=0), hr.Table("b", 3, 2, "mean", dtype="bfloat16", init_range=0)]
BATCH = hr.Batch.from_dict({"a": [1], "b": [2]})
AFTER_A_SECOND_STEP = 1 + 0.5 * 4 / 5  # at half the rate, with a gradient of -4
ON_AVX2 = pytest.mark.skipif(instruction_sets[-1] != "avx2", reason="objects.pickle has weights that were packed there")


@pytest.mark.kernels
@ON_AVX2
def test_objects():
    found = pickle.loads((FILES / "objects.pickle").read_bytes())
    emb, ones = found["emb"], np.ones((1, 2), np.float32)
    assert (found["tables"], found["optimizer"], type(emb)) == (TABLES, hr.Adam(0.1), hr.Embeddings)
    assert emb.lookup(found["batch"]).tolist() == found["quantized"].lookup(BATCH).tolist() == [[1] * 4]
    assert (emb.read_only, found["quantized"].read_only) == (False, True)
    emb.update(BATCH, np.full((1, 4), -4, np.float32))
    assert emb.lookup(hr.Batch.from_dict({"a": [1], "b": [99]}))[0, 0] == pytest.approx(AFTER_A_SECOND_STEP)
    assert (hr.linear(ones, found["weight"]).tolist(), found["layers"](ones).tolist()) == ([[2, 2]], [[3, 3]])


@pytest.mark.kernels
@ON_AVX2
def test_a_pickle_may_be_the_first_to_import_hotrow():
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))['emb'].read_rows('a', [1]).tolist())"
    assert run_python(FILES / "objects.pickle", code=code) == "[[1.0, 1.0]]\n"


def from_state_dict():
    model = torch.nn.Sequential(hr.nn.Embeddings(TABLES, hr.Adagrad(0.5)), torch.nn.Linear(4, 1))
    model.load_state_dict(torch.load(FILES / "state_dict.pt"))
    return model


@pytest.mark.parametrize("load", [lambda: torch.load(FILES / "model.pt", weights_only=False), from_state_dict])
def test_a_model_trains_on(load):
    model = load()
    assert model(BATCH).item() == 4
    (-4 * model(BATCH)).sum().backward()
    model[0].optimizer.step()
    assert model[0].read_rows("a", [1])[0, 0].item() == pytest.approx(AFTER_A_SECOND_STEP)


def test_read_only_tables_on_disk(tmp_path):
    with make(tmp_path) as writer:
        step(writer, 2).checkpoint()
        id, fingerprint = UNNAMED, writer._storage.store.origin.fingerprint()
        step(writer, 3)
    call = "chotrow.embeddings.persistence\n_reopen\n(chotrow.embeddings.collection\nEmbeddings\n"
    assert count(pickle.loads(f"{call}V{tmp_path}\n(d(I{id}\nI{fingerprint}\nttR.".encode())) == 2


def test_functions():
    assert pickle.loads(b"chotrow.functional.normalization\nlayer_norm\n.") is hr.layer_norm
    assert pickle.loads(b"chotrow.embeddings.hashing\nhash_ids\n.") is hr.hash_ids


def test_a_callers_own_attributes_are_kept():
    (emb := hr.Embeddings(TABLES)).vocabulary = ["ann"]
    assert pickle.loads(pickle.dumps(emb)).vocabulary == ["ann"]

"""The tables beside torch's training tools. tests/embeddings/test_module.py has GradScaler, clipping and copies."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import hotrow as hr
from tests.embeddings.reference import all_rows
from tests.support import assert_near, assert_same_bits, jit_trace, run_python

BATCH = hr.Batch([1, 5, 5, 2], [0, 3, 4])
PLACEMENTS = pytest.mark.parametrize("options", [{}, {"cache_bytes": 1 << 20}], ids=["memory", "store"])


def tables(**options):
    return hr.nn.Embeddings([hr.Table("t", 8, 4, init_range=1)], hr.SGD(0.5), **options)


def rows_after(emb, loss):
    loss.backward()
    emb.optimizer.step()
    return all_rows(emb)[0]


@PLACEMENTS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaler_matches_torch(options, dtype):
    bag, head = torch.nn.EmbeddingBag(8, 4, mode="sum"), torch.nn.Linear(4, 3)
    emb, scaler = hr.nn.Embeddings.from_torch(bag, hr.SGD(0.5), **options), torch.amp.GradScaler("cpu", 256)
    with torch.autocast("cpu", dtype):
        pooled = emb(BATCH), bag(torch.tensor([1, 5, 5, 2]), torch.tensor([0, 3]))
        loss = sum(head(each).float().sum() for each in pooled)
    assert pooled[0].dtype == torch.float32
    scaler.scale(loss).backward()
    for optimizer in emb.optimizer, torch.optim.SGD(bag.parameters(), 0.5):
        scaler.step(optimizer)
    assert_near(all_rows(emb)[0], bag.weight)


@PLACEMENTS
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_gradient_once(options, reentrant):
    def loss(emb, run):
        scale = torch.ones(4, requires_grad=True)
        return emb(BATCH).cos().sum() + run(lambda x: (emb(BATCH) * x).sin(), scale).sum()

    emb, plain = tables(**options), tables()
    recomputed = loss(emb, lambda *call: checkpoint(*call, use_reentrant=reentrant))
    assert_near(rows_after(emb, recomputed), rows_after(plain, loss(plain, lambda function, x: function(x))))
    assert emb.stats().locked_lines == 0


@PLACEMENTS
def test_inference_mode_leaves_the_batch_and_the_tables_fit_for_training(options):
    emb, plain = tables(**options), tables()
    with torch.inference_mode():
        batch = hr.Batch(torch.tensor([1, 5, 5, 2]), torch.tensor([0, 3, 4]), torch.ones(4))
        served = emb(batch)
    assert served.is_inference() and emb.stats().locked_lines == 0
    assert_same_bits(served, plain(BATCH))
    assert_same_bits(rows_after(emb, emb(batch).sum()), rows_after(plain, plain(BATCH).sum()))


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused_since_it_would_keep_the_result():
    emb = tables().requires_grad_(False)
    with pytest.raises(RuntimeError, match="as a constant"):
        jit_trace(lambda ids: emb.rows("t", ids), torch.tensor([1, 2]))


def test_a_store_refuses_to_be_deep_copied(tmp_path):
    with tables(path=tmp_path) as emb, pytest.raises(TypeError, match="save"):
        copy.deepcopy(emb)


def test_forked_workers_make_batches_while_the_parent_trains(tmp_path):
    def collate(numbers):
        return hr.Batch.from_dict({"t": torch.tensor(numbers)[:, None].repeat(1, 20_000) % 8})

    results = []
    for options, context in ({}, {}), ({"path": tmp_path}, {"num_workers": 2, "multiprocessing_context": "fork"}):
        with tables(**options) as emb:
            for _ in range(2):  # the second epoch forks from a process with teams and I/O threads
                for batch in emb.pipeline(DataLoader(range(10), 3, collate_fn=collate, **context)):
                    rows = rows_after(emb, emb(batch).sin().sum())
        results.append(rows)
    assert_same_bits(*results)


def test_spawned_workers_make_batches(tmp_path):
    (tmp_path / "train.py").write_text("""
import torch, hotrow as hr
from torch.utils.data import DataLoader

def collate(numbers):
    return hr.Batch.from_dict({"t": (torch.tensor(numbers), torch.tensor([0, 1, 2]), torch.tensor([2.0, 4.0]))})

if __name__ == "__main__":
    emb = hr.nn.Embeddings([hr.Table("t", 4, 3)])
    loader = DataLoader(range(4), 2, num_workers=1, collate_fn=collate, multiprocessing_context="spawn")
    print(torch.equal(torch.cat([emb(batch) for batch in loader]), emb.rows("t") * torch.tensor([[2], [4], [2], [4]])))
""")
    assert run_python(tmp_path / "train.py") == "True\n"

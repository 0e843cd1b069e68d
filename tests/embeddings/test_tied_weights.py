"""A whole table as a tensor, which may share the table's memory."""

import gc

import pytest
import torch

import hotrow as hr
from hotrow.torch_compat import can_swap_memory
from tests.support import assert_near, assert_same_bits

pytestmark = pytest.mark.cpu_only
SHARES = pytest.mark.skipif(torch.__version__ < "2.13" and not can_swap_memory(), reason="this torch gets a copy")


def tables(**options):
    return hr.nn.Embeddings([hr.Table("t", 9, 5, None, init_range=1)], hr.SGD(1.0), **options)


def address(emb):
    return emb.state_dict()["t.weight"].data_ptr()


@SHARES
def test_a_step_copies_nothing_and_sums_both_uses():
    emb, ids = tables(), torch.tensor([4, 4, 7])
    own, plain = address(emb), emb.read_rows("t", range(9)).double().requires_grad_()
    rows = emb.rows("t")
    assert rows.data_ptr() == own
    with pytest.raises(RuntimeError, match="inplace"):
        rows.mul_(2)
    for _ in range(2):
        (emb.rows("t", ids) @ emb.rows("t").T).sin().sum().backward()
        (plain[ids] @ plain.T).sin().sum().backward()
    emb.optimizer.step()
    assert_near(emb.rows("t"), plain - plain.grad)


CHANGES = {
    "step": lambda emb, held: (emb.rows("t").sum().backward(), emb.optimizer.step()),
    "write": lambda emb, held: emb.write_rows("t", [3], torch.ones(1, 5)),
    "load": lambda emb, held: emb.load_state_dict(tables(seed=1).state_dict()),
    "state_dict": lambda emb, held: emb.state_dict()["t.weight"].zero_(),
    "earlier state_dict": lambda emb, held: held["t.weight"].zero_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_before_backward_does_not_reach_what_autograd_saved(change):
    emb, x = tables(), torch.ones(1, 5, requires_grad=True)
    before, held = emb.read_rows("t", range(9)), emb.state_dict() if "earlier" in change else None
    loss = (x @ emb.rows("t").T).sum()
    CHANGES[change](emb, held)
    assert not torch.equal(emb.read_rows("t", range(9)), before)
    assert_near(*torch.autograd.grad(loss, x), before.sum(0, keepdim=True))


@pytest.mark.parametrize("earlier", [False, True])
def test_nor_does_a_write_to_a_swapped_modules_weight(earlier):
    model, x = torch.nn.Sequential(torch.nn.Embedding(9, 5)), torch.ones(1, 5, requires_grad=True)
    before = model[0].weight.detach().clone()
    hr.optimize(model, tables=hr.SGD(1.0))
    held = model[0].weight.detach() if earlier else None
    loss = (x @ model[0].weight.T).sum()
    (held if earlier else model[0].weight.detach()).zero_()
    assert_near(*torch.autograd.grad(loss, x), before.sum(0, keepdim=True))


def test_max_norm_still_changes_a_swapped_modules_weight():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 5))
    hr.optimize(model, tables=hr.SGD(1.0))
    torch.nn.functional.embedding(torch.tensor([2]), model[0].weight, max_norm=0.01).sum().backward()
    assert model[0].weight[2].norm() <= 0.01


@SHARES
def test_rows_keep_their_values_and_outlive_the_tables():
    emb = tables()
    before, rows = emb.read_rows("t", range(9)), emb.rows("t").detach()
    array = rows.numpy()
    emb.write_rows("t", range(9), torch.ones(9, 5))
    del emb
    gc.collect()
    assert_same_bits(rows, before)
    assert (array == 1).all()  # NumPy took the table's address, as it takes that of a parameter

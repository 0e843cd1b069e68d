"""Backward passes that overlap, fail, or share their gradient's memory. A row ends at minus its total gradient."""

import threading

import pytest
import torch

import hotrow as hr

BATCH = hr.Batch([0, 1], [0, 1, 2])


@pytest.fixture
def emb():
    return hr.nn.Embeddings([hr.Table("t", 2, 4, init_range=0)], hr.SGD(1))


def stepped(emb):
    emb.optimizer.step()
    return emb.read_rows("t", [0, 1]).unique().tolist()


def loss_that_pauses(emb, hook):
    """Its backward calls `hook` between the gradients of two lookups."""
    first, between = emb(BATCH), torch.zeros(1, requires_grad=True) * 1
    between.register_hook(lambda _: hook())
    return (first + between + emb(BATCH)).sum()


def test_a_backward_on_another_thread_takes_no_gradient_away(emb):
    def meanwhile():
        torch.autograd.grad(other_loss, emb.anchor, retain_graph=True)
        other_loss.backward()

    def on_another_thread():
        thread = threading.Thread(target=meanwhile)
        thread.start()
        thread.join()

    other_loss = emb(BATCH).sum()
    loss_that_pauses(emb, on_another_thread).backward()
    assert stepped(emb) == [-3]


def test_a_failed_backward_leaves_no_gradient(emb):
    with pytest.raises(ZeroDivisionError):
        loss_that_pauses(emb, lambda: 1 / 0).backward()
    emb(BATCH).sum().backward()
    assert stepped(emb) == [-1]


@pytest.mark.parametrize("joined", [True, False])
@pytest.mark.parametrize("combine", [lambda a, b: torch.cat([a, b]), torch.add])
def test_a_parameter_may_get_a_view_of_the_same_gradient(emb, combine, joined):
    parameter = torch.nn.Parameter(torch.ones(8))
    for _ in range(2):
        rows = emb(BATCH) if joined else emb.lookup_features(BATCH)["t"]
        (3 * combine(parameter.view(2, 4), rows)).sum().backward()
        parameter.grad.mul_(0.5)
    assert stepped(emb) == [-6]


@pytest.mark.parametrize("view", [False, True])
def test_a_gradient_that_nothing_shares_is_not_copied(emb, view):
    grad = torch.ones(3, 4)[1:] if view else torch.ones(2, 4)
    emb(BATCH).backward(grad)
    assert emb._pending.held().values.data_ptr() == grad.data_ptr()


def test_freezing_between_forward_and_backward(emb):
    loss = emb(BATCH).sum()
    emb.requires_grad_(False)
    loss.backward()
    assert stepped(emb) == [0]


def test_a_gradient_made_in_inference_mode(emb):
    with torch.inference_mode():
        grad = torch.ones(2, 4)
    emb(BATCH).backward(grad)
    assert stepped(emb) == [-1]

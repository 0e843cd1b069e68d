"""The retrieval functions under autocast and torch.compile."""

import pytest
import torch

import hotrow as hr
from tests.support import assert_same_bits

pytestmark = pytest.mark.cpu_only


def losses(x, weight, targets):
    negatives = hr.top_k(x, weight, 3, exclude=(targets, torch.arange(len(x) + 1)))[1]
    return hr.linear_cross_entropy(x, weight, targets, scale=0.5), hr.gather_dot(x, weight, negatives)


def step(function, rows, dtype=torch.float32):
    torch.manual_seed(rows)
    leaves = [torch.randn(count, 6).bfloat16().to(dtype).requires_grad_() for count in (rows, 2100)]
    loss, scores = function(*leaves, torch.randint(40, (rows,)))
    return loss, scores, *torch.autograd.grad(loss, leaves)


def test_one_graph_serves_every_batch_size():
    torch.compiler.reset()
    compiled = torch.compile(losses, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, rows in ("default", 5), ("fail_on_recompile", 11):
        with torch.compiler.set_stance(stance):
            assert_same_bits(step(compiled, rows), step(losses, rows))


def test_autocast_narrows_the_operands_and_not_the_loss():
    found, expected = step(torch.autocast("cpu")(losses), 9), step(losses, 9, torch.bfloat16)
    assert_same_bits(found, (*expected[:2], *(grad.float() for grad in expected[2:])))

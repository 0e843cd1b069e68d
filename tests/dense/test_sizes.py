"""Zero strides make arrays of any size for free. Sizes computed from theirs must not wrap around."""

import numpy as np
import pytest

import hotrow as hr


def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)


@pytest.mark.parametrize(
    "call",
    [
        lambda: hr.linear(ones(2**40, 4), ones(2**30, 4)),
        lambda: hr.matmul(ones(2**20, 2**22, 1), ones(2**20, 1, 2**22)),
        lambda: hr.dot_interaction(ones(1, 2**32, 1)),
        lambda: hr.dot_interaction(ones(1, 2**32 + 1, 1)),
        lambda: hr.pack_weight(ones(1, 2**60), "bfloat16"),
        lambda: hr.pack_weight(ones(1, 2**61 - 1), "bfloat16"),
    ],
)
def test_a_result_that_cannot_be_allocated_is_refused(call):
    with pytest.raises(MemoryError, match="cannot allocate"):
        call()

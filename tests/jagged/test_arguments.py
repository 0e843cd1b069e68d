import threading

import numpy as np
import pytest
import torch
from hypothesis import given

import hotrow as hr
from tests.jagged.reference import INDEX_DTYPES, LENGTHS, offsets_of
from tests.support import assert_same_bits

VALUES, DENSE, OFFSETS = torch.ones(4, 2), torch.ones(2, 3, 2), [0, 1, 4]
GIVEN_OFFSETS = {
    "to_padded": lambda offsets: hr.jagged_to_padded_dense(VALUES, offsets, 3),
    "add": lambda offsets: hr.jagged_dense_add(VALUES, offsets, DENSE),
    "mul": lambda offsets: hr.jagged_dense_mul(VALUES, offsets, DENSE),
    "softmax": lambda offsets: hr.jagged_softmax(VALUES, offsets),
    "select": lambda offsets: hr.jagged_index_select(VALUES, offsets, [0]),
}


@pytest.mark.parametrize("operation", GIVEN_OFFSETS)
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 2, 3], r"end at 4.*offsets\[2\] is 3"),
        ([0, 2, 5], r"end at 4.*offsets\[2\] is 5"),
        ([1, 2, 4], r"offsets\[0\] is 1"),
        ([0, 5, 4], r"offsets\[2\] is 4, after 5"),
        ([0, -(2**63), 4], r"offsets\[1\] is -9223372036854775808"),
        ([], "empty"),
    ],
)
def test_bad_offsets(operation, offsets, message):
    with pytest.raises(ValueError, match=message):
        GIVEN_OFFSETS[operation](offsets)


def pad(dtype, value):
    return hr.jagged_to_padded_dense(VALUES.to(dtype), OFFSETS, 3, value)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hr.jagged_softmax(VALUES[:0], [0, 2, 0]), ValueError, r"offsets\[2\] is 0"),
        (lambda: hr.dense_to_jagged(DENSE, [0, 2, 0]), ValueError, r"offsets\[2\] is 0"),
        (lambda: hr.dense_to_jagged(DENSE, [0, 2]), ValueError, "dense has 2 sequences"),
        (lambda: hr.dense_to_jagged(DENSE, [0, 1, 2**62]), MemoryError, "cannot allocate"),
        (lambda: hr.dense_to_jagged(torch.ones(2), OFFSETS), ValueError, "batch axis"),
        (lambda: hr.jagged_to_padded_dense(VALUES, [[0, 3], OFFSETS], [2, 2]), ValueError, r"offsets\[0\]\[1\] is 3"),
        (lambda: hr.jagged_to_padded_dense(VALUES, [[0, 2], OFFSETS], 2), ValueError, "each of the 2 levels"),
        (lambda: hr.jagged_to_padded_dense(VALUES, OFFSETS, -1), ValueError, "max_length"),
        (lambda: hr.jagged_to_padded_dense(VALUES, OFFSETS, 2**62), MemoryError, "cannot allocate"),
        (lambda: hr.jagged_to_padded_dense(VALUES, OFFSETS, 2.5), TypeError, "integer"),
        (lambda: hr.jagged_to_padded_dense(VALUES, [0.0, 4.0], 2), TypeError, "int32 or int64"),
        (lambda: hr.jagged_to_padded_dense(VALUES[0, 0], [0], 2), ValueError, "total"),
        (lambda: hr.jagged_to_padded_dense(np.array([None]), [0, 1], 2), TypeError, "object"),
        (lambda: pad(torch.uint8, -1), ValueError, "uint8 cannot hold"),
        (lambda: pad(torch.int64, 0.5), ValueError, "int64 cannot hold"),
        (lambda: pad(torch.int32, float("inf")), ValueError, "int32 cannot hold"),
        (lambda: pad(torch.float16, -1e9), ValueError, "float16 cannot hold"),
        (lambda: pad(torch.float32, None), TypeError, "real number"),
        (lambda: hr.jagged_dense_add(VALUES, OFFSETS, DENSE[..., :1]), ValueError, r"\[B, L, 2\]"),
        (lambda: hr.jagged_dense_mul(VALUES, OFFSETS, DENSE.half()), TypeError, "dense is float16"),
        (lambda: hr.jagged_dense_mul(VALUES, OFFSETS, DENSE.numpy()), TypeError, "mix NumPy"),
        (lambda: hr.jagged_softmax(VALUES.double(), OFFSETS), TypeError, "cast it"),
        (lambda: hr.jagged_index_select(VALUES, OFFSETS, [0, 2]), IndexError, r"indices\[1\] is 2"),
        (lambda: hr.jagged_index_select(VALUES, OFFSETS, [-1]), IndexError, r"indices\[0\] is -1"),
        (lambda: hr.jagged_index_select(VALUES.double().requires_grad_(), OFFSETS, [0]), TypeError, "cast it"),
        (lambda: hr.jagged_index_select(np.empty((2**30, 0)), np.int32([0, 2**30]), [0, 0]), ValueError, "int32"),
        (lambda: hr.lengths_to_offsets([1, -2]), ValueError, r"lengths\[1\] is -2"),
        (lambda: hr.lengths_to_offsets(np.int32([2**30, 2**30])), ValueError, "int32"),
        (lambda: hr.lengths_to_offsets([2**62, 2**62]), ValueError, "int64"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@given(LENGTHS, INDEX_DTYPES)
def test_lengths_to_offsets(lengths, dtype):
    assert_same_bits(hr.lengths_to_offsets(torch.tensor(lengths, dtype=dtype)), offsets_of(lengths, dtype))


def test_offsets_changed_by_another_thread():
    values, offsets = np.ones((40000, 8), np.float32), np.arange(0, 40001, 100)
    done = threading.Event()

    def scribble():
        while not done.wait(1e-5):
            offsets[-2] ^= 1 << 40

    thread = threading.Thread(target=scribble)
    thread.start()
    try:
        for _ in range(200):
            try:
                assert hr.jagged_to_padded_dense(values, offsets, 100)[-2:].all()
            except ValueError as error:
                assert "never decrease" in str(error)
    finally:
        done.set()
        thread.join()


def test_more_than_2_to_the_31_elements():
    offsets = np.zeros(1026, np.int32)
    offsets[-1] = 1
    out = hr.jagged_to_padded_dense(np.full((1, 1024), 7, np.uint8), offsets, 2048)
    assert out.shape == (1025, 2048, 1024)
    assert (out[1024, 0] == 7).all()
    assert not out[1024, 1:].any()
    assert not out[0].any()
    assert (hr.dense_to_jagged(out, offsets) == 7).all()


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "call",
    [
        lambda x, offsets: hr.jagged_attention(x, x, x, offsets),
        lambda x, offsets: hr.jagged_dense_bmm(x[:, 0], offsets, x[:2].repeat(2, 1)),
        lambda x, offsets: hr.jagged_jagged_bmm(x[:, 0], x[:, 0], offsets),
        lambda x, offsets: hr.jagged_reduce(x, offsets),
        lambda x, offsets: hr.lengths_to_offsets(offsets),
    ],
)
def test_the_mask_of_offsets_is_heeded(call):
    x, offsets = np.arange(6, dtype=np.float32).reshape(3, 1, 2), np.array([0, 1, 3])
    np.testing.assert_array_equal(call(x, np.ma.array(offsets)), call(x, offsets))
    with pytest.raises(ValueError, match="no missing values"):
        call(x, np.ma.array(offsets, mask=[False, True, False]))

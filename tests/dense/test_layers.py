"""`PackedLayers` against `linear`, layer by layer, which the other tests check against float64."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, pairwise

import numpy as np
import pytest
import torch

import hotrow as hr
from tests.support import FLOAT_DTYPES, assert_same_bits, to_numpy

pytestmark = pytest.mark.cpu_only  # of the one native call, and of bits that do not depend on the batch


def random_layers(*widths):
    torch.manual_seed(0)
    activations = cycle(["relu", "gelu", None, "sigmoid"])
    return [
        (torch.randn(n, k) / max(k, 1) ** 0.5, torch.randn(n) if n % 3 else None, next(activations))
        for k, n in pairwise(widths)
    ]


def one_by_one(x, layers, dtype="float32"):
    for weight, bias, activation in layers:
        x = hr.linear(x, hr.pack_weight(weight, dtype), bias, activation)
    return x


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("widths", [(13, 70, 33, 64, 1), (1100, 130, 3), (1100, 1000, 3), (5, 7), (5, 0, 4)])
def test_the_bits_are_those_of_linear(dtype, widths):
    layers = random_layers(*widths)
    packed = hr.PackedLayers(layers, dtype)
    for input_dtype in FLOAT_DTYPES:
        x = torch.randn(211, widths[0]).to(input_dtype)
        expected = one_by_one(x, layers, dtype)
        for threads, rows in (1, 0), (1, 1), (2, 1), (3, 20), (1, 211), (2, 211), (7, 97):
            hr.set_num_threads(threads)
            assert_same_bits(packed(x[:rows, :2], x[:rows, 2:].T.contiguous().T), expected[:rows])
        assert_same_bits(packed(to_numpy(x)[::-1]), expected.flip(0))


@pytest.mark.kernels
@pytest.mark.parametrize(("features", "dim"), [(1, 3), (2, 32), (9, 16), (27, 7), (40, 17), (9, 128), (5, 129)])
def test_the_interaction_has_the_bits_of_dot_interaction(features, dim):
    layers, x = random_layers(dim + features * (features - 1) // 2, 130, 2), torch.randn(120, features, dim)
    packed = hr.PackedLayers(layers)
    for each in x, x.bfloat16():
        expected = one_by_one(torch.cat([each[:, 0], hr.dot_interaction(each)], 1), layers)
        for threads, rows in (1, 0), (2, 2), (1, 120), (3, 120):
            hr.set_num_threads(threads)
            assert_same_bits(packed.after_interaction(each[:rows, 0], each[:rows, 1:].flatten(1)), expected[:rows])
    with pytest.raises(ValueError, match="whole features"):
        packed.after_interaction(x[:, 0], torch.ones(120, (features - 1) * dim + 1))


def test_other_shapes_pickles_and_graphs():
    layers, x = random_layers(6, 8, 4), torch.randn(2, 5, 6)
    packed, expected = pickle.loads(pickle.dumps(hr.PackedLayers(layers))), one_by_one(x, layers)
    assert_same_bits(packed(x[..., :1], x[..., 1:]), expected)
    assert_same_bits(packed(x.numpy()), expected)
    assert_same_bits(torch.compile(packed.__call__, backend="eager", fullgraph=True)(x[0]), expected[0])


def test_it_is_a_snapshot_that_threads_share():
    layers, inputs = random_layers(300, 200, 2), [torch.randn(rows, 300) for rows in (1, 9, 150) * 20]
    packed, expected = hr.PackedLayers(layers), [one_by_one(x, layers) for x in inputs]
    for array in layers[0][:2]:
        array.zero_()
    with ThreadPoolExecutor(8) as pool:
        assert_same_bits(list(pool.map(packed, inputs)), expected)


@pytest.mark.parametrize(
    ("inputs", "error", "cause"),
    [
        ([], TypeError, "need an input"),
        ([[[1.0] * 6]], TypeError, "not list"),
        ([None], TypeError, "not NoneType"),
        ([np.ones((2, 6))], TypeError, "float64"),
        ([torch.ones(2, 5)], ValueError, r"\[\.\.\., 6\]"),
        ([torch.ones(2, 3), torch.ones(3, 3)], ValueError, "last axis"),
        ([torch.ones(2, 3), torch.ones(2, 3).half()], TypeError, "float16"),
        ([torch.ones(2, 3), np.ones((2, 3), np.float32)], TypeError, "mix"),
    ],
)
def test_bad_inputs_are_refused(inputs, error, cause):
    with pytest.raises(error, match=cause):
        hr.PackedLayers(random_layers(6, 4))(*inputs)


def test_layers_that_do_not_fit_are_refused():
    for layers in [], random_layers(6, 4) * 2:
        with pytest.raises(ValueError, match="outputs of the one before"):
            hr.PackedLayers(layers)
    with pytest.raises(ValueError, match="bias must have the shape"):
        hr.PackedLayers([(torch.ones(2, 3), torch.ones(3), None)])


@pytest.mark.kernels
@pytest.mark.parametrize("bad", [None, torch.nan, torch.inf])
def test_a_lone_row_that_relu_has_thinned(bad):
    torch.manual_seed(0)
    layers = [(torch.randn(n, k), torch.randn(n), "relu") for k, n in pairwise((5, 1500, 150, 37))]
    layers[0][1][7] = -100
    if bad is not None:
        layers[1][0][3, 7] = bad  # which meets only zeros
    x = torch.randn(3, 5)
    expected = one_by_one(x, layers)
    assert expected.isnan().all() == (bad is not None)
    assert_same_bits([hr.PackedLayers(layers)(row[None])[0] for row in x], list(expected))

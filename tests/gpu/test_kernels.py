"""Every launch shape of every operator's kernel, on inputs small enough for compute-sanitizer."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hotrow as hr
from hotrow import cpu
from hotrow import gpu as backend
from hotrow.gpu import device, jagged, normalization
from hotrow.gpu.loader import kernels
from tests.gpu.routing import copy_with_layout, operators_on
from tests.jagged import reference
from tests.jagged.reference import offsets_of, random_array
from tests.jagged.test_bounds import ones_before_a_gap
from tests.jagged.test_softmax_and_select import check_select, check_softmax
from tests.normalization.test_normalization import OPERATIONS, check, draw, with_gradients
from tests.support import assert_same_bits

pytestmark = pytest.mark.sanitized
each_size = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(scope="module", autouse=True)
def routed(gpu):
    with operators_on(gpu):
        yield


@each_size
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    "shape",
    [(700, 8), (300, 5), (37, 50), (11, 301), (9, 1304), (3, 8192), (5, 16_392), (2, 9001), (1, 140_001)],
    ids=str,
)
def test_row_reductions_are_right_and_repeatable(operation, shape, dtype):
    arguments, grad = draw(operation, shape, dtype)
    check(operation, arguments, grad)
    if shape[1] < 2000:
        assert_same_bits(*(with_gradients(OPERATIONS[operation][1], arguments, grad) for _ in range(2)))


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(("most_blocks", "cols"), [(1, 32_768), (1, 32_776), (8, 65_536)])
def test_the_longest_rows_with_clusters_and_without(monkeypatch, operation, most_blocks, cols):
    most_blocks = min(most_blocks, kernels.count_cluster_blocks(None))
    monkeypatch.setattr(kernels, "count_cluster_blocks", lambda _: most_blocks)
    monkeypatch.setattr(normalization, "_plan", normalization._plan.__wrapped__)
    # So that on any GPU one cluster takes all rows, and uses a place of its exchange again.
    monkeypatch.setattr(normalization, "multiprocessors", lambda _: 1)
    check(operation, *draw(operation, (2 + (most_blocks > 1), cols), torch.bfloat16))


def test_a_slice_of_minus_infinity_weighs_nothing():
    x = random_array((1, 20_000))
    x[:, :15_000] = -torch.inf
    torch.testing.assert_close(hr.softmax(x), x.softmax(1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("shifted", range(4))
def test_any_array_may_be_off_a_16_byte_boundary(operation, shifted):
    arguments, grad = draw(operation, (5, 64))
    arrays = [grad, *arguments]
    array = arrays[shifted % len(arrays)]
    arrays[shifted % len(arrays)] = torch.cat([array.new_zeros(1), array.flatten()])[1:].view(array.shape)
    check(operation, arrays[1:], arrays[0])


@pytest.mark.parametrize("norm", [hr.layer_norm, hr.rms_norm])
@pytest.mark.parametrize("cols", [64, 40_000])
def test_a_row_whose_squares_overflow_is_nan(norm, cols):
    out = norm(random_array((2, cols)) * torch.tensor([[1e30], [1]]))
    assert out[0].isnan().all() and out[1].isfinite().all()


def test_offsets_are_waited_for_until_they_are_known(gpu, monkeypatch):
    waits, read = [], device.Report.read
    monkeypatch.setattr(device.Report, "read", lambda report: waits.append(1) or read(report))
    values, offsets = torch.ones(5, 2, device=gpu), torch.tensor([0, 2, 5], device=gpu)

    def pad(values=values):
        return backend.jagged_to_padded_dense(values, [4], 0, offsets).sum((1, 2)).tolist()

    assert (pad(), pad(), len(waits)) == ([4, 6], [4, 6], 1)
    with pytest.raises(ValueError, match="offsets"):
        pad(values[:4])
    offsets.data[1] = 1  # as a collective would, without a new version
    assert pad() == [2, 8]
    offsets.data[1] = 9
    assert torch.tensor(pad()).isnan().all()
    with pytest.raises(ValueError, match="an earlier call was given bad offsets"):
        pad()
    offsets[1] = 2
    assert pad() == [4, 6]
    offsets[1] = 9
    with pytest.raises(ValueError, match="decrease"):
        pad()


@each_size
@pytest.mark.parametrize("cols", [1, 3, 8, 72])
def test_jagged_softmax_of_long_sequences_among_short(cols, dtype):
    lengths = [5, 0, 700, 1, 300, 129, 128, 400, *[1, 0] * 150, 256]
    check_softmax(random_array((sum(lengths), cols), dtype), offsets_of(lengths))


@each_size
@pytest.mark.parametrize("cols", [1, 6, 64])
@pytest.mark.parametrize("shift", [0, 1])
def test_jagged_operators(cols, shift, dtype):
    lengths = [3, 0, 0, 150, 1, *[0] * 70, 40]
    offsets = offsets_of(lengths, torch.int32)
    values = random_array((sum(lengths) * cols + shift,), dtype)[shift:].view(-1, cols)
    dense = random_array((len(lengths), 90, cols), dtype, seed=1)
    unpadded = reference.to_jagged(dense, [offsets])
    assert_same_bits(hr.jagged_to_padded_dense(values, offsets, 90, 2), reference.to_padded(values, [offsets], [90], 2))
    assert_same_bits(hr.dense_to_jagged(dense, offsets), unpadded)
    assert_same_bits(hr.jagged_dense_add(values, offsets, dense), values + unpadded)
    check_select(values, offsets, [3, 75, 1, 3, 0])
    check_softmax(values, offsets)


@pytest.mark.parametrize("threads", [32, 256])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.int64], ids=str)
def test_padding_single_values(monkeypatch, dtype, threads):
    values, offsets = random_array((5303,), dtype), offsets_of([5001, 0, 3, 299])
    monkeypatch.setattr(jagged, "BLOCK_THREADS", threads)
    for length in (16, 208, 301, 4800):
        expected = reference.to_padded(values, [offsets], [length], 9)
        assert_same_bits(hr.jagged_to_padded_dense(values, offsets, length, 9), expected)


@given(st.lists(st.integers(-3, 15) | st.sampled_from([2**31, 2**62, 2**63 - 1, -(2**63)]), min_size=4, max_size=4))
def test_kernels_stay_in_bounds_while_bad_offsets_are_checked(gpu, numbers):
    """Under emulation, the inputs end where the readable memory does."""
    values, dense = (torch.from_numpy(ones_before_a_gap(shape, "float32")) for shape in [(11, 4), (4, 5, 4)])
    offsets = torch.tensor([0, *numbers[:3], 12 if numbers[3] in (4, 11) else numbers[3]])
    good, times = torch.tensor([0, 1, 1, 6, 11]), torch.arange(11)
    options = torch.tensor(numbers), torch.ones(5), torch.ones(3), times, times, torch.tensor(1), 2, 0.5
    backward = *[values[:, None]] * 4, None, torch.ones(0, 1, 11)
    for name, *arguments in [
        ("jagged_to_padded_dense", values, [20], 0, offsets),
        ("jagged_padded_product", values, values, [20], offsets),
        ("jagged_dense_add", values, dense, offsets),
        ("jagged_softmax_backward", values, values, offsets),
        ("jagged_dense_bmm", values, offsets, dense[:, :4]),
        ("jagged_jagged_bmm", values, values, offsets),
        ("jagged_attention", *[values[:, None]] * 3, offsets, False, "softmax", 1.0),
        ("jagged_attention_with_options", *[values[:, None]] * 3, good, False, "softmax", 1.0, offsets, *options),
        ("jagged_attention_with_options_backward", *backward, offsets, False, "silu", 1.0, True, good, *options),
        ("jagged_reduce", values, offsets, "max"),
        ("jagged_repeat", dense, offsets, 11, False),
        ("jagged_to_padded_dense", values, [3, 9], 0, offsets, good),
        ("dense_to_jagged", dense[:, :, :, None], 11, offsets, good),
        ("jagged_index_select_backward", values, offsets, torch.tensor([3, 0, 2]), 11),
        ("jagged_index_select", values, offsets, torch.tensor([3, 0, 2])),
    ]:
        with pytest.raises(ValueError, match="offsets") as expected:
            getattr(cpu, name)(*arguments)
        with pytest.raises(ValueError, match=re.escape(str(expected.value))):
            getattr(backend, name)(*(each.to(gpu) if torch.is_tensor(each) else each for each in arguments))


def test_arguments_reach_the_device_with_their_layout(gpu):
    tensor = random_array((9, 7))[1:, 2::2].T
    copy = copy_with_layout(tensor, gpu)
    assert (copy.stride(), copy.data_ptr() % 64) == (tensor.stride(), tensor.data_ptr() % 64)
    assert torch.equal(copy.cpu(), tensor)


def test_the_current_stream_and_the_tensors_device_are_used(gpu):
    if gpu.type != "cuda":
        pytest.skip("the emulation has one stream and one device")
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    x, offsets = torch.full((64, 64), torch.nan, device=last), torch.tensor([0, 64], device=last)
    torch.cuda.synchronize(last)
    stream = torch.cuda.Stream(last)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x.zero_()
        with torch.cuda.device(0):
            results = hr.softmax(x), hr.jagged_softmax(x, offsets)
    stream.synchronize()
    assert all((result == 1 / 64).all() for result in results)

"""`--backend emulated` and `--backend cuda` run the operators' tests on the GPU back end, and the `gpu` fixture."""

import re

import pytest
import torch

# Shared tests of what only the CPU back end has or promises.
CPU_ONLY = [
    # A GPU plans a sum from the shape of the whole call.
    "test_a_row_depends_on_neither_its_batch_nor_the_threads",
    "test_a_sequence_does_not_depend_on_its_neighbours",
    "test_softmax_of_(many_short_sequences|sequences_shared_by_threads)",
    "test_softmax_that_bypasses_the_caches",
    # A GPU stays in bounds whatever the offsets hold, and so makes no copy of them.
    "test_offsets_changed_by_another_thread",
    # Its accuracy is cuBLAS's.
    "test_a_long_sum_does_not_drift",
    # Tensor cores drop the low bits of a subnormal number.
    r"test_a_bias_gets_a_gradient_of_any_size\[1e-41",
    # The CPU's threads, layouts, instruction sets and NumPy's dtypes.
    "test_the_bits_do_not_depend_on_the_threads",
    "test_narrow_dtypes_save_memory",
    r"test_floating_weights_match_float64\[bfloat16",
    "test_strings",
    "test_padding_of_every_element_size",
    "test_a_result_that_cannot_be_allocated_is_refused",
    # Its calls go through torch's dispatcher, which picks the back end by device and so passes the routing by.
    "test_vmap",
    "dense/test_plan.py",
    "attention/test_memory.py",
    # Tables in other processes, and the parts of the CPU's tables.
    "fork",
    "test_ctrl_c_at_any_moment",
    "test_memory_is_the_rows_and_state",
    "test_groups_hold_each_row_once",
    "test_no_stride_crowds_a_set|test_the_budget_is_hard",
]
TOO_LARGE_TO_EMULATE = [
    "test_spoiled_objects_are_reported",
    "test_more_than_2_to_the_31_elements",
    "attention/test_against_fbgemm.py",
    r"test_a_hold_has_one_version\[disk",  # every full version zeroes a new cache of the default size
    r"test_interleavings.py::.*\[\d*[3-9]\d\]",  # two in five of the seeds
    r"does_not_cross_the_mask\[(1|50|98)-.*16|does_not_cross_the_mask\[(1|50)-",  # one in three, with every dtype
    r"test_attention.py::test_cut_sequences.*\[(dtype0-\w+-full|dtype1-softmax-full|dtype2-silu)",  # five in twelve
    r"test_a_nan_does_not_cross_a_window.*\[(70-45-None-silu|3-20-50-softmax)",  # each mask keeps one activation
]
# Equal bits that a real GPU does not promise.
ONLY_EMULATED = [
    # cuBLAS picks its kernel by the number of rows, and by alignment.
    "test_the_bits_are_those_of_linear|test_the_interaction_has_the_bits|test_other_shapes_pickles_and_graphs",
]


def pytest_addoption(parser):
    parser.addoption("--backend", choices=["cpu", "emulated", "cuda"], default="cpu", help="where the operators run")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: tests what only the CPU back end has or promises")
    config.addinivalue_line("markers", "unrouted: a module that picks its own devices, whatever `--backend` says")
    config.addinivalue_line("markers", "sanitized: `make gpu-check` also runs it under compute-sanitizer")


def pytest_collection_modifyitems(config, items):
    backend = config.getoption("backend")
    if backend != "cpu":
        names = re.compile("|".join(CPU_ONLY + (TOO_LARGE_TO_EMULATE if backend == "emulated" else ONLY_EMULATED)))
        left_out = [item for item in items if item.get_closest_marker("cpu_only") or names.search(item.nodeid)]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def gpu(request):
    """The device of the GPU back end's tensors: the CPU, under emulation, unless `--backend cuda` is given."""
    from hotrow.gpu import device
    from tests.gpu import emulation

    if request.config.getoption("backend") != "cuda":
        emulation.install()
    # torch lets cuBLAS round the parts of a 16-bit sum, unless it is told not to.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    return device.resolve("cuda")


@pytest.fixture(scope="module", autouse=True)
def _chosen_backend(request):
    if request.config.getoption("backend") == "cpu" or request.node.get_closest_marker("unrouted"):
        yield
        return
    from tests.gpu.routing import operators_on, tables_on

    device = request.getfixturevalue("gpu")
    with operators_on(device), tables_on(device), pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.support.MOST_THREAD_COUNTS", 2)
        yield

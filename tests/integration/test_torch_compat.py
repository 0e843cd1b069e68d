"""Each private name of torch still does what hotrow uses it for, and a missing one is named at once."""

import inspect
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.flop_counter import FlopCounterMode

import hotrow as hr
from hotrow import torch_compat
from hotrow.ops import routing
from tests.sharded.ranks import LOOPBACK
from tests.support import jit_trace, run_python


@pytest.mark.parametrize("first_use", ["hr.nn", "hr.softmax(torch.ones(2))"])
def test_a_torch_that_lacks_a_name_is_refused_with_it(first_use):
    code = f"""
        import torch, hotrow as hr
        del torch._C._is_cow_tensor
        try:
            {first_use}
        except ImportError as error:
            print(error)
    """
    assert f"torch {torch.__version__} has no torch._C._is_cow_tensor, which hotrow uses" in run_python(code=code)


def test_the_names_of_fsdp_are_checked_once_it_is_imported(monkeypatch):
    (check := torch_compat.require_private_names.__wrapped__)()
    assert not hasattr(torch.optim.Optimizer.step, "hooked")  # the check changes nothing in torch
    monkeypatch.delattr(FSDPModule, "_get_fsdp_state")
    with pytest.raises(ImportError, match="_get_fsdp_state"):
        check()


def test_versions_count_changes_in_place():
    before = torch_compat.version_of(tensor := torch.zeros(2))
    tensor[:1].add_(1)
    assert torch_compat.version_of(tensor) == before + 1
    with torch.inference_mode():
        assert torch_compat.version_of(torch.zeros(2)) is None


def test_shared_memory_is_noticed():
    halves = list(torch.zeros(4).split(2))
    assert not torch_compat.share_memory_with_others(halves)
    assert torch_compat.share_memory_with_others(halves[:1])


def test_backward_passes_are_numbered_and_have_an_end():
    seen, leaf = [], torch.ones(1, requires_grad=True)

    def during(_):
        torch_compat.after_backward(lambda: seen.append(leaf.grad.item()))
        seen.append(torch_compat.current_backward())

    leaf.register_hook(during)
    for _ in range(2):
        leaf.sum().backward()
    assert (torch_compat.current_backward(), seen[1::2]) == (-1, [1, 2])
    assert 0 <= seen[0] < seen[2]


def test_an_autograd_function_works_without_its_python_layers():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    leaf = torch.ones(1, requires_grad=True)
    (result := torch_compat.native_apply(Double)(leaf)).backward()
    assert (result.item(), leaf.grad.item()) == (2, 2)


def test_modes_are_seen():
    def modes(x):
        seen.append((torch_compat.is_transforming(), torch_compat.is_any_autocast_enabled(torch), routing.route((x,))))
        return x + 1

    seen, x = [], torch.ones(1)
    modes(x)
    torch.vmap(modes)(x)
    torch.autocast("cpu")(modes)(x)
    with FlopCounterMode(display=False):
        modes(x)
    with torch.autograd.forward_ad.dual_level():
        modes(x)
    assert [each[:2] for each in seen[:3]] == [(False, False), (True, False), (False, True)]
    plain, traced = routing.ON_CPU, routing.TRACED
    assert [way for *_, way in seen] == [plain, traced, plain, traced, routing.RECORDED_ON_CPU]


def test_jit_tracing_is_seen():
    seen = []
    jit_trace(lambda x: seen.append(routing.route((x,))) or x + 1, torch.ones(1), check_trace=False)
    assert seen == [routing.TRACED]


def test_a_write_clears_the_mark_on_memory():
    torch_compat.mark_memory(tensor := torch.zeros(2))
    assert torch_compat.is_memory_marked(tensor)
    tensor.data.add_(1)
    assert not torch_compat.is_memory_marked(tensor)


def test_int8_products_are_exact():
    codes = torch.full((32, 32), 127, dtype=torch.int8)
    assert (torch_compat.int8_product(codes, codes) == 32 * 127 * 127).all()


def test_a_function_can_be_kept_out_of_graphs():
    hidden = torch_compat.never_compiled(lambda x: x + torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: hidden(x + 1), backend="eager")(torch.zeros(1)).item() == 1


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_hooks_are_seen(kind, everywhere):
    layer = torch.nn.ReLU()
    assert not torch_compat.has_hooks(layer)
    owner, name = (torch.nn.modules.module, f"module_{kind}") if everywhere else (layer, kind)
    with getattr(owner, f"register_{name}")(print):
        assert torch_compat.has_hooks(layer)
        assert torch_compat.has_forward_hooks(layer) == (kind.startswith("forward") and not everywhere)


def test_torch_still_calls_the_methods_that_the_tables_override():
    model = torch.nn.Sequential(hr.nn.Embeddings([hr.Table("t", 2, 1)]))
    model.load_state_dict(model.state_dict() | {"0.t.weight": torch.ones(2, 1)})
    assert model[0].read_rows("t", [1]).item() == 1
    with pytest.raises(ValueError, match="no back end"):
        model.to("meta")


def test_a_wrapper_and_a_timeout_are_seen(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group("gloo", f"file://{tmp_path}/rendezvous", timedelta(seconds=77), 1, 0)
    try:
        seen, wrapper = [], torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        wrapper.module.register_forward_hook(lambda *_: seen.append(torch_compat.active_ddp_wrapper()))
        wrapper(torch.ones(1))
        assert (seen, torch_compat.active_ddp_wrapper()) == ([wrapper], None)
        assert torch_compat.timeout_of(dist.group.WORLD) == timedelta(seconds=77)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("watcher", ["own hooks", "a wrapper's hooks", "global hooks", "profiler"])
def test_whatever_watches_the_tables_step_sees_it_once(watcher):
    emb, seen = hr.nn.Embeddings([hr.Table("w", 1, 1, init_range=0)], hr.SGD(1)), []
    emb(hr.Batch([0], [0, 1])).sum().backward()

    class Wrapper(type(emb.optimizer)):  # as Lightning's, which is of the optimizer's class and reads its attributes
        def __getattr__(self, name):
            return getattr(emb.optimizer, name)

    wrapper = object.__new__(Wrapper)
    registers = {
        "a wrapper's hooks": [wrapper.register_step_pre_hook, wrapper.register_step_post_hook],
        "own hooks": [emb.optimizer.register_step_pre_hook, emb.optimizer.register_step_post_hook],
        "global hooks": [register_optimizer_step_pre_hook, register_optimizer_step_post_hook],
    }
    if watcher == "profiler":
        with torch.autograd.profiler.profile() as profile:
            emb.optimizer.step()
        assert [event.name for event in profile.function_events].count("Optimizer.step#TableOptimizer.step") == 1
        return
    before, after = (add(lambda *_: seen.append(emb.read_rows("w", [0]).item())) for add in registers[watcher])
    with before, after:
        assert emb.optimizer.step(lambda: 7) == 7
    assert seen == [0, -1]


def test_a_step_hook_gets_the_closure_as_torchs_own_optimizers_give_it():
    def calls_seen(optimizer):
        seen = []
        optimizer.register_step_pre_hook(lambda _, args, kwargs: seen.append((args[1:], kwargs)))
        optimizer.step(float)
        optimizer.step(closure=float)
        optimizer.step(None)
        return seen, list(inspect.signature(optimizer.step).parameters)

    emb = hr.nn.Embeddings([hr.Table("w", 1, 1)], hr.SGD(1))
    assert calls_seen(emb.optimizer) == calls_seen(torch.optim.SGD([torch.zeros(1, requires_grad=True)]))

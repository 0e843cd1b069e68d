"""`hr.optimize(model, tables=...)`, against the modules that it replaces."""

import contextlib
import copy
import gc
import io
import operator
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hotrow as hr

PLACEMENTS = pytest.mark.parametrize("cache_bytes", [None, 500])


def twins(model, **options):
    return model, hr.optimize(copy.deepcopy(model), tables=hr.SGD(0.5), **options)


def step(model, output):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    if hr.nn.tables_of(model):
        hr.nn.attach_tables(optimizer, model)
    (output * torch.linspace(-1, 1, output.numel()).view(output.shape)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return [output.detach(), *(parameter.detach().clone() for parameter in model.parameters())]


def assert_alike(models, call):
    theirs, ours = (step(model, call(model)) for model in models)
    torch.testing.assert_close(ours, theirs)


@given(
    st.lists(st.integers(0, 3), max_size=3), st.sampled_from([None, 0, -1]), st.sampled_from([torch.int32, torch.int64])
)
def test_ids_of_any_shape(shape, padding_idx, dtype):
    module = nn.Embedding(4, 3, padding_idx)
    nn.init.normal_(module.weight)  # the padding row too, which is read and not trained
    ids = torch.randint(4, shape, dtype=dtype)
    assert_alike(twins(module), lambda module: module(ids.mT if ids.ndim > 1 else ids))


@pytest.mark.parametrize("form", ["offsets", "last offset", "two axes", "compiled"])
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("max", False)])
@pytest.mark.parametrize("padding_idx", [None, 2])
def test_bags(mode, weighted, padding_idx, form):
    bag = nn.EmbeddingBag(6, 3, mode=mode, padding_idx=padding_idx, include_last_offset=form == "last offset")
    ids, offsets = torch.tensor([2, 2, 1, 5, 1, 2]), torch.tensor([0, 2, 2, 6][: 3 + bag.include_last_offset])
    arguments, weights = (ids.view(3, 2), None) if form == "two axes" else (ids, offsets), []

    def call(bag):
        weights.append(torch.linspace(1, 2, 6).view(arguments[0].shape).requires_grad_() if weighted else None)
        traced = form == "compiled" and hasattr(bag, "tables")
        return (torch.compile(bag, backend="aot_eager", fullgraph=True) if traced else bag)(*arguments, weights[-1])

    assert_alike(twins(bag), call)
    torch.compiler.reset()
    if weighted:
        torch.testing.assert_close(weights[1].grad, weights[0].grad)


@pytest.mark.parametrize("id", [-1, -2, 4])
def test_a_bad_id_raises_as_in_torch(id):
    for module in twins(nn.Embedding(4, 3)):
        with pytest.raises(IndexError):
            module(torch.tensor([1, id]))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.item, self.seen, self.user = nn.Embedding(5, 4), nn.EmbeddingBag(5, 4), nn.Embedding(3, 4)
        self.frozen = nn.Embedding.from_pretrained(torch.randn(5, 4))
        self.seen.weight = self.item.weight

    def forward(self, ids):
        return self.item(ids[:, 0]) * self.seen(ids) + self.frozen(ids[:, 1]) + self.user(ids[:, 0] % 3)


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


IDS = torch.tensor([[0, 4], [3, 4], [3, 1]])
READS = {
    "modules": lambda model: model(IDS),
    "scores": lambda model: model(IDS) @ model.item.weight.T,
    "linear": lambda model: nn.functional.linear(model(IDS), model.item.weight[1:]),
    "indexed": lambda model: model.user.weight[IDS % 3] * model.item.weight.size(0) / len(model.user.weight),
    "added in place": lambda model: operator.iadd(model(IDS), model.user.weight),
    "copied": lambda model: torch.zeros(3, 4).copy_(model.user.weight) * model(IDS),
    "into out": lambda model: model(IDS) * torch.mul(model.frozen.weight, 2, out=torch.zeros(5, 4))[:3],
    "sizes": lambda model: model(IDS) * model.user.weight.nbytes * model.user.weight.is_same_size(model(IDS)),
    "by name": lambda model: model(IDS) * torch.ones_like(input=model.user.weight).sum(),
    "custom function": lambda model: model(IDS) * Doubled.apply(model.user.weight[:]),
    "constructed": lambda model: model(IDS) * torch.tensor(model.user.weight) * torch.tensor(model.user.weight.data),
    "converted": lambda model: model(IDS) * torch.as_tensor(model.frozen.weight, dtype=torch.float64)[:3].float(),
    "detached": lambda model: model(IDS) * model.item.weight.detach().mean(0) * model.user.weight.data[1],
}


@PLACEMENTS
@pytest.mark.parametrize("read", READS)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_tied_and_frozen_weights_and_reading_them(cache_bytes, read):
    models = twins(Tied(), cache_bytes=cache_bytes)
    for _ in range(2):
        assert_alike(models, READS[read])
    (tables,) = hr.nn.tables_of(models[1])
    assert [table.name for table in tables.tables] == ["item", "user", "frozen"]
    assert [(name, p.shape) for name, p in models[1].named_parameters()] == [
        (n, p.shape) for n, p in models[0].named_parameters()
    ]


def test_a_gradient_that_would_pass_the_tables_by_is_refused():
    with pytest.raises(RuntimeError, match="invalid gradient"):
        Doubled.apply(twins(nn.Embedding(4, 3))[1].weight).sum().backward()
    with pytest.raises(RuntimeError, match="invalid gradient"):
        torch.as_tensor(twins(nn.Embedding(4, 3))[1].weight, dtype=torch.float64).sum().backward()


def test_an_optimizer_that_copies_its_parameters_reads_no_rows():
    class Remembering(torch.optim.SGD):
        def step(self):
            self.copies = [parameter.detach().clone() for parameter in self.param_groups[0]["params"]]

    tables = hr.nn.Embeddings([hr.Table("t", 2**40, 4)], hr.SGD(0.1), cache_bytes=2**20)
    (optimizer := Remembering(tables.parameters())).step()
    assert [copy.numel() for copy in optimizer.copies] == [1]


@pytest.mark.parametrize(
    "use",
    [lambda model: model(IDS), lambda model: model.weight, lambda model: torch.compile(model, backend="eager")(IDS)],
    ids=["lookup", "weight", "compiled"],
)
def test_freezing_the_shared_tables_alone_is_refused(use):
    (tables,) = hr.nn.tables_of(model := twins(nn.Embedding(5, 3))[1])
    for parameter in tables.parameters():
        parameter.requires_grad = False
    with pytest.raises(RuntimeError, match="freeze the model"):
        use(model).sum().backward()
    assert model.weight.grad is None
    tables.requires_grad_(True)
    use(model).sum().backward()
    assert model.weight.grad is not None


@pytest.mark.parametrize("order", [1, -1])
def test_a_model_that_holds_its_shared_tables_freezes_and_thaws(order):
    (tables,) = hr.nn.tables_of(stand_in := twins(nn.Embedding(5, 3))[1])
    nn.ModuleList([tables, stand_in][::order]).requires_grad_(False)
    assert not stand_in(IDS).requires_grad
    stand_in.requires_grad_(True)(IDS).sum().backward()
    assert stand_in.weight.grad is not None


def test_options_that_are_set_later_apply_or_are_refused():
    for module in (models := twins(nn.Embedding(5, 3))):
        module.padding_idx = -1
    assert_alike(models, lambda module: module(IDS))
    for name in "max_norm", "scale_grad_by_freq":
        with pytest.raises(RuntimeError, match=name):
            setattr(models[1], name, 1)


def test_all_tables_take_one_update_a_step(monkeypatch):
    model, calls = twins(Tied())[1], []
    monkeypatch.setattr(hr.cpu, "update_rows", lambda query, *_: calls.append(query.features[:, 0].tolist()))
    step(model, model(IDS))
    assert calls == [[0, 0, 1]]  # the first table is looked up twice


def test_a_write_to_a_copy_of_stored_rows_is_refused():
    module = twins(nn.Embedding(4, 3), cache_bytes=500)[1]
    with pytest.raises(RuntimeError, match="write_rows"):
        module.weight.data[0].zero_()
    with pytest.raises(RuntimeError, match="write_rows"):
        module.weight.data[torch.tensor(0)].zero_()
    with pytest.raises(RuntimeError, match="write_rows"):
        torch.neg(torch.ones(3), out=module.weight.data[0])
    with pytest.raises(RuntimeError, match="write_rows"):
        nn.functional.relu(module.weight.data[0], inplace=True)
    with pytest.raises(ValueError, match="read-only"):
        module.weight.detach().numpy()[0] = 0
    module.weight.data[0] = 0
    assert not module(torch.tensor(0)).any()


@PLACEMENTS
def test_tensors_like_the_weight_have_its_shape(cache_bytes):
    results = []
    for module in twins(nn.Embedding(40, 3), cache_bytes=cache_bytes):
        torch.manual_seed(0)
        with torch.no_grad():
            nn.init.trunc_normal_(module.weight, a=-1, b=1).add_(torch.randn_like(module.weight))
        results.append(module(torch.arange(40)))
    torch.testing.assert_close(*results)
    huge = hr.optimize(nn.Embedding(2**40, 3, device="meta"), tables=hr.SGD(1), cache_bytes=500)
    assert hr.nn.attach_tables(torch.optim.Adagrad(huge.parameters()), huge).state == {}
    with pytest.raises(RuntimeError, match="read-only"):
        torch.ones_like(huge.weight)[torch.tensor([0])] = 0


def test_a_compiled_model_may_use_the_weight_and_its_optimizer_be_compiled():
    class Scores(nn.Module):
        def __init__(self):
            super().__init__()
            self.items, self.gain = nn.Embedding(5, 4), nn.Parameter(torch.ones(()))

        def forward(self, ids):
            return self.gain * self.items(ids) @ self.items.weight.T / self.items.weight.shape[1]

    assert_alike(models := twins(Scores()), lambda model: torch.compile(model, backend="eager")(IDS))
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        optimizer = hr.nn.attach_tables(optimizer, model) if hr.nn.tables_of(model) else optimizer
        model(IDS).sum().backward()
        torch.compile(lambda optimizer=optimizer: optimizer.step(), backend="eager")()
    torch.testing.assert_close(*(model(IDS) for model in models))
    torch.compiler.reset()


def test_the_parts_of_a_model_can_be_attached_one_by_one():
    model = hr.optimize(nn.Sequential(nn.Embedding(4, 3), nn.Embedding(4, 3)), tables=hr.SGD(1))
    optimizer, before = torch.optim.SGD([torch.zeros(1)]), [each.weight.detach().clone() for each in model]
    for each in *model, model[0]:
        hr.nn.attach_tables(optimizer, each)
    sum(each(torch.arange(4)).sum() for each in model).backward()
    optimizer.step()
    torch.testing.assert_close([each.weight.detach() + 1 for each in model], before)


def test_a_step_that_raises_keeps_no_tables_open(tmp_path):
    def fail():
        model = hr.optimize(nn.Embedding(4, 3, device="meta"), tables=hr.SGD(1), path=tmp_path)
        with contextlib.suppress(ZeroDivisionError):
            hr.nn.attach_tables(torch.optim.SGD(model.parameters()), model).step(lambda: 1 / 0)

    fail()
    gc.collect()
    with hr.Embeddings.open(tmp_path) as tables:
        assert not tables.read_only


def test_max_pooling_remembers_its_winners():
    models = twins(nn.EmbeddingBag(2, 1, mode="max", _weight=torch.tensor([[1.0], [0.0]])))
    outputs = [model(torch.tensor([[0, 1]])) for model in models]
    for model in models:
        model.weight.data.neg_()
    torch.testing.assert_close(*(step(model, output) for model, output in zip(models, outputs, strict=True)))


def test_a_head_tied_to_a_table():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    models = [each.to("cpu") for each in twins(model)]
    assert_alike(models, lambda model: model(IDS))
    assert hr.nn.tables_of(models[1])
    with pytest.warns(UserWarning, match="left the module '0' to torch: its weight is tied to '1'"):
        assert not hr.nn.tables_of(twins(model, cache_bytes=500)[1])


def with_additions(module):
    module.gain, module.head = nn.Parameter(torch.rand(3)), nn.Linear(3, 1)
    module.register_buffer("counts", torch.rand(4))
    return module


@pytest.mark.parametrize(
    "make",
    [
        lambda: hr.optimize(with_additions(nn.Embedding(4, 3)), tables=hr.SGD(1)),
        lambda: with_additions(hr.nn.Embeddings([hr.Table("t", 4, 3)], hr.SGD(1), cache_bytes=500)),
    ],
    ids=["stand-in", "module"],
)
def test_what_a_user_adds_to_the_module_is_saved_loaded_zeroed_and_converted(make):
    def additions(module):
        return [module.gain, module.head.weight, module.counts]

    saved, module = make(), make()
    state = saved.state_dict()
    module.load_state_dict(state)
    torch.testing.assert_close(additions(module), additions(saved), rtol=0, atol=0)
    assert len(hr.nn.table_parameters(module)) == 1
    del state["counts"]
    assert module.load_state_dict(state | {"odd": torch.zeros(1)}, strict=False) == (["counts"], ["odd"])
    module.head(module.gain).backward()
    module.zero_grad()
    assert module.gain.grad is module.head.weight.grad is None
    torch.testing.assert_close(additions(module.half()), [each.half() for each in additions(saved)], rtol=0, atol=0)


def test_a_weight_of_another_width_may_be_put_in_first():
    (module := nn.Embedding(4, 3)).weight = nn.Parameter(torch.rand(5, 2))
    assert_alike(twins(module), lambda module: module(IDS))


@pytest.mark.parametrize(
    "norm",
    [
        *(partial(torch.linalg.norm, ord=order) for order in (None, "fro", "nuc", 1, 2, torch.inf)),
        *(partial(torch.norm, p=order) for order in ("fro", "nuc", 0, 1, 2, torch.inf)),
        lambda grad: nn.utils.get_total_norm([grad], 0.5),
        lambda grad: nn.utils.get_total_norm([grad], -torch.inf),
        lambda grad: (torch.linalg.vector_norm(grad, out=(out := torch.zeros(()))), out),
    ],
)
def test_every_norm_of_the_gradient(norm):
    models, grad = twins(nn.Embedding(5, 3)), torch.randn(3, 2, 3)
    for model in models:
        model(IDS).backward(grad)
    torch.testing.assert_close(*(norm(model.weight.grad) for model in models))


class Scaled(nn.Embedding):
    pass


def hooked(register):
    register((module := nn.Embedding(4, 2)).weight, print)
    return module


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (nn.Embedding(4, 2, max_norm=1), "max_norm"),
        (nn.EmbeddingBag(4, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (nn.Embedding(4, 2, dtype=torch.float64), "float64"),
        (Scaled(4, 2), "Scaled"),
        (hooked(torch.Tensor.register_hook), "has a hook"),
        (hooked(torch.Tensor.register_post_accumulate_grad_hook), "has a hook"),
        (nn.utils.parametrizations.weight_norm(nn.Embedding(4, 2)), "Parametrized"),
    ],
)
def test_what_cannot_be_reproduced_is_left_and_reported(module, reason):
    model = nn.ModuleDict({"odd": module, "plain": nn.Embedding(4, 2)})
    with pytest.warns(UserWarning, match=f"left the module 'odd' to torch: .*{reason}"):
        hr.optimize(model, tables=hr.SGD(1))
    assert hr.nn.table_parameters(model) == {model["plain"].weight}


@PLACEMENTS
def test_checkpoints_go_both_ways(cache_bytes):
    theirs, ours = Tied(), twins(Tied(), cache_bytes=cache_bytes)[1]
    ours.load_state_dict(theirs.state_dict())
    assert_alike((theirs, ours), READS["modules"])
    plain = Tied()
    assert not plain.load_state_dict(ours.state_dict(), strict=False).missing_keys
    torch.testing.assert_close(plain.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_results_have_the_dtype_of_the_module(dtype):
    for theirs, ours in twins(nn.Embedding(4, 3, dtype=dtype)), (each.to(dtype) for each in twins(nn.Embedding(4, 3))):
        assert ours.weight.dtype == dtype
        torch.testing.assert_close(ours(IDS % 4), theirs(IDS % 4), rtol=0, atol=0)


def test_a_pickled_model_trains_on():
    theirs, ours = twins(Tied())
    torch.save(ours, file := io.BytesIO())
    assert_alike((theirs, torch.load(io.BytesIO(file.getvalue()), weights_only=False)), READS["modules"])


def on_meta(path):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(2**40, 4, padding_idx=0), nn.Linear(4, 1))
    hr.optimize(model, tables=hr.Adagrad(0.5), path=path).to_empty(device="cpu")
    for module in model:
        module.reset_parameters()
    return model


def test_a_model_from_the_meta_device_has_tables_that_were_never_in_memory(tmp_path):
    model, other, ids = on_meta(tmp_path / "a"), on_meta(tmp_path / "b"), torch.tensor([0, 2**39, 5, 6])
    first = model[0](ids).detach()
    assert not first[0].any() and 0 < first[1:].abs().max() <= 0.01
    for each, trained in (model, ids[:3]), (other, ids[2:]):
        optimizer = hr.nn.attach_tables(torch.optim.SGD(each.parameters(), lr=0.1), each)
        each(trained).sum().backward()
        optimizer.step()
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(ids), model(ids))
    assert (other[0](ids) != first).any(1).tolist() == [False, True, True, False]


def test_a_used_path_keeps_its_training(tmp_path):
    def make():
        return hr.optimize(nn.Embedding(4, 3), tables=hr.SGD(0.5), path=tmp_path)

    early = (model := make()).state_dict()
    trained = step(model, model(IDS % 4))[1]
    model.load_state_dict(early)
    with pytest.raises(OSError, match=r"tables_of\(model\)"):
        make()
    del model
    with pytest.warns(UserWarning, match="resume from"):
        assert torch.equal(make().weight, trained)

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode

import hotrow as hr
from tests.support import assert_near, assert_same_bits


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 40), nn.ReLU(), nn.LayerNorm(40), nn.Linear(40, 30, bias=False), nn.GELU(), nn.RMSNorm(30),
        nn.Linear(30, 20), nn.GELU("tanh"), nn.Sequential(nn.Linear(20, 3), nn.Sigmoid()),
    )  # fmt: skip


X = torch.linspace(-9, 9, 40).sin().view(5, 8)


class Calls(TorchDispatchMode):
    """Notes the activation of each linear layer that hotrow computes."""

    def __init__(self):
        super().__init__()
        self.activations = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.namespace == "hotrow" and "linear" in function.name():
            self.activations.append(arguments[-1])
        return function(*arguments, **(options or {}))


def test_it_keeps_parameters_keys_values_and_gradients():
    reference, model = mlp(), mlp()
    parameters = list(model.parameters())
    assert hr.optimize(model) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == list(reference.state_dict())
    with Calls() as calls:
        model(X)
    assert calls.activations == ["relu", "gelu", None, "sigmoid"]
    assert (type(model[2]), type(model[5])) == (hr.nn.LayerNorm, hr.nn.RMSNorm)
    results = [hr.optimize(model)(X), reference.double()(X.double())]
    assert_near(*results)
    sum(result.square().sum() for result in results).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad)


def hooked_afterwards(model):
    model[0].register_forward_hook(lambda layer, inputs, output: -output)
    model[4].register_forward_pre_hook(lambda layer, inputs: inputs[0] + 1)
    return model(X)


def hooked_globally(model):
    with nn.modules.module.register_module_forward_hook(lambda layer, inputs, output: -output):
        return model(X)


def edited(model):
    model[1] = nn.Tanh()
    model[-1].pop(1)
    return model(X)


def pruned(model):
    prune.l1_unstructured(model[0], "weight", 0.5)
    return model(X)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "use",
    [lambda model: model[:4](X), lambda model: model[0](X), hooked_afterwards, hooked_globally, edited, pruned],
)
def test_fusing_cannot_be_seen(use, inference):
    assert_near(use(hr.optimize(mlp(), inference=inference)), use(mlp()))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("inference", [False, True])
def test_it_leaves_alone_what_it_cannot_reproduce(inference):
    shared, hooked, patched = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
    hooked.register_forward_hook(lambda layer, inputs, output: -output)
    patched.forward = torch.sin
    layers = [shared, nn.ReLU(), shared, hooked, nn.ReLU(), Doubled(8, 8), nn.ReLU(), patched, nn.SiLU()]
    layers += [parametrizations.weight_norm(nn.Linear(8, 8)), prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0))
    expected = model(X)
    assert_near(hr.optimize(model, inference=inference)(X), expected)
    assert type(hr.optimize(nn.Linear(3, 3).double(), inference=inference)) is nn.Linear


@pytest.mark.parametrize("dtype", [None, "bfloat16", torch.int8])
def test_inference_serves_from_packed_weights(dtype):
    layer = hr.optimize(nn.Linear(8, 20), inference=True, dtype=dtype)
    packed = layer.packed_weight()
    assert_same_bits(layer(X), hr.linear(X, hr.pack_weight(layer.weight.clone(), dtype or "float32"), layer.bias))
    layer.state_dict()
    with torch.inference_mode():
        layer(X)
    assert layer.packed_weight() is packed


def in_inference_mode(layer, new):
    with torch.inference_mode():
        layer.weight.copy_(new)
        layer(X)


CHANGES = {
    "load": lambda layer, new: layer.load_state_dict({"weight": new}),
    "assign": lambda layer, new: layer.load_state_dict({"weight": new}, assign=True),
    "in place": lambda layer, new: layer.weight.copy_(new),
    "through data": lambda layer, new: layer.weight.data.copy_(new),
    "through numpy": lambda layer, new: layer.weight.numpy().__setitem__(..., new.numpy()),
    "new data": lambda layer, new: setattr(layer.weight, "data", torch._lazy_clone(new)),
    "in inference mode": in_inference_mode,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_weight_takes_effect(change):
    layer = hr.optimize(nn.Linear(8, 20, bias=False), inference=True)
    for _ in range(2):
        new = torch.randn(20, 8)
        change(layer, new.clone())
        assert_near(layer(X), X.double() @ new.double().T)


def test_tied_layers_both_follow_their_weight():
    first, second = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
    second.weight = first.weight
    model = hr.optimize(nn.Sequential(first, second), inference=True)
    first.weight.data.copy_(2 * torch.eye(8))
    assert_same_bits(model(X), 4 * X)


def test_tensors_that_share_a_weights_memory_go_on_sharing_it():
    whole, part = nn.Linear(8, 8, bias=False), nn.Linear(8, 4, bias=False)
    part.weight = nn.Parameter(whole.weight.detach()[4:])
    state = whole.state_dict()
    hr.optimize(nn.ModuleList([whole, part]), inference=True)
    for factor in 2, 3:
        state["weight"].copy_(factor * torch.eye(8))
        assert_same_bits([whole(X), part(X)], [factor * X, factor * X[:, 4:]])


def test_a_weight_in_shared_memory_follows_other_writers():
    layer = nn.Linear(8, 8, bias=False).share_memory()
    outside = layer.weight.detach().numpy()
    hr.optimize(layer, inference=True)(X)
    outside[:] = 2 * torch.eye(8).numpy()
    assert_same_bits(layer(X), 2 * X)


def test_a_packed_model_trains_once_it_is_thawed():
    models = [hr.optimize(mlp(), inference=True, dtype="int8").requires_grad_(), mlp().double()]
    for model in models:
        model(X.to(model[0].weight.dtype)).square().sum().backward()
    assert_near(*(model[0].weight.grad for model in models))


def test_a_packed_layer_follows_autocast_and_casts():
    layer = hr.optimize(nn.Linear(8, 20, bias=False), inference=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(layer(X), X.bfloat16().double() @ layer.weight.double().T)
        assert layer(X).dtype is torch.bfloat16
    assert_near(layer.half()(X.half()), X.half().double() @ layer.weight.double().T)


def test_copies_are_independent_and_it_compiles():
    model = hr.optimize(mlp(), inference=True)
    expected = model(X)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert_near(torch.compile(model, fullgraph=True, backend="eager")(X), expected)
    model[0].weight.zero_()
    for other in copies:
        assert_same_bits(other(X), expected)


@pytest.mark.parametrize(
    ("options", "message"), [({"dtype": "int8"}, "needs inference"), ({"dtype": "int3"}, "one of")]
)
def test_a_refused_call_changes_nothing(options, message):
    model = mlp()
    with pytest.raises(ValueError, match=message):
        hr.optimize(model, **options)
    assert type(model[0]) is nn.Linear


def nested(layout):
    return torch.nested.nested_tensor([X[:2], X[2:]], layout=layout)


OTHER_INPUTS = {
    "float64": lambda model: model.double()(X.double()),
    "sparse": lambda model: model(X.relu().to_sparse()),
    "nested": lambda model: torch.cat(model[:5](nested(torch.strided)).unbind()),
    "jagged": lambda model: model(nested(torch.jagged)).values(),
    "meta": lambda model: torch.tensor(model.to("meta")(X.to("meta")).shape).float(),
    "fx": lambda model: torch.fx.symbolic_trace(model)(X),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("use", OTHER_INPUTS.values(), ids=OTHER_INPUTS)
def test_inputs_that_only_torch_takes_still_work(use, inference):
    assert_near(use(hr.optimize(mlp(), inference=inference)), use(mlp()))


@pytest.mark.parametrize("features", [0, 1, 5])
def test_torchrecs_interaction(features):
    theirs = pytest.importorskip("torchrec.models.dlrm").InteractionArch(features)
    ours = hr.optimize(copy.deepcopy(theirs))
    assert type(ours) is not type(theirs)
    inputs, results = [torch.randn(shape, requires_grad=True) for shape in ((3, 4), (3, features, 4))], []
    for layer in ours, theirs:
        output = layer(*inputs)
        results.append([output, torch.autograd.grad(output.sin().sum(), inputs, materialize_grads=True)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("autocasts", [False, True])
def test_torchrecs_interaction_has_its_dtype_for_mixed_inputs(autocasts):
    theirs = pytest.importorskip("torchrec.models.dlrm").InteractionArch(5)
    ours, inputs = hr.optimize(copy.deepcopy(theirs)), (torch.rand(3, 4).bfloat16(), torch.rand(3, 5, 4))
    with torch.autocast("cpu", torch.bfloat16, autocasts):
        torch.testing.assert_close(ours(*inputs), theirs(*inputs))


@pytest.mark.parametrize("activation", [torch.relu, torch.nn.SiLU(), torch.tanh])
def test_torchrecs_perceptron(activation):
    pytest.importorskip("torchrec.models.dlrm")
    theirs = pytest.importorskip("torchrec.modules.mlp").Perceptron(5, 3, activation=activation)
    ours = hr.optimize(copy.deepcopy(theirs))
    assert type(ours) is not type(theirs)
    x, results = torch.randn(4, 5, requires_grad=True), []
    for layer in ours, theirs:
        output = layer(x)
        results.append([output, torch.autograd.grad(output.sin().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("order", [["a", "b"], ["b", "a"]])
def test_torchrecs_sparse_features_keep_their_order(order):
    dlrm, torchrec = pytest.importorskip("torchrec.models.dlrm"), pytest.importorskip("torchrec")
    configs = [torchrec.EmbeddingBagConfig(9, 4, name, feature_names=[name]) for name in "ab"]
    theirs = dlrm.SparseArch(torchrec.EmbeddingBagCollection(configs))
    theirs.sparse_feature_names[:] = order
    ours = hr.optimize(copy.deepcopy(theirs))
    assert type(ours) is not type(theirs)
    ids = torchrec.KeyedJaggedTensor(["a", "b"], torch.arange(6), lengths=torch.tensor([1, 0, 2, 3]))
    torch.testing.assert_close(ours(ids), theirs(ids), rtol=0, atol=0)

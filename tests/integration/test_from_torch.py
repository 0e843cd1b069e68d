"""Taking over torch's and TorchRec's tables, and reading TorchRec's batches."""

import pytest
import torch
from torch import nn

import hotrow as hr
from tests.integration.keyed import StandIn, needs_torchrec
from tests.support import assert_near, assert_same_bits

IDS, OFFSETS = torch.tensor([3, 0, 3, 7, 1]), torch.tensor([0, 2, 2, 5])


@pytest.mark.parametrize("options", [{}, {"cache_bytes": 1 << 20}])
def test_the_tables_train_as_the_modules_do(options):
    theirs = nn.ModuleDict({"sum": nn.EmbeddingBag(9, 5, mode="sum"), "mean": nn.EmbeddingBag(8, 3)})
    theirs.update(
        {"each": nn.Embedding(8, 3), "frozen": nn.Embedding.from_pretrained(torch.randn(8, 2), padding_idx=0)}
    )
    theirs["each"].weight = theirs["mean"].weight
    ours = hr.nn.Embeddings.from_torch(theirs, hr.SGD(0.5), **options)
    assert [(table.name, table.trainable) for table in ours.tables] == [
        ("sum", True),
        ("mean", True),
        ("frozen", False),
    ]
    for _ in range(2):
        named = ours.lookup_features(hr.Batch.from_dict(dict.fromkeys(theirs, (IDS, OFFSETS))))
        for name, module in theirs.items():
            pooled = isinstance(module, nn.EmbeddingBag)
            pair = (named[name], module(IDS, OFFSETS[:-1])) if pooled else (named[name][0], module(IDS))
            assert_near(*pair)
            if name != "frozen":
                sum(output.sin().sum() for output in pair).backward(retain_graph=True)
        ours.optimizer.step()
        torch.optim.SGD(theirs.parameters(), 0.5).step()
        theirs.zero_grad()


def test_one_module_keeps_its_dtype_and_bits():
    module = nn.Embedding(50, 7, dtype=torch.bfloat16)
    assert_same_bits(hr.nn.Embeddings.from_torch(module).state_dict()["0.weight"], module.weight)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def hooked():
    module = nn.Embedding(4, 2)
    module.register_forward_hook(lambda *_: None)
    return module


def with_masked_gradient():
    module = nn.Embedding(4, 2)
    module.weight.register_hook(torch.tril)
    return module


@pytest.mark.parametrize(
    ("module", "error", "cause"),
    [
        (nn.Embedding(4, 2, max_norm=1), ValueError, "max_norm"),
        (nn.Embedding(4, 2, scale_grad_by_freq=True), ValueError, "scale_grad_by_freq"),
        (nn.Embedding(4, 2, padding_idx=0), ValueError, "the id -1"),
        (nn.EmbeddingBag(4, 2, padding_idx=0).requires_grad_(False), ValueError, "the id -1"),
        (nn.Embedding(4, 2, device="meta"), ValueError, "meta"),
        (nn.utils.parametrizations.weight_norm(nn.Embedding(4, 2)), ValueError, "plain Parameter"),
        (Scaled(4, 2), ValueError, "its own forward"),
        (hooked(), ValueError, "hook"),
        (with_masked_gradient(), ValueError, "its weight has a hook"),
        (nn.Embedding(4, 2).double(), TypeError, "float64"),
        (nn.Linear(4, 2), TypeError, "Linear"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(module, error, cause, tmp_path):
    with pytest.raises(error, match=f"module 'it'.*{cause}"):
        hr.nn.Embeddings.from_torch({"it": module}, path=tmp_path / "tables")
    assert not (tmp_path / "tables").exists()


def test_a_store_is_never_overwritten(tmp_path):
    first = nn.Embedding(4, 2)
    hr.nn.Embeddings.from_torch(first, path=tmp_path).close()
    with pytest.raises(FileExistsError):
        hr.nn.Embeddings.from_torch(nn.Embedding(4, 2), path=tmp_path)
    with hr.nn.Embeddings.open(tmp_path) as emb:
        assert_same_bits(emb.rows(0), first.weight)


@pytest.fixture(params=["stand-in", pytest.param("torchrec", marks=needs_torchrec)])
def keyed(request):
    if request.param == "stand-in":
        return StandIn
    from torchrec import KeyedJaggedTensor

    return lambda keys, values, lengths, **options: KeyedJaggedTensor(keys, values, lengths=lengths, **options)


@pytest.mark.parametrize("pooling", ["mean", None])
def test_a_keyed_jagged_tensor_does_what_its_batch_does(keyed, pooling):
    weights = torch.tensor([1.0, 2, 3, 4, 5])
    given = keyed(
        ["b", "other", "a"], torch.tensor([3, 0, 999, 7, 1]), torch.tensor([2, 0, 0, 1, 1, 1]), weights=weights
    )
    batch = hr.Batch(torch.tensor([7, 1, 3, 0]), [0, 1, 2, 4, 4], weights[[3, 4, 0, 1]])
    results = []
    for each in given, batch:
        emb = hr.Embeddings([hr.Table("t", 8, 3, pooling, ["a", "b"])], hr.SGD(1), cache_bytes=1 << 20)
        for item in emb.pipeline([each]):
            emb.update(item, output := emb.lookup(item))
        emb.prefetch(each)
        results.append((output, emb.lookup(each), emb.lookup_features(each)["b"]))
        assert emb.stats().locked_lines == 0
    assert_same_bits(*results)


def test_a_keyed_jagged_tensor_that_changed_is_read_again(keyed):
    emb, given = hr.nn.Embeddings([hr.Table("a", 8, 3)]), keyed(["a"], torch.tensor([1]), torch.tensor([1]))
    emb(given)
    given.values().numpy()[0] = 5
    assert_same_bits(emb(given), emb.read_rows("a", [5]))


def test_strides_may_differ_by_key(keyed):
    emb = hr.nn.Embeddings([hr.Table("t", 8, 3, features=["a", "b"])])
    arguments, strides = (["a", "b"], IDS, OFFSETS.diff()), {"stride_per_key_per_rank": [[2], [1]]}
    expected = emb.lookup_features(hr.Batch.from_dict({"a": [[3, 0], []], "b": [[3, 7, 1]]}))
    assert_same_bits([*emb.lookup_features(keyed(*arguments, **strides)).values()], [*expected.values()])
    with pytest.raises(ValueError, match="inverse_indices"):
        emb.lookup_features(keyed(*arguments, **strides, inverse_indices=(["a", "b"], torch.tensor([[0, 1], [0, 0]]))))
    with pytest.raises(ValueError, match="add up to 2"):
        emb(StandIn(*arguments))


@needs_torchrec
def test_an_embedding_bag_collection_is_taken_over():
    import torchrec

    configs = [
        torchrec.EmbeddingBagConfig(8, 4, "item", feature_names=["seen", "bought"], pooling=torchrec.PoolingType.MEAN),
        torchrec.EmbeddingBagConfig(9, 8, "users", feature_names=["user"]),
    ]
    theirs = torchrec.EmbeddingBagCollection(configs)
    ours = hr.nn.Embeddings.from_torch(theirs.embedding_bags, features={c.name: c.feature_names for c in configs})
    given = torchrec.KeyedJaggedTensor(["user", "bought", "seen"], IDS, lengths=torch.tensor([1, 0, 2, 0, 1, 1]))
    assert_near(ours(given), theirs(given).values())
    assert_same_bits(torch.compile(ours, backend="eager", fullgraph=True, dynamic=True)(given), ours(given))

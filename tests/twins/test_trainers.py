"""Real trainers, on a model with torch's bags and on the same model after the two lines."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hotrow as hr
from tests.sharded.ranks import Ranks
from tests.store.support import directory_bytes
from tests.twins.sides import Ours, Torch, ids_at, loss_at

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def assert_twins(sides, models):
    theirs, ours = ([side.rows(model), list(model[1].parameters())] for side, model in zip(sides, models, strict=True))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


def fit(model, optimizer, directory, epochs, resume=None, **options):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, step):
            return loss_at(self.model, step)

        def configure_optimizers(self):
            return [made := optimizer(self.model)], [torch.optim.lr_scheduler.StepLR(made, 1, 0.9)]

    saver = lightning.pytorch.callbacks.ModelCheckpoint(directory, save_top_k=1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    lightning.Trainer(max_epochs=epochs, callbacks=[saver], **quiet, **options).fit(
        Task(), list(range(4)), ckpt_path=resume
    )
    return saver.best_model_path


@pytest.mark.parametrize(("form", "algorithm"), [("stand-ins", "norm"), ("module", "value")])
def test_lightning_clips_accumulates_schedules_and_resumes(tmp_path, form, algorithm):
    options = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm, "accumulate_grad_batches": 2}
    theirs, first, second = Torch(), Ours(form, "memory", tmp_path), Ours(form, "disk", tmp_path)
    fit(expected := theirs.model(), theirs.optimizer, tmp_path / "theirs", 3, **options)
    saved = fit(first.model(), first.optimizer, tmp_path / "first", 2, **options)
    fit(resumed := second.model(seed=1), second.optimizer, tmp_path / "second", 3, saved, **options)
    assert_twins((theirs, second), (expected, resumed))


def test_twenty_epochs_under_lightning_take_bounded_space(tmp_path):
    class EveryRow(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(2048, 128)

        def forward(self, ids):
            return self.table(torch.arange(2048))

    model = nn.Sequential(EveryRow(), nn.Linear(128, 1))
    hr.optimize(model, tables=hr.SGD(0.1), path=tmp_path / "tables", cache_bytes=1 << 18)
    saved = fit(model, Ours(None, None, None).optimizer, tmp_path / "files", 20, limit_train_batches=1)
    rows = 2048 * 128 * 4
    assert rows < os.path.getsize(saved) == directory_bytes(tmp_path / "files") < 1.1 * rows
    assert directory_bytes(tmp_path / "tables") < 4 * rows + (1 << 20)  # the current rows, and the last commit


class WithLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, labels):
        return {"loss": loss_at(self.model, int(labels))}


def train_in_hugging_face(side, model, directory, resume=None, attached=True):
    transformers = pytest.importorskip("transformers")
    settings = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 1, "max_grad_norm": 0.05}
    arguments = transformers.TrainingArguments(directory, use_cpu=True, disable_tqdm=True, **settings)
    optimizers = side.optimizer(model) if attached else None, None
    samples = [{"labels": step} for step in range(6)]
    transformers.Trainer(WithLoss(model), arguments, train_dataset=samples, optimizers=optimizers).train(resume)
    return model


@pytest.mark.parametrize("form", ["stand-ins", "module"])
def test_hugging_face_clips_schedules_and_resumes_on_disk(tmp_path, form):
    theirs, first, second = Torch(), Ours(form, "memory", tmp_path), Ours(form, "disk", tmp_path)
    expected = train_in_hugging_face(theirs, theirs.model(), tmp_path / "theirs")
    assert_twins((theirs, first), (expected, train_in_hugging_face(first, first.model(), tmp_path / "first")))
    resumed = train_in_hugging_face(second, second.model(1), tmp_path / "second", str(tmp_path / "first/checkpoint-3"))
    assert_twins((theirs, second), (expected, resumed))
    with pytest.raises(RuntimeError, match="attach_tables"):
        train_in_hugging_face(first, first.model(), tmp_path / "forgotten", attached=False)


def beside(wrapper, form, directory):
    """Each rank takes one of the two batches whose mean loss the twin takes."""
    from torch.distributed.fsdp import fully_shard

    theirs, ours = Torch(), Ours(form, "disk", directory)
    (expected, their_optimizer), model = theirs.start(), ours.model()
    if wrapper == "FSDP2":
        mesh = dist.init_device_mesh("cpu", (2,))
        wrapped = fully_shard(model, mesh=mesh, ignored_params=hr.nn.table_parameters(model))
    else:
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = ours.optimizer(model)
    for step in range(0, 6, 2):
        ((loss_at(expected, step) + loss_at(expected, step + 1)) / 2).backward()
        (wrapped(ids_at(step + dist.get_rank())) - 1).square().mean().backward()
        norm = (
            hr.nn.clip_grad_norm_(model, 0.5)
            if wrapper == "FSDP2"
            else nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        )
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(expected.parameters(), 0.5))
        for each in their_optimizer, optimizer:
            each.step()
            each.zero_grad()
    torch.testing.assert_close(ours.rows(model), theirs.rows(expected))


@pytest.mark.parametrize("form", ["stand-ins", "module"])
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_sharded_tables_beside_a_wrapper(tmp_path, wrapper, form):
    with Ranks(2) as ranks:  # of their own, since a process that has used FSDP2 refuses unsharded tables
        ranks(beside, wrapper, form, tmp_path)


def misused_with_fsdp():
    from torch.distributed.fsdp import fully_shard

    mesh, batch = dist.init_device_mesh("cpu", (2,)), hr.Batch.from_dict({"t": [1]})
    for kind, part, advice in (hr.nn.ShardedEmbeddings, "", "table_parameters"), (hr.nn.Embeddings, "1", "drift"):
        model = nn.Sequential(kind([hr.Table("t", 4, 2)], hr.SGD(1)), nn.Linear(2, 2))
        with pytest.raises(RuntimeError, match=advice):
            fully_shard(model.get_submodule(part), mesh=mesh)
            model(batch)


def test_what_fsdp2_would_not_train_or_average_is_refused():
    with Ranks(2) as ranks:
        ranks(misused_with_fsdp)

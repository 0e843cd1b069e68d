import re

import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow.examples import histories, next_item
from hotrow.examples.sequence_models import NextItemModel
from tests.examples import padded_models
from tests.support import assert_near


@pytest.mark.parametrize("kind", ["hstu", "sasrec"])
def test_loss_and_gradients_match_the_padded_model(kind):
    torch.manual_seed(0)
    model = NextItemModel(kind, items=60, dim=50, layers=2, heads=2, longest=40, dropout=0.0)
    # Under SGD at a rate of 1, a step shows the tables' gradient.
    model.tables = hr.nn.Embeddings(model.tables.tables, hr.SGD(1.0))
    weights = padded_models.weights_of(model, torch.float64)
    offsets = torch.tensor([0, 40, 41, 41, 58])
    items, targets, negatives = torch.randint(60, (58,)), torch.randint(60, (58,)), torch.arange(20)

    loss = model.loss(model(items, offsets), targets, negatives)
    expected = padded_models.loss(weights, kind, 2, 2, *padded_models.pad(items, offsets), targets, negatives)
    assert_near(loss, expected)
    (loss + expected).backward()
    model.tables.optimizer.step()
    parameters = dict(model.named_parameters())
    for name, weight in weights.items():
        gradient = parameters[name].grad if name in parameters else (weight - model.tables.rows(name)).float()
        assert_near(gradient, weight.grad, float32_error=1e-5)


def test_the_last_item_is_held_out_and_every_other_step_is_trained_once(tmp_path):
    rows = [("ann", f"a{time}", time) for time in (5, 1, 2, 3, 4, 6, 7)] + [("bo", "b1", 9), ("bo", "b2", 9)]
    rows += [("cy", item, "1970-01-01 00:00:08+00") for item in ("c3", "c1", "c2")]
    (tmp_path / "log.csv").write_text("User,Item,Timestamp\n" + "".join(f"{u},{i},{t}\n" for u, i, t in rows))
    data, names = histories.read(tmp_path / "log.csv"), np.array(sorted(item for _, item, _ in rows))

    def steps(windows):
        items, targets, offsets = windows.take(np.arange(len(windows)))
        return [" ".join(run) for run in np.split(names[items].astype(object) + ">" + names[targets], offsets[1:-1])]

    assert steps(data.training_windows(3)) == ["a3>a4 a4>a5 a5>a6", "a1>a2 a2>a3", "c3>c1"]
    assert steps(data.test_windows(3)) == ["a4>a5 a5>a6 a6>a7", "c3>c1 c1>c2"]


@pytest.mark.parametrize("kind", ["hstu", "sasrec"])
def test_it_learns_generated_histories(run, kind):
    (line,) = run(next_item, "--model", kind, "--users", 800, "--epochs", 8, "--dim", 32, "--negatives", 1)
    hit_rate, ndcg = map(float, re.fullmatch(r"test HR@10 (0\.\d{4}) NDCG@10 (0\.\d{4})", line).groups())
    # Chance is 0.005, and 30% of the steps are jumps that nothing can predict.
    assert 0.1 < ndcg < hit_rate < 0.75

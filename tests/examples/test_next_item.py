import csv
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hotrow as hr
from hotrow.examples import histories, next_item
from hotrow.examples.histories import Steps
from hotrow.examples.negatives import NegativeSampler
from hotrow.examples.sequence_models import MODELS, Settings
from tests.examples.padded_models import PADDED, pad
from tests.support import assert_near

TINY = "--dim", 4, "--layers", 1, "--epochs", 1


def write_log(folder, rows):
    with (folder / "log.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("User", "Item", "Timestamp"), *rows])
    return folder / "log.csv"


@pytest.mark.parametrize("kind", MODELS)
def test_loss_and_gradients_match_the_padded_model(kind):
    torch.manual_seed(0)
    model = MODELS[kind](60, Settings(dim=50, layers=2, heads=2, max_length=40, dropout=0.0))
    # Under SGD at a rate of 1, a step shows the tables' gradient.
    model.tables = hr.nn.Embeddings(model.tables.tables, hr.SGD(1.0))
    for layer in model.modules():
        if isinstance(layer, hr.nn.Linear):
            layer.reset_parameters()  # from the papers' small weights, attention would hardly show
    padded = PADDED[kind](model, torch.float64)
    items, times = torch.randint(60, (59,)), torch.randint(1000, (59,)).square().cumsum(0)
    steps = Steps(items[:-1], times[:-1], items[1:], times[1:], torch.tensor([0, 40, 41, 41, 58]))

    loss = model.loss(model(steps), steps.targets)
    logits = F.linear(*padded.states_and_items(padded.encode(pad(steps))[pad(steps).offsets]))
    expected = F.cross_entropy(logits, steps.targets)
    assert_near(loss, expected)
    (loss + expected).backward()
    model.tables.optimizer.step()
    parameters = dict(model.named_parameters())
    for name, weight in padded.weights.items():
        gradient = parameters[name].grad if name in parameters else (weight - model.tables.rows(name)).float()
        assert_near(gradient, weight.grad, float32_error=1e-5)


def test_two_items_are_held_out_and_every_other_step_is_trained_once(tmp_path):
    rows = [("ann", f"a{time}", time) for time in (5, 1, 2, 3, 4, 6, 7)] + [("bo", "b1", 9), ("bo", "b2", 9)]
    rows += [("cy", item, "1970-01-01 00:00:08+00") for item in ("c3", "c1", "c2")]
    data = histories.read(write_log(tmp_path, rows))

    def runs(words, offsets):
        return [" ".join(run) for run in np.split(words, offsets[1:-1])]

    def steps(windows):
        found = windows.steps()
        return runs(data.item_names[found.items] + ">" + data.item_names[found.targets], found.offsets)

    assert steps(data.training_windows(3)) == ["a2>a3 a3>a4 a4>a5", "a1>a2", "c3>c1"]
    assert steps(data.validation_windows(3)) == ["a3>a4 a4>a5 a5>a6"]
    assert steps(data.test_windows(3)) == ["a4>a5 a5>a6 a6>a7", "c3>c1 c1>c2"]
    seen, offsets = data.test_windows(3).seen()
    assert runs(data.item_names[seen], offsets) == ["a1 a2 a3 a4 a5 a6", "c3 c1"]
    requests = data.request_windows(2).steps()
    assert runs(data.item_names[requests.items], requests.offsets) == ["a6 a7", "b1 b2", "c1 c2"]
    assert requests.target_times.tolist() == [7, 9, 9, 9, 8, 9]


def test_with_the_logq_correction_the_candidates_count_as_all_items():
    random = np.random.default_rng(0)
    targets = random.zipf(1.5, 5000) % 200
    sampler, counts = NegativeSampler(np.bincount(targets, minlength=200), 40, random), np.zeros(200)
    for batch in random.choice(targets, (400, 30)):
        places, candidates, bias = sampler.sample(batch)
        assert np.array_equal(candidates[places], batch)
        counts[candidates] += np.exp(bias) / 400
    assert abs(counts.mean() - 1) < 0.01 and abs(counts - 1).max() < 0.4


@pytest.mark.parametrize(
    ("last", "flags", "keeps"),
    [("c", [], False), ("007", [], True), ("c", ["--seen", "keep"], True), ("007", ["--seen", "exclude"], False)],
)
def test_recommendations_have_raw_names_and_past_items_only_where_those_recur(run, tmp_path, last, flags, keeps):
    had = {"Lee, Zoë": ["007", 'a "b"', last], "10": ["c"], "9": ["1.0"]}
    log = write_log(tmp_path, [(user, item, 0) for user in had for item in had[user]])
    run(next_item, log, *TINY, *flags, "--recommend", tmp_path / "best.csv")
    assert ("stay in" if keeps else "left out") in run.progress
    with (tmp_path / "best.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    for user, items in had.items():
        expected = {"007", 'a "b"', "c", "1.0"} - set([] if keeps else items)
        assert {row["item"] for row in rows if row["user"] == user} == expected
        assert [int(row["rank"]) - 1 for row in rows if row["user"] == user] == list(range(len(expected)))


def test_recommendations_never_replace_the_log(run, tmp_path):
    log = write_log(tmp_path, [("ann", item, 0) for item in "abc"])
    with pytest.raises(SystemExit, match="overwrite the log"):
        run(next_item, log, "--recommend", log)
    for inside in log, tmp_path / "best.csv":
        with pytest.raises(SystemExit, match="would become a part of the log"):
            run(next_item, tmp_path, "--recommend", inside)
    assert len(histories.read(tmp_path).items) == 3


def test_passes_over_the_histories_count_everything_once(monkeypatch):
    monkeypatch.setattr(histories, "RUNS_AT_ONCE", 7)
    data = histories.generate(30, item_count=50)
    distinct = sum(len(set(items)) for items in np.split(data.items, data.offsets[1:-1]))
    assert data.repeated_fraction() == 1 - distinct / len(data.items)
    windows = data.training_windows(5)
    assert np.array_equal(windows.target_counts(), np.bincount(windows.steps().targets, minlength=50))


def test_training_stops_and_goes_back_to_the_best_epoch(run, monkeypatch):
    ndcgs, weights = iter([0.1, 0.3, 0.2, 0.3, 0.0]), []

    def evaluate(model, windows, options):
        weights.append(torch.cat([value.flatten().float() for value in model.state_dict().values()]))
        return 0, next(ndcgs)

    monkeypatch.setattr(next_item, "evaluate", evaluate)
    run(next_item, *TINY, "--users", 3, "--epochs", 9, "--patience", 2)
    assert "Epoch 2 of 4 is kept" in run.progress
    assert torch.equal(weights[4], weights[1]) and not torch.equal(weights[3], weights[1])


@pytest.mark.parametrize(("kind", "negatives"), [("hstu", 1), ("sasrec", 300)])
def test_it_learns_generated_histories(run, monkeypatch, kind, negatives):
    data = histories.generate(300, item_count=300)
    monkeypatch.setattr(histories, "generate", lambda users: data)
    settings = "--epochs", 4, "--dim", 32, "--batch-size", 32, "--lr", 0.01, "--negatives", negatives
    (line,) = run(next_item, "--model", kind, *settings)
    hit_rate, ndcg = map(float, re.fullmatch(r"test HR@10 (0\.\d{4}) NDCG@10 (0\.\d{4})", line).groups())
    # Chance is 0.03, and 30% of the steps are jumps that nothing can predict.
    assert 0.2 < ndcg < hit_rate < 0.75

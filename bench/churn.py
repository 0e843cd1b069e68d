"""Ninety days of clicks on ids that come and go, with and without admission and expiry. It plots docs/churn.png.

Users and items each have a hidden bias and taste. New ones arrive every day and fade over a week or two, and many ids
occur only once. The model is a factorization machine, and each batch is scored before it is trained on.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np

import hotrow as hr
from hotrow.examples.metrics import auc

DAYS, SETTLED_DAY, BATCHES, BATCH, DIM, TASTES = 90, 30, 100, 1024, 16, 4
NAMES = ("user", "item")
ARRIVALS = {"user": 4000, "item": 1000}  # a day
MEAN_AGE = {"user": 6.0, "item": 3.0}
PASSING = {"user": 0.25, "item": 0.1}  # the share of occurrences whose id never comes again
LIFETIME = {"admit_after": 2, "expire_after": 14}


def hidden(ids: np.ndarray) -> np.ndarray:
    """A bias and the tastes, uniform around 0."""
    return hr.hash_ids(ids[:, None] * 8 + np.arange(1 + TASTES), 2**20) / 2**19 - 1


def clicks(day: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    random, count, ids = np.random.default_rng(day), BATCHES * BATCH, {}
    for number, name in enumerate(NAMES):
        born = day - random.exponential(MEAN_AGE[name], count).astype(np.int64) + 10_000
        lasting = born << 20 | (random.random(count) ** 3 * ARRIVALS[name]).astype(np.int64)
        passing = 1 << 40 | day * count + np.arange(count)
        ids[name] = hr.hash_ids(np.where(random.random(count) < PASSING[name], passing, lasting) * 2 + number, 2**48)
    user, item = hidden(ids["user"]), hidden(ids["item"])
    logits = -1 + 1.2 * (user[:, 0] + item[:, 0]) + (user[:, 1:] * item[:, 1:]).sum(1)
    return ids, random.random(count) < 1 / (1 + np.exp(-logits))


def train(emb: hr.Embeddings) -> Iterator[dict[str, float]]:
    """Each day's figures."""
    for day in range(DAYS):
        emb.advance(day)
        (ids, labels), scores = clicks(day), []
        for part in np.split(np.arange(len(labels)), BATCHES):
            batch = hr.Batch.from_dict({name: ids[name][part] for name in NAMES})
            user, item = np.hsplit(emb.lookup(batch), 2)
            scores.append(logits := -1 + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1))
            gradient = np.hstack([item, user])
            gradient[:, ::DIM] = 1
            emb.update(batch, gradient * (1 / (1 + np.exp(-logits)) - labels[part])[:, None])
        emb.checkpoint()
        stats = emb.stats()
        sizes = {"disk": stats.bytes_held / 1e6, "memory": stats.index_bytes / 1e6}
        yield {"rows": stats.rows_stored / 1e6, **sizes, "AUC": auc(labels, np.concatenate(scores))}


def wrongly_admitted(emb: hr.Embeddings) -> tuple[int, int]:
    """How many of the ids that never reached the threshold have a row, and how many such ids there are."""
    ids, counts = np.unique(np.concatenate([clicks(day)[0]["user"] for day in range(DAYS)]), return_counts=True)
    return emb.contains("user", rare := ids[counts < LIFETIME["admit_after"]]).sum(), len(rare)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.churn", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs" / "churn.png")
    output = parser.parse_args().output
    plt.rcParams.update({"axes.grid": True, "grid.alpha": 0.3})
    figure, panels = plt.subplots(1, 4, figsize=(11, 3), layout="constrained")
    titles = {"rows": "Rows, millions", "disk": "Disk, MB", "memory": "Index and counts, MB", "AUC": "AUC"}
    for label, options in ("keeping everything", {}), ("admission and expiry", LIFETIME):
        tables = [hr.Table(name, 2**48, DIM, **options) for name in NAMES]
        optimizer = hr.Adagrad(0.3, initial_accumulator_value=1.0)
        with TemporaryDirectory() as path, hr.Embeddings(tables, optimizer, path=path, cache_bytes=8 << 20) as emb:
            days = list(train(emb))
            if options:
                print("{:,} of {:,} ids below the threshold have a row".format(*wrongly_admitted(emb)))
        for panel, (name, title) in zip(panels, titles.items(), strict=True):
            panel.plot(values := [day[name] for day in days], label=label)
            panel.set(title=title, xlabel="day")
            months = np.mean(np.split(np.array(values[SETTLED_DAY:]), 2), axis=1)
            print(f"{label}: {title}: {months[0]:.4f} in days 30 to 59, {months[1]:.4f} in days 60 to 89")
    panels[0].legend()
    figure.savefig(output, dpi=90)


if __name__ == "__main__":
    main()

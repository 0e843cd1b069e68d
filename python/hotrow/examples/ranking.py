"""Trains a DLRM on a click log, with its embedding tables on disk, and reports the AUC on the log's last 10%."""

import argparse
import sys
import tempfile
import warnings
from collections.abc import Iterator

import torch
import torch.nn.functional as F

import hotrow as hr
from hotrow.examples import click_log, console, ranks
from hotrow.examples.click_log import ClickLog
from hotrow.examples.saving import Checkpoints, export, publish

TICKS_PER_LIFETIME = 10  # of the tables' clock, which counts samples


class DLRM(torch.nn.Module):
    """The dense layers: numbers become one more embedding, and the embeddings' dot products predict the click."""

    def __init__(self, numeric: int, categorical: int, dim: int) -> None:
        super().__init__()
        pairs = categorical * (categorical + 1) // 2
        self.bottom = torch.nn.Sequential(
            hr.nn.Linear(numeric, 64, activation="relu"), hr.nn.Linear(64, dim, activation="relu")
        )
        self.top = torch.nn.Sequential(
            hr.nn.Linear(dim + pairs, 128, activation="relu"),
            hr.nn.Linear(128, 64, activation="relu"),
            hr.nn.Linear(64, 1),
        )

    def forward(self, dense: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
        numbers = self.bottom(dense)
        embeddings = torch.cat([numbers, pooled], 1).unflatten(1, (-1, numbers.shape[1]))
        return self.top(torch.cat([numbers, hr.dot_interaction(embeddings)], 1))[:, 0]


def forward(
    model: torch.nn.Module, tables: hr.nn.Embeddings, log: ClickLog, batch_size: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor, int]]:
    """This rank's logits and labels of each batch, and its size, while the next batches' rows come in from the disk."""
    for dense, batch, labels, samples in tables.pipeline(ranks.batches(log, batch_size), key=lambda item: item[1]):
        pooled = tables(batch)
        logits = model(torch.from_numpy(dense).to(pooled.device), pooled)
        yield logits, torch.from_numpy(labels).to(pooled.device), samples


def train(model: DLRM, tables: hr.nn.Embeddings, log: ClickLog, options: argparse.Namespace) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002, fused=True)
    checkpoints = Checkpoints(model, optimizer, tables, log)
    done = saved = published = checkpoints.resume()
    parallel = ranks.averaging_gradients(model)
    with console.Progress(options.epochs * len(log), done, hidden=ranks.rank() > 0) as progress:
        for epoch in range(done // len(log), options.epochs):
            in_order = options.expire_after  # or a row's age would say nothing about its value
            remaining = (log if in_order else log.shuffled(options.seed + epoch))[done % len(log) :]
            for logits, labels, samples in forward(parallel, tables, remaining, options.batch_size):
                loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") * (ranks.count() / samples)
                loss.backward()
                for each in optimizer, tables.optimizer:
                    each.step()
                    each.zero_grad()

                done += samples
                if options.expire_after and done - (tables.time or 0) >= options.expire_after / TICKS_PER_LIFETIME:
                    tables.advance(done)
                if options.path and (done - saved >= options.checkpoint_every or done == options.epochs * len(log)):
                    checkpoints.save(saved := done)
                if options.publish and done - published >= options.publish_every:
                    publish(options.publish, model, tables, log.dense_names, options.export_dtype)
                    published = done
                stats = tables.stats()
                progress.advance(samples, loss.item(), hits=f"{stats.hits / max(stats.hits + stats.misses, 1):.0%}")
    if options.publish:  # also for a run that had nothing left to train
        publish(options.publish, model, tables, log.dense_names, options.export_dtype)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m hotrow.examples.ranking", description=__doc__)
    add = parser.add_argument
    add(
        "file",
        nargs="?",
        type=console.path,
        metavar="FILE",
        help="CSV, TSV or Parquet, in time order (default: a generated log)",
    )
    add("--label", default="label", metavar="COLUMN", help="the column of 0s and 1s (default: %(default)s)")
    add("--dense", default="", metavar="A,B", help="numeric columns; the others are categorical, with | between values")
    add("--criteo", action="store_true", help="FILE has Criteo's layout: no header, a label, 13 numbers, 26 categories")
    add(
        "--path",
        type=console.path,
        metavar="DIR",
        help="keep the tables here, and resume from them (default: a temporary folder)",
    )
    add("--admit-after", type=console.positive, metavar="N", help="give a value a row once it has occurred N times")
    add("--expire-after", type=console.positive, metavar="N", help="remove a row after N samples without its value")
    add("--export", type=console.path, metavar="DIR", help="write the model here for hotrow.examples.score")
    add("--publish", type=console.url, metavar="URL", help="a folder or URL for hotrow.examples.serve to follow")
    add(
        "--export-dtype",
        choices=["float32", "bfloat16", "int8", "int4"],
        default="float32",
        help="of what --export and --publish write (default: %(default)s)",
    )
    console.add_training_options(
        parser,
        cache_mib=(16, "memory for rows, on each rank"),
        dim=(16, "of the embeddings"),
        batch_size=(512, "samples in a step, over all ranks"),
        epochs=(1, "passes over the log"),
        checkpoint_every=(1_000_000, "samples between checkpoints, with --path"),
        publish_every=(100_000, "samples between versions, with --publish"),
        samples=(1_000_000, "of the generated log"),
    )
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    if options.file:
        dense = [name for name in options.dense.split(",") if name.strip()]
        log = click_log.read(options.file, options.label, dense, options.criteo)
    else:
        log = click_log.generate(options.samples)
    training, test = log[: len(log) * 9 // 10], log[len(log) * 9 // 10 :]
    click_log.require_both_labels(test.labels, f"the last 10% of the {len(log)} samples")

    warnings.filterwarnings("ignore", "Initializing zero-element")  # the first layer is empty without --dense
    torch.manual_seed(options.seed)
    lifetime = {"admit_after": options.admit_after, "expire_after": options.expire_after}
    with (
        ranks.joined(options.device) as device,
        tempfile.TemporaryDirectory(prefix="hotrow-") as temporary,
        ranks.embeddings(
            [hr.Table(name, click_log.TABLE_ROWS, options.dim, **lifetime) for name in log.bags],
            hr.Adagrad(lr=0.02),
            path=options.path or temporary,
            cache_bytes=options.cache_mib << 20,
            seed=options.seed,
            device=device,
        ) as tables,
    ):
        if ranks.rank() == 0:  # a column left out of --dense is easy to miss
            print(f"numeric: {log.dense_names}, categorical: {list(log.bags)}", file=sys.stderr)
        model = DLRM(len(log.dense_names), len(log.bags), options.dim).to(device)
        train(model, tables, training, options)
        if ranks.rank() == 0 and any(lifetime.values()):
            counts = {name: getattr(tables.stats(), name).total() for name in ("admitted", "waiting", "expired")}
            print(", ".join(f"{count:,} {name}" for name, count in counts.items()), file=sys.stderr)
        with torch.no_grad():
            scores, labels, _ = zip(*forward(model, tables, test, options.batch_size), strict=True)
        if options.export:
            export(options.export, model, tables, log.dense_names, options.export_dtype)
        auc = click_log.auc(ranks.gathered(torch.cat(labels)), ranks.gathered(torch.cat(scores)))
        if ranks.rank() == 0:
            print(f"test AUC {auc:.4f}")


if __name__ == "__main__":
    console.run(main)

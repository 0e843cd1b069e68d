"""Trains a DLRM on a click log, with its embedding tables on disk, and reports the AUC on the log's last 10%."""

import argparse
import itertools
import tempfile
import warnings
from collections.abc import Iterator

import torch
import torch.nn.functional as F

import hotrow as hr
from hotrow.examples import click_log, console, files, ranks
from hotrow.examples.click_log import ClickLog, Samples
from hotrow.examples.metrics import Auc
from hotrow.examples.saving import Checkpoints, check_export, export, publish
from hotrow.examples.streaming import Order, read_ahead

TICKS_PER_LIFETIME = 10  # of the tables' clock, which counts samples
SMALLEST_BATCH, LARGEST_BATCH = 32, 512  # by default
FEWEST_STEPS = 64  # in an epoch, where a smaller default batch can give them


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
        return self.top(hr.dot_interaction(pooled.unflatten(1, (-1, numbers.shape[1])), dense=numbers))[:, 0]


def forward(
    model: torch.nn.Module, tables: hr.nn.Embeddings, blocks: Iterator[Samples], batch_size: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor, int]]:
    """This rank's logits and labels of each batch, and its size, while the next batches' rows come in from the disk."""
    batches = ranks.batches(read_ahead(blocks), batch_size)
    for dense, batch, labels, samples in tables.pipeline(batches, key=lambda item: item[1]):
        pooled = tables(batch)
        logits = model(torch.from_numpy(dense).to(pooled.device), pooled)
        yield logits, torch.from_numpy(labels).to(pooled.device), samples


def train(model: DLRM, tables: hr.nn.Embeddings, log: ClickLog, order: Order, options: argparse.Namespace) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002, fused=True)
    checkpoints = Checkpoints(model, optimizer, tables, log) if options.path else None
    done, begun = checkpoints.resume(order) if checkpoints else (0, order)
    saved, published, total = done, done, options.epochs * order.samples
    # An epoch that has begun keeps its order. With another buffer, it would repeat some samples and miss others.
    next_epoch = min(done + -done % order.samples, total)
    buffers = itertools.chain(begun.buffers(log, done, next_epoch), order.buffers(log, max(done, next_epoch), total))
    parallel = ranks.averaging_gradients(model)
    with console.Progress(total, done, hidden=ranks.rank() > 0) as progress:
        for logits, labels, samples in forward(parallel, tables, buffers, options.batch_size):
            loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") * (ranks.count() / samples)
            loss.backward()
            for each in optimizer, tables.optimizer:
                each.step()
                each.zero_grad()

            done += samples
            if options.expire_after and done - (tables.time or 0) >= options.expire_after / TICKS_PER_LIFETIME:
                tables.advance(done)
            if checkpoints and (done - saved >= options.checkpoint_every or done == total):
                checkpoints.save(saved := done, begun if done < next_epoch else order)
            if options.publish and done - published >= options.publish_every:
                publish(options.publish, model, tables, log.numeric, options.export_dtype)
                published = done
            progress.advance(samples, loss.item(), hits=f"{tables.stats().hit_rate:.0%}")
    if options.publish:  # also for a run that had nothing left to train
        publish(options.publish, model, tables, log.numeric, options.export_dtype)


@torch.no_grad()
def evaluate(model: DLRM, tables: hr.nn.Embeddings, blocks: Iterator[Samples], batch_size: int) -> float:
    auc = Auc()
    for logits, labels, _ in forward(model, tables, blocks, batch_size):
        auc.add(labels.numpy(force=True), logits.numpy(force=True))
    return ranks.gathered(auc).value()


def default_batch_size(samples: int) -> int:
    """A small log in large batches would end before the model had learned anything."""
    size = LARGEST_BATCH
    while size > SMALLEST_BATCH and samples < size * FEWEST_STEPS:
        size //= 2
    return size


def open_log(options: argparse.Namespace) -> ClickLog:
    if not options.file:
        return click_log.GeneratedLog(options.samples)
    numeric = click_log.CRITEO_DENSE if options.criteo else [name for name in options.dense.split(",") if name.strip()]
    log = click_log.StoredLog(options.file, options.label, numeric, format=click_log.format_of(options))
    if not len(log):
        raise files.BadInput(f"{options.file} has no data rows")
    if not log.categorical:
        raise files.BadInput(f"{options.file} has no categorical column left to embed")
    return log


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m hotrow.examples.ranking", description=__doc__)
    add = parser.add_argument
    formats = "CSV, TSV or Parquet, or a folder of parts, in time order (default: a generated log)"
    add("file", nargs="?", type=console.path, metavar="FILE", help=formats)
    add("--label", default="label", metavar="COLUMN", help="the column of 0s and 1s (default: %(default)s)")
    add("--dense", default="", metavar="A,B", help="numeric columns; the others are categorical, with | between values")
    click_log.add_format_options(parser)
    add("--path", type=console.path, metavar="DIR", help="keep the tables here, and resume (default: temporary)")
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
        batch_size=(f"{LARGEST_BATCH}, or fewer for a small log", "samples in a step, over all ranks"),
        shuffle_buffer=(1_000_000, "consecutive samples that are shuffled together"),
        epochs=(1, "passes over the log"),
        checkpoint_every=(1_000_000, "samples between checkpoints, with --path"),
        publish_every=(100_000, "samples between versions, with --publish"),
        samples=(1_000_000, "of the generated log"),
    )
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    log = open_log(options)
    training = len(log) * 9 // 10
    click_log.require_both_labels(log, training, f"the last 10% of the {len(log)} samples")
    options.batch_size = options.batch_size or default_batch_size(training)
    whole_batches = options.shuffle_buffer + -options.shuffle_buffer % options.batch_size
    # With lifetimes the log keeps its order, or a row's age would say nothing about its value.
    order = Order(training, whole_batches, None if options.expire_after else options.seed)

    warnings.filterwarnings("ignore", "Initializing zero-element")  # the first layer is empty without --dense
    torch.manual_seed(options.seed)
    lifetime = {"admit_after": options.admit_after, "expire_after": options.expire_after}
    with (
        ranks.joined(options.device) as device,
        tempfile.TemporaryDirectory(prefix="hotrow-") as temporary,
        ranks.embeddings(
            [hr.Table(name, click_log.TABLE_ROWS, options.dim, **lifetime) for name in log.categorical],
            hr.Adagrad(lr=0.02),
            path=options.path or temporary,
            cache_bytes=options.cache_mib << 20,
            seed=options.seed,
            device=device,
        ) as tables,
    ):
        if options.export:
            check_export(options.export, tables, options.export_dtype, options.seed)
        if ranks.rank() == 0:  # a column left out of --dense is easy to miss
            console.note(f"numeric: {log.numeric}, categorical: {log.categorical}")
        model = DLRM(len(log.numeric), len(log.categorical), options.dim).to(device)
        train(model, tables, log, order, options)
        if ranks.rank() == 0 and any(lifetime.values()):
            counts = {name: getattr(tables.stats(), name).total() for name in ("admitted", "waiting", "expired")}
            console.note(", ".join(f"{count:,} {name}" for name, count in counts.items()))
        if options.export:
            export(options.export, model, tables, log.numeric, options.export_dtype)
        auc = evaluate(model, tables, log.read(training, len(log)), options.batch_size)
        if ranks.rank() == 0:
            print(f"test AUC {auc:.4f}")


if __name__ == "__main__":
    console.run(main)

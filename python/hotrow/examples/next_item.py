"""Trains HSTU or SASRec to predict each user's next item, and ranks the held-out last item among all items."""

import argparse
import copy
import csv
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

import hotrow as hr
from hotrow.examples import console, files, histories
from hotrow.examples.histories import Histories, Steps, Windows
from hotrow.examples.negatives import NegativeSampler
from hotrow.examples.sequence_models import MODELS, NextItemModel, Settings

TOP = 10
RANKED_AT_ONCE = 1024  # users
MOST_VALIDATED = 20_000  # users, since ranking all items for each can take longer than the epoch
MOST_ITEMS_IN_FULL = 10_000
NEGATIVES = 1024
FEWEST_REPEATS = 0.05  # of the events; fewer are taken for accidents
DEFAULTS = {
    "hstu": {"heads": 2, "max_length": 200, "lr": 0.004, "dropout": 0.2},
    "sasrec": {"heads": 1, "max_length": 50, "lr": 0.001, "dropout": 0.1},
}


def tensors(arrays: Iterable[np.ndarray], device: str) -> list[torch.Tensor]:
    return [torch.from_numpy(array).to(device) for array in arrays]


@torch.no_grad()
def best_items(model: NextItemModel, windows: Windows, options: argparse.Namespace) -> np.ndarray:
    """The best items to follow each window, in order. Where there are too few, the last are -1."""
    items, found = hr.pack_weight(model.eval().item_vectors()), []
    for start in range(0, len(windows), RANKED_AT_ONCE):
        some = windows[start : start + RANKED_AT_ONCE]
        steps = Steps(*tensors(some.steps(), options.device))
        seen = some.seen() if options.seen == "exclude" else None
        found.append(hr.top_k(model(steps)[steps.offsets[1:] - 1], items, TOP, exclude=seen)[1])
    return torch.cat(found).numpy(force=True)


def evaluate(model: NextItemModel, windows: Windows, options: argparse.Namespace) -> tuple[float, float]:
    """The hit rate and the NDCG of the windows' last targets."""
    hits = (best_items(model, windows, options) == windows.last_targets()[:, None]).mean(0)
    return hits.sum(), (hits / np.log2(np.arange(TOP) + 2)).sum()


def choose_sampler(
    target_counts: np.ndarray, negatives: int | None, random: np.random.Generator
) -> NegativeSampler | None:
    item_count = len(target_counts)
    negatives = negatives or (item_count if item_count <= MOST_ITEMS_IN_FULL else NEGATIVES)
    if negatives >= item_count:
        console.note(f"The softmax is over all {item_count:,} items.")
        return None
    console.note(f"The softmax is over a step's targets and {negatives:,} of the {item_count:,} items, with logQ.")
    return NegativeSampler(target_counts, negatives, random)


def train(model: NextItemModel, data: Histories, options: argparse.Namespace) -> None:
    """Leaves the model as it was after the epoch with the best validation NDCG."""
    optimizer = hr.nn.attach_tables(torch.optim.Adam(model.parameters(), options.lr, fused=True), model)
    random = np.random.default_rng(options.seed)
    windows, validation = data.training_windows(options.max_length), data.validation_windows(options.max_length)
    validation = validation[random.permutation(len(validation))[:MOST_VALIDATED]]
    target_counts = windows.target_counts()
    sampler = choose_sampler(target_counts, options.negatives, random)
    best_ndcg, best_epoch, best_state = 0.0, 0, None
    with console.Progress(options.epochs * int(target_counts.sum())) as progress:
        for epoch in range(1, options.epochs + 1):
            model.train()
            shuffled = windows[random.permutation(len(windows))]
            for start in range(0, len(windows), options.batch_size):
                steps = shuffled[start : start + options.batch_size].steps()
                choices = sampler.sample(steps.targets) if sampler else [steps.targets]
                loss = model.loss(model(Steps(*tensors(steps, options.device))), *tensors(choices, options.device))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                progress.advance(len(steps.items), loss.item(), epoch=str(epoch), validation=f"{best_ndcg:.4f}")
            if len(validation) and (ndcg := evaluate(model, validation, options)[1]) > best_ndcg:
                best_ndcg, best_epoch, best_state = ndcg, epoch, copy.deepcopy(model.state_dict())
            elif best_state and epoch - best_epoch >= options.patience:
                break
    if best_state:
        console.note(f"Epoch {best_epoch} of {epoch} is kept, with a validation NDCG@{TOP} of {best_ndcg:.4f}.")
        model.load_state_dict(best_state)


def check_recommendations(path: Path, log: Path | None) -> None:
    """So that a bad path fails now, and not after the training."""
    if log and log.is_dir() and path.resolve().is_relative_to(log.resolve()):
        raise ValueError("--recommend would become a part of the log; give it a file outside that folder")
    path.open("a").close()
    if log and any(map(path.samefile, files.find_files(log))):
        raise ValueError("--recommend would overwrite the log; give it another file")


def write_recommendations(path: Path, data: Histories, best: np.ndarray) -> None:
    users, ranks = np.nonzero(best >= 0)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["user", "rank", "item"])
        writer.writerows(zip(data.user_names[users], ranks + 1, data.item_names[best[users, ranks]], strict=True))


def by_model(name: str) -> str:
    return ", ".join(f"{defaults[name]} for {model}" for model, defaults in DEFAULTS.items())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m hotrow.examples.next_item", description=__doc__)
    add = parser.add_argument
    columns = "or a folder of parts, with the columns user, item and timestamp (default: generated)"
    add("file", nargs="?", type=console.path, metavar="FILE", help=columns)
    files.add_format_options(parser)
    add("--model", choices=MODELS, default="hstu", help="(default: hstu)")
    add("--recommend", type=console.path, metavar="FILE", help="write each user's ten best next items there, as CSV")
    add("--seen", choices=["exclude", "keep"], help="a user's past items in the ranking (default: keep if they recur)")
    add("--plain-attention", action="store_true", help="no biases or dropout in the attention")
    add("--dropout", type=float, help=f"(default: {by_model('dropout')})")
    add("--lr", type=float, help=f"Adam's learning rate (default: {by_model('lr')})")
    console.add_training_options(
        parser,
        dim=(64, "of the embeddings"),
        layers=(2, "blocks"),
        heads=(by_model("heads"), "of attention"),
        max_length=(by_model("max_length"), "items that the model sees at once"),
        batch_size=(128, "histories in a step"),
        epochs=(30, "passes over the histories, at most"),
        patience=(5, "epochs without a better validation NDCG, after which training stops"),
        negatives=(
            f"all of up to {MOST_ITEMS_IN_FULL:,} items, else {NEGATIVES:,}",
            "random items that join a step's targets in its softmax",
        ),
        users=(4000, "of the generated histories"),
    )
    parser.set_defaults(**DEFAULTS[parser.parse_args().model])
    options = parser.parse_args()
    if options.dim % options.heads or not 0 <= options.dropout < 1 or not 0 < options.lr < math.inf:
        parser.error("--heads must divide --dim, --dropout must be from 0 to below 1, and --lr must be positive")
    return options


def main() -> None:
    options = parse_options()
    format = files.Format(decimal=options.decimal, encoding=options.encoding)
    data = histories.read(options.file, format) if options.file else histories.generate(options.users)
    if options.recommend:
        check_recommendations(options.recommend, options.file)
    repeats = data.repeated_fraction()
    options.seen = options.seen or ("keep" if repeats >= FEWEST_REPEATS else "exclude")
    verdict = "stay in" if options.seen == "keep" else "are left out of"
    console.note(f"{repeats:.1%} of the events repeat an item. A user's past items {verdict} the ranking (see --seen).")
    torch.manual_seed(options.seed)
    settings = Settings(
        options.dim, options.layers, options.heads, options.max_length, options.dropout, options.plain_attention
    )
    model = MODELS[options.model](len(data.item_names), settings, options.lr, options.seed).to(options.device)
    train(model, data, options)
    hit_rate, ndcg = evaluate(model, data.test_windows(options.max_length), options)
    if options.recommend:
        best = best_items(model, data.request_windows(options.max_length), options)
        write_recommendations(options.recommend, data, best)
    print(f"test HR@{TOP} {hit_rate:.4f} NDCG@{TOP} {ndcg:.4f}")


if __name__ == "__main__":
    console.run(main)

"""Trains HSTU or SASRec to predict each user's next item, and ranks the held-out last item among all items."""

import argparse

import numpy as np
import torch

import hotrow as hr
from hotrow.examples import console, histories
from hotrow.examples.histories import Windows
from hotrow.examples.sequence_models import BLOCKS, NextItemModel

MOST_SCORES = 1 << 24  # held at once while ranking


def tensors(windows: Windows, chosen: np.ndarray, device: str) -> list[torch.Tensor]:
    return [torch.from_numpy(array).to(device) for array in windows.take(chosen)]


def train(model: NextItemModel, windows: Windows, item_count: int, options: argparse.Namespace) -> None:
    optimizers = torch.optim.Adam(model.parameters(), lr=0.002, fused=True), model.tables.optimizer
    random = np.random.default_rng(options.seed)
    with console.Progress(options.epochs * int(windows.lengths.sum())) as progress:
        for _ in range(options.epochs):
            order = random.permutation(len(windows))
            for start in range(0, len(order), options.batch_size):
                items, targets, offsets = tensors(windows, order[start : start + options.batch_size], options.device)
                negatives = random.choice(item_count, min(options.negatives, item_count), replace=False)
                loss = model.loss(model(items, offsets), targets, torch.from_numpy(negatives).to(options.device))
                loss.backward()
                for optimizer in optimizers:
                    optimizer.step()
                for optimizer in optimizers:
                    optimizer.zero_grad()
                progress.advance(len(items), loss.item())


@torch.no_grad()
def ranks(model: NextItemModel, windows: Windows, device: str) -> torch.Tensor:
    """For each window, the rank from 1 of its last target. Ties count against it."""
    item_rows = hr.pack_weight(model.eval().tables.rows("item"))
    size = min(max(MOST_SCORES // item_rows.shape[0], 1), 512)
    found = []
    for start in range(0, len(windows), size):
        items, targets, offsets = tensors(windows, np.arange(start, min(start + size, len(windows))), device)
        last = offsets[1:] - 1
        scores = hr.linear(model(items, offsets)[last], item_rows)
        found.append((~(scores < scores.gather(1, targets[last, None]))).sum(1))
    return torch.cat(found)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m hotrow.examples.next_item", description=__doc__)
    parser.add_argument(
        "file",
        nargs="?",
        type=console.path,
        metavar="FILE",
        help="with the columns user, item and timestamp (default: generated)",
    )
    parser.add_argument("--model", choices=BLOCKS, default="hstu")
    parser.add_argument("--dropout", type=float, default=0.1)
    console.add_training_options(
        parser,
        dim=(64, "of the embeddings"),
        layers=(2, "blocks"),
        heads=(2, "of attention"),
        max_length=(200, "items that the model sees at once"),
        batch_size=(32, "histories in a step"),
        epochs=(6, "passes over the histories"),
        negatives=(1024, "random items that join a step's targets in its softmax"),
        users=(4000, "of the generated histories"),
    )
    options = parser.parse_args()
    if options.dim % options.heads or not 0 <= options.dropout < 1:
        parser.error("--heads must divide --dim, and --dropout must be from 0 to below 1")
    return options


def main() -> None:
    options = parse_options()
    data = histories.read(options.file) if options.file else histories.generate(options.users)
    torch.manual_seed(options.seed)
    sizes = options.dim, options.layers, options.heads, options.max_length
    model = NextItemModel(options.model, data.item_count, *sizes, options.dropout, options.seed).to(options.device)
    train(model, data.training_windows(options.max_length), data.item_count, options)
    rank = ranks(model, data.test_windows(options.max_length), options.device)
    hits = (rank <= 10).double()
    print(f"test HR@10 {hits.mean():.4f} NDCG@10 {(hits / torch.log2(rank + 1)).mean():.4f}")


if __name__ == "__main__":
    console.run(main)

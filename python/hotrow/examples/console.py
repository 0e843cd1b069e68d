"""What the examples show their user: progress, and errors without a traceback."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from hotrow.backend import device_name

INTERRUPTED = 130  # the shell's status after Ctrl-C


class Progress:
    """A bar with samples a second, the recent loss and any other figures."""

    def __init__(self, total: int, done: int = 0, hidden: bool = False) -> None:
        self._bar = tqdm(total=total, initial=done, unit=" samples", unit_scale=True, mininterval=0.5, disable=hidden)
        self._loss: float | None = None

    def advance(self, samples: int, loss: float, **figures: str) -> None:
        self._loss = loss if self._loss is None else 0.95 * self._loss + 0.05 * loss
        self._bar.set_postfix({"loss": f"{self._loss:.4f}", **figures}, refresh=False)
        self._bar.update(samples)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()


def note(text: str) -> None:
    """Only results go to the standard output."""
    print(text, file=sys.stderr)


def path(text: str) -> Path:
    """The shell leaves the ~ of --path=~/run as it is."""
    return Path(text).expanduser()


def url(text: str) -> str:
    """A folder, or a URL such as s3://bucket/model, which a `Path` would spoil."""
    return os.path.expanduser(text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def device(text: str) -> str:
    try:
        device_name(text)
    except (ValueError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(error) from None
    return text


def add_training_options(parser: argparse.ArgumentParser, **counts: tuple[int | str, str]) -> None:
    """--seed, --device, and an option for each count, given as its default and its meaning.

    A default that is text only describes what the caller does without the option.
    """
    for name, (default, meaning) in counts.items():
        flag, value = "--" + name.replace("_", "-"), None if isinstance(default, str) else default
        parser.add_argument(flag, type=positive, default=value, metavar="N", help=f"{meaning} (default: {default})")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    parser.add_argument("--device", type=device, default="cpu", help="cpu or cuda (default: cpu)")


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except RuntimeError as error:
        if str(error) != "Query interrupted":  # which is what DuckDB makes of Ctrl-C
            raise
        sys.exit(INTERRUPTED)

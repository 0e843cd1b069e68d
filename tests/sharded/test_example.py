import contextlib
import io
import re
import sys
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.numpy

import hotrow as hr
from hotrow.examples import click_log, console, ranking
from tests.sharded.ranks import LOOPBACK, TORCHRUN_OPTIONS
from tests.support import run_python


def test_the_ranking_example_trains_the_same_model_under_torchrun(tmp_path, monkeypatch, capsys):
    # The last batch of training has one sample, so one rank has none of it.
    arguments = ["--samples", "11379", "--batch-size", "256", "--shuffle-buffer", "4000"]
    arguments += "--export-dtype", "int8", "--export"
    monkeypatch.setattr(sys, "argv", ["ranking", *arguments, str(tmp_path / "alone")])
    console.run(ranking.main)
    alone = capsys.readouterr().out

    printed = run_python(
        *("-m", "torch.distributed.run", *TORCHRUN_OPTIONS),
        "-m",
        ranking.__name__,
        *arguments,
        tmp_path / "ranks",
        "--path",
        tmp_path / "tables",
        GLOO_SOCKET_IFNAME=LOOPBACK,
    )
    expected, found = (float(re.fullmatch(r"test AUC (0\.\d{4})\n", text)[1]) for text in (alone, printed))
    assert expected > 0.6 and found == pytest.approx(expected, abs=0.002)
    assert (tmp_path / "tables" / "rank-1").is_dir()
    assert {file.name for file in (tmp_path / "ranks").iterdir()} == {"tables", "dense.safetensors"}


def train_on_ranks(arguments, steps):
    """What this rank printed, or None if it was stopped after so many steps."""
    with (
        patch.object(sys, "argv", ["ranking", *map(str, arguments)]),
        patch.object(console.Progress, "advance", side_effect=[*range(steps), KeyboardInterrupt]),
        contextlib.redirect_stdout(printed := io.StringIO()),
        contextlib.suppress(KeyboardInterrupt),
    ):
        ranking.main()
        return printed.getvalue()


def test_ranks_resume_a_folder_of_parts_to_the_same_bits(two_ranks, tmp_path):
    (log := tmp_path / "log").mkdir()
    for number, rows in enumerate(np.random.default_rng(0).integers(0, [2, 9, 50], (2, 300, 3))):
        np.savetxt(log / f"part-{number}.csv", rows, "%d", ",", header="label,price,item", comments="")
    arguments = log, "--dense", "price", "--epochs", 2, "--batch-size", 50, "--shuffle-buffer", 200

    def train(name, steps=100):
        places = "--path", tmp_path / name, "--export", tmp_path / f"{name} model"
        return two_ranks(train_on_ranks, [*arguments, "--checkpoint-every", 250, *places], steps)

    def model(name):
        with hr.Embeddings.open(tmp_path / f"{name} model" / "tables", read_only=True) as tables:
            rows = tables.read_rows("item", click_log.hashed(list(map(str, range(50)))))
        return rows, safetensors.numpy.load_file(tmp_path / f"{name} model" / "dense.safetensors")

    whole = train("whole")
    assert train("interrupted", steps=7) == [None, None]
    assert train("interrupted", steps=17) == whole  # the 22 steps, less the 5 before the checkpoint
    np.testing.assert_equal(model("interrupted"), model("whole"))

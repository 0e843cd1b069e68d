import re
import sys

import pytest

from hotrow.examples import console, ranking
from tests.sharded.ranks import LOOPBACK
from tests.support import run_python


def test_the_ranking_example_trains_the_same_model_under_torchrun(tmp_path, monkeypatch, capsys):
    # The last batch of training has one sample, so one rank has none of it.
    arguments = ["--samples", "11379", "--batch-size", "256", "--export-dtype", "int8", "--export"]
    monkeypatch.setattr(sys, "argv", ["ranking", *arguments, str(tmp_path / "alone")])
    console.run(ranking.main)
    alone = capsys.readouterr().out

    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--local-addr", "127.0.0.1"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    printed = run_python(
        *torchrun,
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

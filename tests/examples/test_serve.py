import csv
import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
import safetensors.numpy
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

import hotrow as hr
from hotrow.examples import click_log, console, json_rows, ranking, score, serve
from hotrow.examples.cells import Kind, split_cells
from hotrow.examples.columns import Columns
from hotrow.examples.files import Format

ROW = {"price": 2.5, "item": "7", "tags": ["a", "b"]}
ITEMS = ["7", "007", "-3", "1.5", "caf\u00e9", "a b", "x"]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("log") / "log.csv"
    lines = [
        f"{random.integers(2)},{random.normal():.2f},{random.choice(ITEMS)},{'|'.join(random.choice(list('ab7'), 2))}\n"
        for _ in range(400)
    ]
    path.write_text("label,price,item,tags\n" + "".join(lines), "utf-8")
    return path


@pytest.fixture
def train(run, log, tmp_path):
    """Each call resumes one run, which publishes at tmp_path / "published"."""
    places = "--path", tmp_path / "run", "--publish", tmp_path / "published"
    return lambda *more: run(ranking, log, "--dense", "price", "--batch-size", 60, *places, *more)


@pytest.fixture(autouse=True)
def quick_refreshes(monkeypatch):
    monkeypatch.setattr(serve, "REFRESH_SECONDS", 0.01)


@contextmanager
def serving(url, **options):
    with hr.Embeddings.follow(url, **options) as tables, TestClient(serve.Server(tables).app) as client:
        yield client


def ask(client, *rows):
    response = client.post("/score", json={"rows": rows})
    assert response.status_code == 200, response.text
    return response.json()


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {":".join([each.name, *each.labels.values()]): each.value for family in families for each in family.samples}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def write_csv(path, header, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows([header, *rows])
    return path


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "int4"])
def test_scores_equal_those_of_the_score_example(run, train, tmp_path, dtype):
    train("--export", tmp_path / "model", "--export-dtype", dtype, "--publish-every", 100)
    as_json_and_as_cells = [
        ((2.5, "7", ["a", "b"]), ("2.5", "7", "a|b")),
        ((-1e300, 7, "a|b"), ("-1e300", "7", "a|b")),
        ((3, 7.0, [7.0, None, " a "]), ("3", "7.0", "7.0|| a ")),
        ((None, "\uff17\u00a0", []), ("", "\uff17\u00a0", "")),
        ((0.1, "007", None), ("0.1", "007", "")),
        ((10**30, "\u22123.00", ""), (10**30, "\u22123.00", "")),
        ((1, 1.5, ["a|7", "new"]), ("1", "1.5", "a|7|new")),
        ((1, "cafe\u0301", "|"), ("1", "cafe\u0301", "|")),
        ((1, " a b", "b|b"), ("1", " a b", "b|b")),
    ]
    values, cells = zip(*as_json_and_as_cells, strict=True)
    expected = run(score, tmp_path / "model", write_csv(tmp_path / "rows.csv", ROW, cells))
    with serving(tmp_path / "published") as client:
        answer = ask(client, *(dict(zip(ROW, each, strict=True)) for each in values))
    assert [f"{each:.6f}" for each in answer["scores"]] == expected
    assert len(set(expected)) > 5 and answer["version"] == 4


def test_cells_are_split_as_in_a_file(tmp_path):
    random = np.random.default_rng(0)
    pieces = [*"07-.|||  a~{}\"',\t\n\u00a0\u2003\u3000\u2212\uff0e\uff10\u0301\u00e9", ".0", "12"]
    cells = ["".join(random.choice(pieces, random.integers(6))) for _ in range(5000)]
    file = write_csv(tmp_path / "cells.csv", ["number", "cell"], enumerate(cells))
    (block,) = Columns(file, {"cell": Kind.BAG}, Format()).read(0, len(cells))
    # A space in front changes no value, but makes each cell go through the cleaning that most can skip.
    cleaned = split_cells([" " + cell for cell in cells])
    assert split_cells(cells) == [bag or [] for bag in block["cell"].to_pylist()] == cleaned


def test_the_generated_log_has_the_ids_that_a_request_gives():
    ids, counts = np.unique(next(click_log.GeneratedLog(1000).read(0, 1000)).bags["item"][0], return_counts=True)
    _, batch = json_rows.features([{"item": 1}], [], ["item"])
    assert batch.indices.tolist() == [ids[counts.argmax()]]


def test_a_model_may_have_no_numeric_column(run, log, tmp_path):
    run(ranking, log, "--publish", tmp_path / "published")
    with serving(tmp_path / "published") as client:
        assert 0 < ask(client, ROW)["scores"][0] < 1
        assert 0 < ask(client, dict.fromkeys(ROW))["scores"][0] < 1


def test_bad_requests_are_told_the_field_or_the_limit(train, tmp_path):
    def second_row(**fields):
        return json.dumps({"rows": [ROW, ROW | fields]})

    too_long = b" " * serve.MOST_BODY_BYTES + b"{}"
    cases = [
        (too_long, 413, "at most 1048576 bytes"),
        (iter([too_long]), 413, "at most 1048576 bytes"),  # without a Content-Length
        *((body, 400, "not JSON") for body in ("", "{", b"\xff", "[" * 100_000, "1" * 5000)),
        ("[]", 400, "the body must be an object"),
        ("{}", 400, "lacks the field 'rows'"),
        ('{"rows": [], "\\ud800": 1}', 400, "unknown field '\\ud800'"),
        *((json.dumps({"rows": rows}), 400, "list of 1 to 1000") for rows in ([], ROW, None, [ROW] * 1001)),
        ('{"rows": [7]}', 400, "rows[0] must be an object"),
        ('{"rows": [{"price": 1, "tags": []}]}', 400, "rows[0] lacks the field 'item'"),
        (second_row(colour="red"), 400, "rows[1] has the unknown field 'colour'"),
        *((second_row(price=bad), 400, "rows[1].price") for bad in (np.nan, -np.inf, 10**400, "2", True, [1], {})),
        *((second_row(item=bad), 400, "rows[1].item") for bad in (np.nan, False, {}, [[1]], "\ud800")),
        *((second_row(tags=bad), 400, "rows[1].tags may have at most 1000") for bad in ([1] * 1001, "a|" * 1000 + "a")),
    ]
    train()
    with serving(tmp_path / "published") as client:
        for body, status, message in cases:
            response = client.post("/score", content=body)
            assert response.status_code == status and message in response.json()["error"], response.text
        assert client.get("/score").status_code == 405
        assert len(ask(client, *[ROW] * 999, ROW | {"tags": [1] * 1000, "item": "a \0"})["scores"]) == 1000
        counts = [metrics(client)[f"hotrow_score_seconds_count:{status}"] for status in (200, 400, 413)]
    assert counts == [1, len(cases) - 2, 2]


def test_a_resumed_run_goes_on_publishing(run, train, log, tmp_path, monkeypatch):
    arguments = "--epochs", 3, "--checkpoint-every", 300, "--publish-every", 60, "--export", tmp_path / "model"
    steps = iter(range(8))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):  # with versions after the last checkpoint
        patch.setattr(console.Progress, "advance", lambda *_, **__: next(steps))
        train(*arguments)
    with serving(tmp_path / "published", path=tmp_path / "copy") as client:
        before = ask(client, ROW)
        train(*arguments)
        with hr.Embeddings.follow(tmp_path / "published") as newest:
            wait_until(lambda: client.get("/healthz").json() == {"version": newest.version})
        after, figures = ask(client, ROW), metrics(client)
    assert after["version"] > before["version"] and after["scores"] != before["scores"]
    rows = write_csv(tmp_path / "rows.csv", ROW, [(2.5, 7, "a|b")])
    assert run(score, tmp_path / "model", rows) == [f"{after['scores'][0]:.6f}"]
    assert figures["hotrow_version"] == after["version"]
    assert 0 < figures["hotrow_version_age_seconds"] < 60 and 0 <= figures["hotrow_cache_hit_rate"] <= 1
    with pytest.raises(SystemExit, match="another run has published"):
        run(ranking, log, "--publish", tmp_path / "published")


def test_an_answer_comes_from_one_version(tmp_path):
    """In version n the row is n, and the dense layers subtract n from it, so only a mixture is not 0.5."""

    def publish(n):
        tables.write_rows("item", click_log.hashed(["7"]), np.full((1, 1), n, np.float32))
        layers = {"bottom.0.weight": [[0]], "bottom.0.bias": [1], "top.0.weight": [[0, 1]], "top.0.bias": [-n]}
        weights = {name: np.array(value, np.float32) for name, value in layers.items()}
        tables.publish(tmp_path, safetensors.numpy.save(weights, {"dense": '["price"]', "weight_dtype": "float32"}))

    def ask_until_the_last(client):
        answers = []
        wait_until(
            lambda: answers.append(ask(client, *[{"price": 0, "item": 7}] * 1000)) or answers[-1]["version"] == 30
        )
        return answers

    with hr.Embeddings([hr.Table("item", click_log.TABLE_ROWS, 1)], cache_bytes=1 << 20) as tables:
        publish(1)
        with serving(tmp_path) as client, ThreadPoolExecutor(3) as pool:
            askers = [pool.submit(ask_until_the_last, client) for _ in range(3)]
            for n in range(2, 31):
                publish(n)
                time.sleep(0.01)
            assert {score for each in askers for answer in each.result() for score in answer["scores"]} == {0.5}

            tables.publish(tmp_path, b"something else")
            wait_until(lambda: client.get("/healthz").status_code == 503)
            response = client.post("/score", json={"rows": [{"price": 0, "item": 7}]})
            assert response.status_code == 503 and "version 31 is not a ranking model" in response.json()["error"]
            assert metrics(client)["hotrow_version"] == 31


def test_it_keeps_serving_while_refreshes_fail(train, tmp_path):
    train()
    with serving(tmp_path / "published") as client:
        before = ask(client, ROW)
        (tmp_path / "published").rename(tmp_path / "away")
        wait_until(lambda: metrics(client)["hotrow_refresh_failures_total"] >= 2)
        assert ask(client, ROW) == before and client.get("/healthz").status_code == 200
        (tmp_path / "away").rename(tmp_path / "published")
        train("--epochs", 2)
        wait_until(lambda: ask(client, ROW)["version"] == 2)


def test_the_program_waits_for_a_version_and_serves_on_loopback_without_torch(train, tmp_path):
    code = (
        "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('hotrow.examples.serve', run_name='__main__')"
    )
    command = [sys.executable, "-c", code, tmp_path / "published", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert "waiting for a version" in server.stderr.readline()
            train()
            address = re.search(r"http://127\.0\.0\.1:\d+", next(line for line in server.stderr if "http://" in line))
            with httpx.Client(base_url=address[0], trust_env=False) as client:
                assert ask(client, ROW | {"item": 7.0})["version"] == 1
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.communicate(timeout=30)[1]
        finally:
            server.kill()

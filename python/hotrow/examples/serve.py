"""Serves the newest model that the ranking example has published, over HTTP. It needs no torch."""

import argparse
import functools
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import prometheus_client as prometheus
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import hotrow as hr
from hotrow.examples import console, json_rows
from hotrow.examples.files import BadInput
from hotrow.examples.score import DenseLayers, Scorer

MOST_BODY_BYTES = 1 << 20
REFRESH_SECONDS = 1.0
LATENCY_BUCKETS = 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0


class TooLarge(Exception):
    """A request's body is over the limit."""


class UnusableVersion(ValueError):
    """Something other than the ranking example has published the current version."""


STATUS_OF_ERROR = {BadInput: 400, ClientDisconnect: 400, TooLarge: 413, UnusableVersion: 503}


class Server:
    """`app` is the ASGI application. While it runs, a thread moves `tables` on to each new version."""

    def __init__(self, tables: hr.Embeddings) -> None:
        self._tables = tables
        self._model = functools.lru_cache(maxsize=1)(self._load_model)  # packed once for each version
        self._model(tables.extra)

        self._metrics = registry = prometheus.CollectorRegistry()
        self._latency = prometheus.Histogram(
            "hotrow_score_seconds", "Time to answer /score", ["status"], registry=registry, buckets=LATENCY_BUCKETS
        )
        self._failures = prometheus.Counter("hotrow_refresh_failures", "Refreshes that failed", registry=registry)
        for name, meaning, read in (
            ("hotrow_version", "The version being served", lambda: tables.version or 0),
            ("hotrow_version_age_seconds", "Time since it was published", self._age),
            ("hotrow_cache_hit_rate", "Fraction of rows found in the cache", lambda: tables.stats().hit_rate),
        ):
            prometheus.Gauge(name, meaning, registry=registry).set_function(read)

        routes = [
            Route("/score", self._answer, methods=["POST"]),
            Route("/healthz", self._health),
            Route("/metrics", self._report),
        ]
        self.app = Starlette(routes=routes, lifespan=self._refreshing)

    def _load_model(self, extra: bytes | None) -> tuple[Scorer, DenseLayers]:
        try:
            layers = DenseLayers(extra or b"", "its extra")
            return Scorer(self._tables, layers.weights, layers.dtype), layers
        except (ValueError, KeyError) as error:
            raise UnusableVersion(f"version {self._tables.version} is not a ranking model: {error}") from None

    def _score(self, body: bytes) -> dict[str, Any]:
        rows = json_rows.parse(body)
        with self._tables.hold():  # so that the rows, the dense layers and the number are those of one version
            scorer, layers = self._model(self._tables.extra)
            dense, batch = json_rows.features(rows, layers.numeric, [table.name for table in self._tables.tables])
            return {"scores": scorer(dense, batch).tolist(), "version": self._tables.version}

    async def _answer(self, request: Request) -> Response:
        start, status = time.perf_counter(), 500
        try:
            answer, status = await run_in_threadpool(self._score, await _read_body(request)), 200
        except tuple(STATUS_OF_ERROR) as error:
            answer, status = {"error": str(error)}, STATUS_OF_ERROR[type(error)]
        finally:
            self._latency.labels(status).observe(time.perf_counter() - start)
        return JSONResponse(answer, status)

    def _health(self, _: Request) -> Response:
        with self._tables.hold():
            try:
                self._model(self._tables.extra)
            except UnusableVersion as error:
                return JSONResponse({"error": str(error)}, 503)
            return JSONResponse({"version": self._tables.version})

    def _report(self, _: Request) -> Response:
        return Response(prometheus.generate_latest(self._metrics), media_type=prometheus.CONTENT_TYPE_LATEST)

    def _age(self) -> float:
        try:
            with self._tables.hold():
                return time.time() - self._model(self._tables.extra)[1].saved_at
        except UnusableVersion:
            return float("nan")

    def _refresh_until(self, stop: threading.Event) -> None:
        while not stop.wait(REFRESH_SECONDS):
            try:
                self._tables.refresh()
            except Exception as error:  # whatever the cause, an older version is better than no answer
                self._failures.inc()
                console.note(f"still serving version {self._tables.version}: {error}")

    @asynccontextmanager
    async def _refreshing(self, _: Starlette) -> AsyncIterator[None]:
        thread = threading.Thread(target=self._refresh_until, args=[stop := threading.Event()], daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


async def _read_body(request: Request) -> bytes:
    """Counts the bytes as they come, since a request need not state its length."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BODY_BYTES:
            raise TooLarge(f"the body may have at most {MOST_BODY_BYTES} bytes")
    return bytes(body)


def follow_once_published(url: str, **options: Any) -> hr.Embeddings:
    reported = None
    while True:
        try:
            return hr.Embeddings.follow(url, **options)
        except FileNotFoundError as error:
            if str(error) != reported:
                console.note(f"waiting for a version: {(reported := str(error))}")
            time.sleep(REFRESH_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hotrow.examples.serve", description=__doc__)
    add = parser.add_argument
    add("url", type=console.url, metavar="URL", help="the folder or URL that --publish was given")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s, this machine only)")
    add("--port", type=int, default=8000, metavar="N", help="(default: %(default)s)")
    add("--path", type=console.path, metavar="DIR", help="keep the rows here, and restart from them (default: memory)")
    add("--cache-mib", type=console.positive, default=256, metavar="N", help="the rows' cache (default: %(default)s)")
    options = parser.parse_args()
    if not 0 <= options.port < 2**16:
        parser.error("--port must be from 0 to 65535")
    with follow_once_published(options.url, path=options.path, cache_bytes=options.cache_mib << 20) as tables:
        uvicorn.run(Server(tables).app, host=options.host, port=options.port, access_log=False)


if __name__ == "__main__":
    console.run(main)

"""A real S3 server on loopback, SeaweedFS, and a proxy in front of it that a test can close."""

import json
import os
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

HOST, KEY, SECRET = "127.0.0.1", "test-key", "test-secret"
# Nothing of the user's own account is read, and no metadata service or proxy is asked.
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": HOST,
    "no_proxy": HOST,
}


def options(port, **more):
    endpoint = {"endpoint_url": f"http://{HOST}:{port}", "client_kwargs": {"region_name": "us-east-1"}}
    return {"key": KEY, "secret": SECRET, **endpoint, **more}


def program():
    if (installed := Path(__file__).resolve().parents[2] / "build/seaweedfs/bin/weed").exists():
        return installed
    give_up = pytest.fail if os.environ.get("HOTROW_REQUIRE_S3") == "1" else pytest.skip
    give_up("there is no S3 server to test against; `make seaweedfs` installs one, with micromamba")


def _free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def server(directory):
    """Gives its port, once it listens."""
    services = [f"{name}.port{kind}" for name in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(services, _free_ports(len(services)), strict=True))
    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = {
        **{"ip": HOST, "ip.bind": HOST, "s3.ip.bind": HOST, **ports, "s3.port.iceberg": 0, "s3.iam": "false"},
        **{"master.telemetry": "false", "master.peers": "none", "master.volumeSizeLimitMB": 64},
        **{"dir": ".", "volume.max": 64, "volume.minFreeSpace": 0, "s3": "true", "s3.config": "s3.json"},
        **{"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"},
    }
    command = [program(), "-logtostderr", "server", *(f"-{name}={value}" for name, value in flags.items())]
    variables = {"HOME": str(directory), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # one volume for a bucket
    with (directory / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=directory, env=variables, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not _listens(ports["s3.port"]):
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"SeaweedFS did not start:\n{(directory / 'log').read_text()[-4000:]}")
            time.sleep(0.05)
        yield ports["s3.port"]
    finally:
        process.kill()
        process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Proxy:
    """While it is closed, its port stays its own, and refuses connections."""

    def __init__(self, target):
        self._target, self._sockets, self._threads, self._lock = target, [], [], threading.Lock()
        self._listener = self._bound(0)
        self.port = self._listener.getsockname()[1]
        self.open()

    def open(self, *, answering=True):
        self._listener.listen()
        if answering:
            self._start(self._accept, self._listener)

    def close(self):
        ended, self._listener = self._listener, self._bound(self.port)
        with self._lock:
            sockets, self._sockets = [ended, *self._sockets], []
            for each in sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
        while self._threads:
            self._threads.pop().join()
        for each in sockets:
            each.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._listener.close()

    @staticmethod
    def _bound(port):
        bound = socket.socket()
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        bound.bind((HOST, port))
        return bound

    def _start(self, work, *arguments):
        (thread := threading.Thread(target=work, args=arguments, daemon=True)).start()
        self._threads.append(thread)

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                with self._lock:
                    if listener is not self._listener:
                        return client.close()
                    self._sockets += [client, server := socket.create_connection((HOST, self._target))]
                    self._start(self._pass_on, client, server)
                    self._start(self._pass_on, server, client)

    @staticmethod
    def _pass_on(source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

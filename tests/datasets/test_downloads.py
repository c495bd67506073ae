"""Downloads from a loopback server that misbehaves in each way that a real one does."""

import hashlib
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import pytest

from lwrdg_cli import load_dataset
from lwrdg_cli.datasets import catalogue
from lwrdg_cli.datasets.catalogue import CATALOGUE, CatalogueEntry
from lwrdg_cli.errors import UserError
from tests.commands import invoke_cli
from tests.datasets.support import CLEAN_ARFF, get_read_error
from tests.platforms import needs_posix

CONTENT = CLEAN_ARFF.encode()
PAGE = b"<html>Please sign in</html>"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        fault = self.server.fault
        if fault != "silence":
            body = PAGE if fault in ("error page", "sign-in page") else CONTENT
            self.send_response(503 if fault == "error page" else 200)
            if fault != "cut, with no length":
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:500] if fault.startswith(("cut", "stall")) else body)
        if fault in ("stall", "silence"):
            self.server.stalling.set()
            self.server.finished.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, server.requests, server.stalling, server.finished = "", [], Event(), Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("LWRDG_DATA_URL", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(
            CATALOGUE, "toy", CatalogueEntry("toy", 36, 4, 2, hashlib.sha256(CONTENT).hexdigest(), "")
        )
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


def test_fetch_downloads_once(server, tmp_path):
    directory = tmp_path / "new directory"
    assert invoke_cli("data", "fetch", "toy", "--data-dir", directory).stdout == f"{directory / 'toy.arff'}\n"
    X, Y = load_dataset("toy", directory)
    assert (X.shape, Y.shape) == ((36, 4), (36, 2))
    assert server.requests == ["/toy.arff"]


@needs_posix
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_fetch_respects_umask(server, tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        assert catalogue.fetch_dataset("toy", tmp_path).stat().st_mode & 0o777 == mode
    finally:
        os.umask(before)


def test_fetch_reports_tls_failure(server, tmp_path, monkeypatch):
    monkeypatch.setenv("LWRDG_DATA_URL", server.url.replace("http:", "https:"))
    # In place of a TLS handshake, the server answers at once in plain text.
    monkeypatch.setattr(Handler, "handle", lambda self: self.wfile.write(self.rfile.read1() and PAGE))
    assert "certificate" in get_read_error("data", "fetch", "toy", "--data-dir", tmp_path)


def test_fetch_defaults_to_user_cache(server, tmp_path, monkeypatch):
    monkeypatch.delenv("LWRDG_DATA_DIR", raising=False)
    monkeypatch.setattr(catalogue, "user_cache_path", lambda name: tmp_path / name)
    assert catalogue.fetch_dataset("toy") == tmp_path / "lwrdg" / "datasets" / "toy.arff"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("cut", "the connection was cut"),
        ("cut, with no length", "wrong checksum"),
        ("error page", "the server answered 503"),
        ("sign-in page", "wrong checksum"),
        ("stall", "stalled"),
        ("silence", "stalled"),
    ],
)
def test_failed_fetch_leaves_no_file(server, tmp_path, monkeypatch, fault, cause):
    server.fault = fault
    with monkeypatch.context() as patch:
        if cause == "stalled":
            patch.setattr(catalogue, "READ_TIMEOUT_SECONDS", 0.3)
        message = get_read_error("data", "fetch", "toy", "--data-dir", tmp_path)
    assert cause in message
    assert f"download {server.url}/toy.arff and save it as {tmp_path / 'toy.arff'}" in message
    assert not list(tmp_path.iterdir())
    server.fault = ""
    assert catalogue.fetch_dataset("toy", tmp_path).read_bytes() == CONTENT


def test_killed_fetch_leaves_no_dataset(server, tmp_path):
    server.fault = "stall"
    command = [sys.executable, "-m", "lwrdg_cli", "data", "fetch", "enb", "--data-dir", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        was_downloading = server.stalling.wait(120)
        process.kill()
    assert was_downloading
    assert not (tmp_path / "enb.arff").exists()


def test_fetch_keeps_modified_file(server, tmp_path):
    edited = CONTENT.replace(b"3.1,", b"3.2,")
    (tmp_path / "toy.arff").write_bytes(edited)
    with pytest.raises(UserError, match="is not the paper's toy"):
        load_dataset("toy", tmp_path)
    assert (tmp_path / "toy.arff").read_bytes() == edited
    assert not server.requests


def test_fetch_reports_unwritable_directory(server, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write" in get_read_error(
        "data", "fetch", "toy", "--data-dir", tmp_path / "file" / "directory"
    )

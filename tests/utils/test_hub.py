"""Downloads, from a server on the loopback interface and from file URLs."""

import hashlib
import http.server
import os
import pickle
import threading
import urllib.error

import pytest

import stridewise as torch
from stridewise import hub
from stridewise.utils import _downloads, _progress, model_zoo

BODY = bytes(range(256)) * 5000


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response({"/moved": 302, "/missing": 404}.get(self.path, 200))
        self.send_header("Location", "/whole")
        if self.path != "/unmeasured":
            self.send_header("Content-Length", str(len(BODY) if self.path != "/moved" else 0))
        self.end_headers()
        self.wfile.write({"/cut": BODY[:999], "/moved": b"", "/missing": b""}.get(self.path, BODY))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(_downloads, "_chosen_dir", None)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))


@pytest.mark.parametrize("route", ["whole", "moved", "unmeasured"])
def test_a_download_arrives(server, tmp_path, route, capsys):
    prefix = hashlib.sha256(BODY).hexdigest()[:8]
    hub.download_url_to_file(f"{server}/{route}", tmp_path / "file", prefix, progress=False)
    assert (tmp_path / "file").read_bytes() == BODY and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("route", "prefix", "error", "message"),
    [
        ("cut", None, RuntimeError, "ended after 999 of"),
        ("whole", "0123", RuntimeError, "invalid hash value"),
        ("missing", None, urllib.error.HTTPError, "404"),
    ],
)
def test_a_failed_download_leaves_the_old_file(server, tmp_path, route, prefix, error, message):
    (tmp_path / "file").write_text("old")
    with pytest.raises(error, match=message):
        hub.download_url_to_file(f"{server}/{route}", tmp_path / "file", prefix)
    assert os.listdir(tmp_path) == ["file"] and (tmp_path / "file").read_text() == "old"


def test_progress_shows_without_tqdm(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_downloads, "tqdm", _progress.PlainBar)
    hub.download_url_to_file(f"{server}/whole", tmp_path / "file")
    assert capsys.readouterr().err.endswith("\r100.0%\n")


def test_the_cache_is_where_pytorchs_is(tmp_path, monkeypatch):
    theirs = pytest.importorskip("torch").hub
    assert hub.get_dir() == theirs.get_dir() == str(tmp_path / "home" / "hub")
    monkeypatch.delenv("TORCH_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", "~/elsewhere")
    assert hub.get_dir() == theirs.get_dir()
    hub.set_dir(tmp_path)
    assert hub.get_dir() == str(tmp_path)


def test_weights_are_checked_and_fetched_once(tmp_path):
    source = tmp_path / "weights"
    torch.save({"w": torch.ones(2)}, source, format="pytorch")
    name = f"net-{hashlib.sha256(source.read_bytes()).hexdigest()[:8]}.pth"
    with pytest.raises(RuntimeError, match="invalid hash"):
        hub.load_state_dict_from_url(source.as_uri(), check_hash=True, file_name="net-00ff.pth")
    url = source.rename(tmp_path / name).as_uri()
    assert hub.load_state_dict_from_url(url, check_hash=True)["w"].tolist() == [1, 1]
    (tmp_path / name).unlink()
    assert model_zoo.load_url(url, map_location="meta")["w"].is_meta
    assert os.listdir(tmp_path / "home" / "hub" / "checkpoints") == [name]


def test_a_download_runs_no_code_unless_it_is_trusted(tmp_path):
    torch.save(torch.nn.ReLU(), tmp_path / "layer")
    url = (tmp_path / "layer").as_uri()
    with pytest.raises(pickle.UnpicklingError, match="ReLU"):
        hub.load_state_dict_from_url(url)
    assert type(hub.load_state_dict_from_url(url, weights_only=False)) is torch.nn.ReLU

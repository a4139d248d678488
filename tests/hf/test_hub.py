"""Finding a config, against a hub that these tests serve on loopback."""

import functools
import http.server
import json
import socket
import threading

import huggingface_hub
import pytest

from ropewalk import _hub as hub

BODY = b'{"model_type": "llama"}'
ANSWERS = {
    "open": (200, {"ETag": '"abc"', "X-Repo-Commit": "0" * 40}),
    "gated": (403, {"X-Error-Code": "GatedRepo"}),
    "missing": (404, {"X-Error-Code": "RepoNotFound"}),
    "bare": (404, {"X-Error-Code": "EntryNotFound"}),
    "forbidden": (403, {}),
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers = ANSWERS[self.path.split("/")[2]]
        self.send_response(status)
        for header in (*headers.items(), ("Content-Length", str(len(BODY)))):
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(BODY)


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    def point(port):
        options = {"endpoint": f"http://127.0.0.1:{port}", "cache_dir": tmp_path, "token": False}
        monkeypatch.setattr(hub, "hf_hub_download", functools.partial(huggingface_hub.hf_hub_download, **options))

    return point


@pytest.fixture
def served(point_at):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(server.server_port)
        yield
        server.shutdown()


@pytest.mark.usefixtures("served")
def test_a_hub_id_is_downloaded():
    assert hub.read_config("team/open") == {"model_type": "llama"}


@pytest.mark.usefixtures("served")
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("team/gated", "is gated"),
        ("team/missing", "neither a folder nor a model"),
        ("team/bare", "has no config.json"),
        ("team/forbidden", "answers 403"),
        ("no/such/folder", "does not exist"),
        ("config.json", "does not exist"),
    ],
)
def test_each_failure_names_its_cause(name, cause):
    with pytest.raises(OSError, match=f"{name}.*{cause}"):
        hub.read_config(name)


def test_no_network(point_at, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
    with socket.socket() as deaf:  # bound but not listening, so it refuses
        deaf.bind(("127.0.0.1", 0))
        point_at(deaf.getsockname()[1])
        with pytest.raises(ConnectionError, match="cannot be reached"):
            hub.read_config("team/open")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    config = {"model_type": "llama", "name": "繩"}
    (tmp_path / "config.json").write_text(json.dumps(config, ensure_ascii=False), encoding, newline="\r\n")
    assert hub.read_config(tmp_path) == hub.read_config(str(tmp_path / "config.json")) == config


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "not valid JSON"), ("[1]", "a JSON list"), ("[" * 10**5, "JSON")], ids=len
)
def test_broken_json(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        hub.read_config(tmp_path)


def test_weights_named_as_a_config_are_refused_unread(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(10**9)
    with pytest.raises(ValueError, match="too large for a config"):
        hub.read_config(tmp_path / "model.safetensors")

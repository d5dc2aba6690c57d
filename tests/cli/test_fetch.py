"""The installed command and the real Hub client, against a small Hub on loopback."""

import hashlib
import json
import re
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

COMMIT = "c" * 40
SPARE = {"README.md": b"#", "pytorch_model.bin": b"old", "tf_model.h5": b"tf", "onnx/config.json": b"{}"}
INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}).encode()
MODULES = json.dumps([{"type": "any", "path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")]).encode()
REPOSITORIES = {
    "org/adapter": {
        "adapter_config.json": b'{"base_model_name_or_path": "org/base"}',
        "adapter_model.safetensors": b"adapter",
        "optimizer.pt": b"optimizer",
    },
    "org/shared": {
        "adapter_config.json": b'{"base_model_name_or_path": "org/slow"}',
        "adapter_model.safetensors": b"adapter",
        "adapter_model.bin": b"old",
        "training_args.bin": b"arguments",
        "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
        "checkpoint-5/adapter_model.safetensors": b"earlier",
    },
    "org/base": SPARE
    | {"config.json": b"{}", "model.safetensors.index.json": INDEX, "consolidated.safetensors": b"whole"}
    | {"model-1.safetensors": b"one", "model-2.safetensors": b"two"},
    "org/words": SPARE | {"tokenizer.json": b"{}", "model.safetensors": b"weights"},
    "org/handler": {"handler.py": b"pass", "assets/labels.csv": b"cat"},
    "org/dense": SPARE
    | {"config.json": b"{}", "model.safetensors": b"weights", "modules.json": MODULES, "1_Pooling/config.json": b"{}"}
    | {"2_Dense/config.json": b"{}", "2_Dense/model.safetensors": b"new", "2_Dense/pytorch_model.bin": b"old"},
    "org/slow": {"config.json": b"{}", "model.safetensors": bytes(32 * 2**20)},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        repository, action, file = re.match(r"(?:/api/models)?/(\w+/\w+)/(\w+)/\w+/?([^?]*)", self.path).groups()
        if (files := REPOSITORIES.get(repository)) is None:
            self.answer(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        elif action == "revision":
            self.answer(json.dumps({"id": repository, "sha": COMMIT}).encode())
        elif action == "tree":
            tree = [{"type": "file", "path": path, "size": len(files[path]), "oid": oid(files[path])} for path in files]
            self.answer(json.dumps(tree).encode())
        else:
            self.answer(files[file], 200, {"X-Repo-Commit": COMMIT, "ETag": oid(files[file])})

    do_HEAD = do_GET

    def answer(self, body, status=200, headers=()):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            time.sleep(3.1 if len(body) > 2**20 else 0)  # long enough for a report of progress
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def oid(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def fetch(installed, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        places = {"HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_TOKEN": ""}
        yield partial(
            installed, "fetch", HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HUB_OFFLINE="0", **places
        )
        hub.shutdown()


def cached(name):
    folder = Path("cache", f"models--org--{name}", "snapshots", COMMIT)
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_it_takes_what_is_needed_offline_and_no_more(fetch, config):
    tuned = {"family": "causal", "source": "org/adapter", "tokenizer": "org/words", "adapters": {"a": "org/shared"}}
    vectors = {"family": "embedding", "source": "org/dense"}
    path = config({"tuned": tuned, "own": {"family": "handler", "source": "org/handler"}, "vectors": vectors})
    online = fetch(path)
    assert (online.returncode, online.stderr) == (0, "")
    assert cached("adapter") == {"adapter_config.json", "adapter_model.safetensors"}
    assert cached("base") == {
        "config.json",
        "model.safetensors.index.json",
        "model-1.safetensors",
        "model-2.safetensors",
    }
    assert cached("shared") == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "additional_chat_templates/tool_use.jinja",
    }
    assert cached("slow") == set()
    assert cached("words") == {"tokenizer.json"}
    assert cached("handler") == {"handler.py", "assets/labels.csv"}
    layers = {"1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"}
    assert cached("dense") == {"config.json", "model.safetensors", "modules.json"} | layers
    offline = fetch(path, HF_HUB_OFFLINE="1")
    assert (offline.returncode, offline.stdout) == (0, online.stdout)


def test_it_shows_progress_and_goes_on_after_a_missing_model(fetch, config):
    result = fetch(config({name: {"family": "causal", "source": f"org/{name}"} for name in ("missing", "slow")}))
    *progress, last = result.stderr.splitlines()
    assert result.returncode == 1
    assert last.startswith("modelyard: missing: 'org/missing' is neither a folder nor a repository on the Hub")
    assert re.fullmatch(r"Downloading org/slow: \d+ of 32 MB", progress[0])
    assert cached("slow") == {"config.json", "model.safetensors"}

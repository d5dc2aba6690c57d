"""The installed `modelyard batch` as a process: signals, a terminal, and a real model behind the real API."""

import os
import pty
import signal
import subprocess
import sys
import termios
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.cli import test_batch_support as support
from tests.cli.test_batch_support import chat_row, codes, numbered, outputs, results, write_rows
from tests.support.local import serve_locally

server = pytest.fixture(support.mock_server, name="server")

KEY = "secret"
SHORT = ("--set", "max_tokens=4", "--set", "temperature=0")


@pytest.fixture(scope="module")
def real_url(llama):
    """The same Llama with a chat template and without."""
    bare = llama.with_name("llama-without-template")
    bare.mkdir()
    for file in llama.iterdir():
        if file.name != "chat_template.jinja":
            (bare / file.name).symlink_to(file)
    models = {name: {"family": "causal", "source": str(folder)} for name, folder in [("chat", llama), ("base", bare)]}
    with serve_locally({"models": models}, KEY) as url:
        yield url


@pytest.fixture
def real(real_url, monkeypatch):
    monkeypatch.setenv("MODELYARD_API_KEY", KEY)
    with httpx.Client(base_url=real_url, headers={"x-api-key": KEY}) as client:
        yield client


@contextmanager
def under_way(*options, **streams):
    """Yields the command's process once it has written three results."""
    command = [Path(sys.executable).with_name("modelyard"), "batch", "in.jsonl", "out.jsonl", *options]
    with subprocess.Popen(command, **streams) as process:
        try:
            deadline = time.monotonic() + 60
            while not Path("out.jsonl").exists() or Path("out.jsonl").read_bytes().count(b"\n") < 3:
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.005)
            yield process
        finally:
            process.kill()


def test_a_second_run_after_a_kill_does_only_what_is_missing(modelyard, real, real_url):
    write_rows(*numbered(60))
    options = ("--url", real_url, "--model", "chat", *SHORT)
    with under_way(*options, "--concurrency", "1") as process:
        process.kill()
    before = results()
    assert 3 <= len(before) < 60
    assert modelyard("batch", "in.jsonl", "out.jsonl", *options).returncode == 0
    assert results()[: len(before)] == before  # with the same request ids, so they were not sent again
    assert [result["input"]["prompt"] for result in results()] == numbered(60)
    for number in (0, 59):
        reply = real.post(support.CHAT, json=chat_row(f"prompt {number}", max_tokens=4, temperature=0)["body"])
        assert outputs()[number] == reply.json()["choices"][0]["message"]["content"] != ""


def test_a_model_without_a_template_continues_the_prompt(modelyard, real, real_url):
    write_rows("one, two", {"messages": [{"role": "user", "content": "one, two"}]})
    assert modelyard("batch", "in.jsonl", "out.jsonl", "--url", real_url, "--model", "base", *SHORT).returncode == 0
    [reply] = real.post("/models/base", json={"inputs": "one, two", "parameters": {"max_new_tokens": 4}}).json()
    assert outputs() == [reply["generated_text"]] * 2


def test_requests_get_the_real_apis_replies_and_errors(modelyard, real, real_url):
    tgi = {"url": "/models/base/generate", "body": {"inputs": ""}}
    write_rows(chat_row("a", max_tokens=2, stream=True), chat_row("b", model="gpt"), tgi)
    assert modelyard("batch", "in.jsonl", "out.jsonl", "--url", real_url).returncode == 1
    assert codes() == [None, "model_not_found", "validation"]
    response = results()[0]["response"]
    assert response["request_id"] and response["body"]["usage"]["completion_tokens"] == 2


def test_a_terminal_gets_a_bar_and_ctrl_c_keeps_the_results(server):
    server.seconds = lambda body: 0 if len(server.posts) <= 3 else 60
    write_rows(*numbered(10))
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with under_way("--url", server.url, "--model", "chat", stderr=terminal) as process:
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    shown = os.read(screen, 2**16).decode()
    os.close(screen)
    os.close(terminal)
    assert "\r 30%|" in shown and "Stopped at 3 of 10 rows" in shown and "Traceback" not in shown
    assert codes() == [None] * 3


def test_the_command_imports_nothing_heavy():
    code = "import sys, deployments.cli.main, deployments.cli.batch; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "aiohttp" in modules and not {"torch", "transformers", "ray"} & set(modules)

"""How `modelyard batch` treats a server that is busy, loading, broken or gone."""

import asyncio
import socket
from itertools import pairwise
from pathlib import Path

import pytest
from aiohttp import web

from deployments.protocol.errors import OutOfAttempts
from tests.cli import test_batch_support as support
from tests.cli.test_batch_support import chat_row, codes, numbered, outputs, refusal, results, write_rows

server = pytest.fixture(support.mock_server, name="server")
batch = pytest.fixture(support.batch_command, name="batch")

MODEL = ("--model", "chat")


@pytest.mark.parametrize(("options", "least", "most"), [((), 65, 512), (("--concurrency", 40), 40, 40)])
def test_more_is_sent_while_the_server_takes_it(batch, server, options, least, most):
    server.seconds = 0.2
    write_rows(*numbered(200))
    assert batch(*MODEL, *options).returncode == 0
    assert least <= server.most_running <= most


def test_no_more_is_sent_once_requests_mostly_queue(batch, server):
    server.seconds, server.headers = 0.1, {"Server-Timing": "queue;dur=60000.0, decoding;dur=5.0"}
    write_rows(*numbered(100))
    assert batch(*MODEL).returncode == 0
    assert server.most_running <= 32


def test_a_small_queue_is_kept_full_with_few_refusals(batch, server):
    server.seconds, server.capacity = 0.01, 4
    write_rows(*numbered(200))
    assert batch(*MODEL).returncode == 0
    assert outputs() == [prompt.upper() for prompt in numbered(200)]
    assert server.most_running == 4 and 0 < server.refused < 100


def test_a_server_that_refuses_everything_gets_one_request_for_each_retry_after(batch, server):
    def refuse_for_a_while(request, body):
        return refusal(429, "Full.", **{"Retry-After": "0.1"}) if len(server.posts) <= 11 else None

    server.intercept = refuse_for_a_while
    write_rows(*numbered(20))
    assert batch(*MODEL, "--concurrency", 4).returncode == 0
    assert len(server.posts) == 11 + 20
    assert min(later - earlier for earlier, later in pairwise(server.times[4:12])) >= 0.09


def test_a_model_that_is_loading_is_waited_for(batch, server):
    card = server.cards["chat"]
    card["state"] = "loading"

    def load(request, body):
        asyncio.get_running_loop().call_later(0.4, card.update, {"state": "ready"})
        return refusal(503, "Not ready.") if card["state"] == "loading" else None

    server.intercept = load
    write_rows(chat_row("a"))
    assert batch().returncode == 0
    assert len(server.posts) == 2


def test_a_failed_model_fails_its_own_requests_but_stops_a_file_of_prompts(batch, server):
    server.cards["t5"]["state"] = "failed"
    server.intercept = lambda request, body: refusal(503, "No weights.", "x") if "t5" in f"{request}{body}" else None
    write_rows(chat_row("a", model="t5"), chat_row("b"))
    assert batch().returncode == 1
    assert (codes(), len(server.posts)) == (["x", None], 2)
    write_rows(*numbered(100))
    done = batch("--model", "t5", output="other.jsonl")
    assert done.returncode == 1 and done.stderr.count("modelyard: No weights.") == 1
    assert not Path("other.jsonl").exists()


@pytest.mark.parametrize(
    ("reply", "code", "attempts"),
    [
        (lambda request: refusal(400, "Too long.", "context_length_exceeded"), "context_length_exceeded", 1),
        (lambda request: web.json_response({"error": "No.", "error_type": "validation"}, status=422), "validation", 1),
        (lambda request: refusal(503, OutOfAttempts.of("chat", 3).message, "lost"), "lost", 1),
        (lambda request: web.Response(status=502, text="<html>"), "http_502", 5),
        (lambda request: web.Response(status=307, headers={"Location": "/elsewhere"}), "http_307", 1),
        (lambda request: web.Response(text="data: {}"), "invalid_reply", 1),
        (lambda request: web.json_response({}), "invalid_reply", 1),
        (lambda request: request.transport.abort() or web.Response(), "connection_error", 5),
    ],
)
def test_a_rows_own_failure(batch, server, reply, code, attempts):
    server.intercept = lambda request, body: reply(request) if "bad" in str(body) else None
    write_rows("bad", "good")
    assert batch(*MODEL).returncode == 1
    assert (codes(), server.prompts.count("bad")) == ([code, None], attempts)


def test_a_server_that_goes_away_stops_the_run_and_fails_no_row(batch, server):
    def go_away(request, body):
        if len(server.posts) > 3:
            server.stopping = asyncio.ensure_future(server.site.stop())
            request.transport.abort()

    server.intercept = go_away
    write_rows(*numbered(50))
    done = batch(*MODEL, "--concurrency", 1)
    assert done.returncode == 1 and done.stderr.count("modelyard: No reply from") == 1
    assert "Stopped at 3 of 50 rows" in done.stderr and codes() == [None] * 3


def test_a_server_that_is_down_is_one_message(batch):
    write_rows(chat_row("a"))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        done = batch("--url", f"127.0.0.1:{silent.getsockname()[1]}")
    [message] = done.stderr.splitlines()
    assert done.returncode == 1 and "is the server running" in message
    assert not Path("out.jsonl").exists()


@pytest.mark.parametrize(
    ("key", "model", "path", "message"),
    [
        ("", "chat", "", "needs a key: set MODELYARD_API_KEY"),
        ("wrong", "chat", "", "refused the key"),
        ("secret", "chta", "", "The models are: chat"),
        ("secret", "chat", "/other", "not a modelyard server"),
    ],
)
def test_a_wrong_key_model_or_address_is_one_message(batch, server, monkeypatch, key, model, path, message):
    server.key = "secret"
    monkeypatch.setenv("MODELYARD_API_KEY", key)
    write_rows(*"abc")
    done = batch("--model", model, "--url", server.url + path)
    note, line = done.stderr.splitlines()
    assert note == "The prompts are under 'prompt'."
    assert done.returncode == 1 and message in line
    assert server.posts == []


def test_the_url_of_an_openai_client_works_and_a_log_gets_plain_lines(batch, server):
    write_rows(*"abc")
    done = batch(*MODEL, "--url", f"{server.url}/v1/")
    assert len(results()) == 3
    *_, progress, summary = done.stderr.splitlines()
    assert "3/3" in progress and "\r" not in done.stderr
    assert summary == "Every row has its result in out.jsonl: 3 in all."

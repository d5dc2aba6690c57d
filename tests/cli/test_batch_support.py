"""What the tests of `modelyard batch` share: a mock server, and helpers for its files."""

import asyncio
import json
import threading
import time
from pathlib import Path

from aiohttp import web

CHAT = "/v1/chat/completions"
LABELS = [{"label": "good", "score": 0.9}, {"label": "bad", "score": 0.1}]
FAMILIES = {"chat": "causal", "t5": "seq2seq", "embed": "embedding", "judge": "classifier", "custom": "handler"}


def refusal(status, message, code=None, **headers):
    return web.json_response({"error": {"message": message, "code": code}}, status=status, headers=headers)


class MockServer:
    """Answers a prompt with the same text in capitals. `intercept(request, body)` may give another reply."""

    def __init__(self):
        self.cards = {
            name: {"id": name, "family": family, "state": "ready", "has_chat_template": name == "chat"}
            for name, family in FAMILIES.items()
        }
        self.key = self.intercept = self.capacity = None
        self.seconds = 0
        self.headers = {"X-Request-ID": "abc"}
        self.posts, self.times = [], []
        self.running = self.most_running = self.refused = 0

    @property
    def prompts(self):
        return [body["messages"][-1]["content"] for _, body in self.posts]

    async def handle(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return refusal(401, "The API key is missing or wrong.")
        if request.method == "GET":
            return self._describe(request.path)
        body = await request.json()
        self.posts.append((request.path, body))
        self.times.append(time.monotonic())
        if self.intercept and (reply := self.intercept(request, body)) is not None:
            return reply
        if self.running == self.capacity:
            self.refused += 1
            return refusal(429, "The queue is full.", **{"Retry-After": "0.1"})
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        await asyncio.sleep(self.seconds(body) if callable(self.seconds) else self.seconds)
        self.running -= 1
        return web.json_response(self._answer(request.path, body), headers=self.headers)

    def _describe(self, path):
        if path == "/v1/models":
            return web.json_response({"data": list(self.cards.values())})
        if card := self.cards.get(path.removeprefix("/v1/models/")):
            return web.json_response(card)
        return refusal(404, "The model does not exist. The models are: chat.")

    def _answer(self, path, body):
        if path == CHAT:
            return {"choices": [{"message": {"content": body["messages"][-1]["content"].upper()}}] * body.get("n", 1)}
        if path.endswith("/generate"):
            return {"generated_text": str(body["inputs"]).upper()}
        if path == "/v1/embeddings":
            return {"data": [{"embedding": [0.5, len(body["input"])]}]}
        if path == "/models/judge":
            return LABELS if "parameters" in body else [LABELS]
        return {"echo": body}


def mock_server(monkeypatch):
    """A fixture. It also shortens the command's pauses."""
    monkeypatch.setattr("deployments.cli.batch.retries.PAUSE_SECONDS", 0.01)
    monkeypatch.delenv("MODELYARD_API_KEY", raising=False)
    mock, loop = MockServer(), asyncio.new_event_loop()
    app = web.Application(client_max_size=2**24)
    app.router.add_route("*", "/{path:.*}", mock.handle)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    loop.run_until_complete(runner.setup())
    mock.site = web.TCPSite(runner, "127.0.0.1", 0, backlog=1024)
    loop.run_until_complete(mock.site.start())
    mock.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield mock
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def batch_command(modelyard, server):
    """A fixture that runs the command against the mock server."""

    def run(*options, source="in.jsonl", output="out.jsonl"):
        return modelyard("batch", source, output, "--url", server.url, *options)

    return run


def chat_row(text, custom_id=None, **body):
    body = {"model": "chat", "messages": [{"role": "user", "content": text}]} | body
    return {"custom_id": custom_id or text, "method": "POST", "url": CHAT, "body": body}


def write_rows(*rows, path="in.jsonl"):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def numbered(count):
    return [f"prompt {number}" for number in range(count)]


def results(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def outputs():
    return [result["output"] for result in results()]


def codes():
    return [result["error"] and result["error"]["code"] for result in results()]

"""What holds on every route: bodies, errors, the key, the request id, limits, deadlines and disconnects."""

import asyncio
import json
import logging

import pytest

from deployments.api import gateway
from deployments.protocol import errors
from tests.api.scripted import USER, connect, events, make_app

GENERATING = {
    "/models/chat": {"inputs": "Hi"},
    "/v1/completions": {"prompt": "Hi"},
    "/models/chat/v1/chat/completions": {"messages": USER},
    "/v1/responses": {"input": "Hi"},
}
TEXT = '{"inputs": "café", "parameters": null}'


def message_of(error):
    return error["error"] if isinstance(error["error"], str) else error["error"]["message"]


@pytest.mark.parametrize(
    ("content", "content_type"),
    [
        (TEXT.encode(), ""),
        (TEXT.encode(), "application/x-www-form-urlencoded"),
        (TEXT.encode(), "text/plain; charset=ISO-8859-1"),
        (TEXT.encode("latin-1"), 'application/json; charset="ISO-8859-1"'),
        (f"\r\n {TEXT}\r\n".encode("utf-8-sig"), "application/json; charset=utf-8"),
        (TEXT.encode("utf-16"), "application/json"),
        (TEXT.encode("utf-16-be"), "application/octet-stream"),
    ],
)
async def test_bodies_as_people_send_them(client, backend, content, content_type):
    assert (await client.post("/", content=content, headers={"content-type": content_type})).status_code == 200
    assert backend.request.prompt == "café"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"inputs=Hi", "not valid JSON"),
        (b'{"inputs": "Hi",}', "line 1 column"),
        (rb'{"inputs": "\ud800"}', "not valid JSON"),
        (TEXT.encode("latin-1"), "UTF-8"),
        (b'["Hi"]', "JSON object"),
        (b'{"inputs": "Hi", "top_p": NaN}', "top_p"),
        (b'{"inputs": "Hi", "grammar": {"type": "json", "value": {"maximum": NaN}}}', "grammar"),
        (b"[" * 100_000, "limits.json_depth"),
    ],
    ids=range(9),
)
async def test_unreadable_bodies(client, content, cause):
    reply = await client.post("/", content=content)
    assert reply.status_code == 422
    assert cause in reply.json()["error"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "status", "error_type", "openai_status"),
    [
        (errors.InvalidRequest, 422, "validation", 400),
        (errors.TooLarge, 413, "validation", 413),
        (errors.Overloaded, 429, "overloaded", 429),
        (errors.Unavailable, 503, "unavailable", 503),
        (errors.GenerationFailed, 424, "generation", 500),
    ],
)
async def test_a_failure_before_the_first_event_has_its_status(
    client, backend, stream, error, status, error_type, openai_status
):
    backend.fail_after = 0, error("Why.", "field")
    for path, body in GENERATING.items():
        reply = await client.post(path, json=body | {"stream": stream})
        assert ("retry-after" in reply.headers) == (status in (429, 503))
        if "/v1/" in path:
            assert reply.status_code == openai_status
            assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
            assert (message_of(reply.json()), reply.json()["error"]["param"]) == ("Why.", "field")
        else:
            assert (reply.status_code, reply.json()) == (status, {"error": "Why.", "error_type": error_type})


@pytest.mark.parametrize("path", GENERATING)
async def test_a_stream_never_ends_silently(client, backend, path):
    body = GENERATING[path] | {"stream": True}
    backend.reason = None
    assert "before its reply was complete" in message_of(events(await client.post(path, json=body))[-1])
    backend.fail_after = 1, errors.GenerationFailed("Broke.")
    assert message_of(events(await client.post(path, json=body))[-1]) == "Broke."


async def test_a_bug_shows_the_caller_only_the_request_id(client, backend, caplog):
    backend.fail_after = 0, KeyError("/srv/secret")
    reply = await client.post("/", json={"inputs": "Hi"}, headers={"x-request-id": "trace-7"})
    assert reply.status_code == 500
    assert "trace-7" in reply.text and "secret" not in reply.text
    assert "trace-7" in caplog.text and "KeyError" in caplog.text


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/nothing", 404), ("GET", "/v1/nothing", 404), ("PUT", "/v1/completions", 405), ("GET", "/ui/no.js", 404)],
)
async def test_unknown_routes_have_our_shapes(client, method, path, status):
    reply = await client.request(method, path)
    assert reply.status_code == status
    assert isinstance(reply.json()["error"], dict if "/v1/" in path else str)


async def test_request_ids_and_no_prompts_in_the_log(client, backend, caplog):
    caplog.set_level(logging.DEBUG, "deployments")
    reply = await client.post("/", json={"inputs": "Hi"}, headers={"x-request-id": "mine"})
    assert reply.headers["x-request-id"] == backend.request.id == "mine"
    backend.fail_after = 0, errors.InvalidRequest("The template refused 'my diary'.")
    reply = await client.post("/", json={"inputs": "my diary"}, headers={"x-request-id": "not one"})
    assert reply.headers["x-request-id"] == backend.request.id != "not one"
    assert backend.request.id in caplog.text and "diary" not in caplog.text


async def test_the_key_guards_every_route_of_a_model(backend):
    client = connect(backend, api_key="sesame")
    document = await client.get("/openapi.json")
    assert "eyes" not in document.text and '"chat"' not in document.text
    for path, operations in document.json()["paths"].items():
        for header in ("", "Bearer wrong", "Basic sesame", "Bearer sésame".encode()):
            reply = await client.request(next(iter(operations)), path, headers={"authorization": header})
            assert reply.status_code == (200 if path == "/health" else 401), path
    assert (await client.get("/v1/models", headers={"authorization": "bearer sesame"})).status_code == 200
    for path in ("/docs", "/docs/static/swagger-ui.css", "/ui", "/ui/"):
        assert (await client.get(path, follow_redirects=True)).status_code == 200


async def test_cors_is_a_setting(client, backend):
    origin = {"origin": "https://app.example"}
    assert "access-control-allow-origin" not in (await client.get("/info", headers=origin)).headers
    client = connect(backend, api_key="sesame", ingress={"cors_origins": ["https://app.example"]})
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    assert (await client.options("/", headers=origin | asking)).status_code == 200
    assert (await client.post("/", headers=origin)).headers["access-control-allow-origin"] == "https://app.example"


def frames(count):
    return [{"role": "user", "content": [{"video": ["a"] * count}]}]


@pytest.mark.parametrize(
    ("key", "limit", "route", "make"),
    [
        ("json_depth", 5, "", lambda n: {"inputs": "a", "user": json.loads("[" * (n - 1) + "]" * (n - 1))}),
        ("json_items", 20, "/v1/completions", lambda n: {"prompt": [1] * (n - 1)}),
        ("messages", 3, "/v1/chat/completions", lambda n: {"messages": USER * n}),
        ("messages", 3, "/v1/responses", lambda n: {"input": USER * n}),
        ("messages", 3, "", lambda n: {"inputs": USER * n}),
        ("messages", 3, "", lambda n: {"inputs": [{"role": "user", "content": ["a"] * (21 + n)}]}),
        ("prompts", 3, "/v1/completions", lambda n: {"prompt": ["a"] * n}),
        ("prompts", 3, "", lambda n: {"inputs": ["a"] * n}),
        ("tokenize_characters", 3, "/tokenize", lambda n: {"inputs": "a" * n}),
        ("images", 2, "", lambda n: {"inputs": [{"role": "user", "content": {"image": "a"}}] * n}),
        ("video_frames", 2, "", lambda n: {"inputs": frames(n)}),
        ("n", 2, "/v1/completions", lambda n: {"prompt": "a", "n": n}),
        ("n", 2, "", lambda n: {"inputs": "a", "best_of": n}),
        ("beams", 2, "", lambda n: {"inputs": "a", "num_beams": n}),
        ("stops", 2, "", lambda n: {"inputs": "a", "stop": ["x"] * n}),
        ("stop_characters", 2, "", lambda n: {"inputs": "a", "stop": "x" * n}),
        ("logprobs", 2, "/v1/completions", lambda n: {"prompt": "a", "logprobs": n}),
        ("logprobs", 2, "", lambda n: {"inputs": "a", "top_n_tokens": n}),
        ("listed_tokens", 2, "", lambda n: {"inputs": "a", "bad_words_ids": [[1] * n]}),
        ("listed_tokens", 2, "", lambda n: {"inputs": "a", "logit_bias": dict.fromkeys(range(n), 1)}),
        ("new_tokens", 9, "/v1/responses", lambda n: {"input": "a", "max_output_tokens": n}),
        ("schema_bytes", 9, "", lambda n: {"inputs": "a", "grammar": {"type": "regex", "value": "a" * (n - 2)}}),
        ("schema_bytes", 99, "", lambda n: {"inputs": "a", "tools": [{"name": "a" * (n - 44)}]}),
    ],
)
async def test_each_limit_admits_its_value_and_names_itself_beyond(backend, key, limit, route, make):
    client = connect(backend, limits={key: limit})
    assert (await client.post(f"/models/eyes{route}", json=make(limit))).status_code == 200
    backend.calls.clear()
    reply = await client.post(f"/models/eyes{route}", json=make(limit + 1))
    assert reply.status_code in (400, 413, 422)
    assert f"limits.{key}" in reply.text
    assert not backend.calls


async def test_a_large_body_is_refused_whether_it_declares_its_size_or_never_ends(backend):
    async def endless():
        while True:
            yield b" " * 30

    client = connect(backend, limits={"body_bytes": 100})
    assert (await client.post("/", content=b'{"inputs": "a"}'.ljust(100))).status_code == 200
    for content in (b" " * 101, endless()):
        reply = await client.post("/", content=content)
        assert reply.status_code == 413
        assert "limits.body_bytes" in reply.text


async def test_the_deadline_cancels_the_request(backend):
    client = connect(backend, limits={"request_seconds": 0.3})
    backend.hang_after = 0
    reply = await client.post("/", json={"inputs": "Hi"})
    assert reply.status_code == 504
    assert "limits.request_seconds" in reply.text
    backend.hang_after = 1
    assert "limits.request_seconds" in events(await client.post("/generate_stream", json={"inputs": "Hi"}))[-1]["error"]
    assert backend.running == 0


class Connection:
    """One request at the level of ASGI, where writes and disconnects can be seen."""

    def __init__(self, app, path, body, reading=True):
        self.incoming = asyncio.Queue()
        self.incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        self.writes = []
        self.reading = reading
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
        self.task = asyncio.create_task(app(scope, self.incoming.get, self.send))

    async def send(self, message):
        if message.get("body"):
            self.writes.append(message["body"])
            if not self.reading:
                await asyncio.Future()


@pytest.mark.parametrize(("stream", "batches"), [(False, 0), (True, 0), (True, 1)])
@pytest.mark.parametrize(("path", "body"), [*GENERATING.items(), ("/v1/completions", {"prompt": ["a", "b"]})])
@pytest.mark.parametrize("by_cancelling", [False, True], ids=["uvicorn", "ray"])
async def test_a_client_that_goes_frees_its_place(backend, path, body, stream, batches, by_cancelling):
    backend.hang_after = batches
    connection = Connection(make_app(backend), path, body | {"stream": stream})
    async with asyncio.timeout(10):
        while not backend.running or len(connection.writes) < batches:
            await asyncio.sleep(0)
        if by_cancelling:
            connection.task.cancel()
        else:
            connection.incoming.put_nowait({"type": "http.disconnect"})
        await asyncio.wait([connection.task])
    assert backend.running == 0
    assert connection.task.cancelled() == by_cancelling


async def test_a_client_that_never_reads_holds_one_write_until_the_deadline(backend, monkeypatch):
    monkeypatch.setattr(gateway, "ERROR_SEND_SECONDS", 0.01)
    app = make_app(backend, limits={"request_seconds": 0.3})
    connection = Connection(app, "/generate_stream", {"inputs": "Hi"}, reading=False)
    await asyncio.wait_for(connection.task, 10)
    assert [b"limits.request_seconds" in write for write in connection.writes] == [False, True]
    assert backend.running == 0


@pytest.mark.parametrize("path", GENERATING)
async def test_one_write_for_each_batch(backend, path):
    connection = Connection(make_app(backend), path, GENERATING[path] | {"stream": True})
    await connection.task
    assert len([write for write in connection.writes if write != b"data: [DONE]\n\n"]) == 2

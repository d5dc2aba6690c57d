"""Seeded searches for a body that gets no clean answer, and for a stream that differs from the plain reply."""

import asyncio
import json

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from deployments.api.app import ROUTES
from deployments.api.huggingface.reply import Stripper
from tests.api.damage import damage, seeded
from tests.api.scripted import TOOLS, WEATHER, ScriptedBackend, connect, events, make_app, word

CALL = {"id": "c", "function": {"name": "weather", "arguments": {}}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "a"}, {"image_url": {"url": "u"}}, {"video": ["f"]}]},
    {"role": "assistant", "tool_calls": [CALL]},
]
FORMAT = {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}
ITEMS = [{"type": "reasoning", "summary": [{"text": "a"}]}, {"type": "function_call", "call_id": "c", "name": "w"}]
AGENT_TOOLS = [{"type": "namespace", "name": "n", "description": "d", "tools": [WEATHER]}, {"type": "web_search"}]
AGENT_ITEMS = [
    {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "a"},
    {"type": "tool_search_output", "tools": [{"type": "custom", "name": "patch", "format": {"definition": "a"}}]},
]
ALLOWED = {"type": "allowed_tools", "mode": "required", "tools": [{"name": "weather"}]}
OLDER_MESSAGES = [
    {"role": "assistant", "function_call": {"name": "weather"}, "reasoning_details": [{"text": "a"}]},
    {"role": "function", "name": "weather", "content": "a"},
]
IMAGE = {"type": "image", "source": {"type": "url", "url": "u"}}
DOCUMENT = {"type": "document", "source": {"type": "content", "content": [IMAGE]}}
USE = {"type": "tool_use", "id": "c", "name": "w", "input": {}}
TURNS = [
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "modelyard:YQ=="}, USE]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [DOCUMENT]}]},
]
FORCED = {"tool_choice": {"type": "tool", "name": "w"}, "context_management": {"edits": [{"keep": "all"}]}}
VALID = {
    "/models/eyes": {"inputs": MESSAGES, "tools": TOOLS, "parameters": {"grammar": FORMAT, "details": True}},
    "/models/eyes?stream=true": {"inputs": "a", "parameters": {"top_n_tokens": 1}},
    "/models/dsp": {"prompt": "a", "kwargs": {"n": 2, "frequency_penalty": 0}},
    "/tokenize": {"inputs": "a"},
    "/v1/completions": {"prompt": [[1], [2]], "echo": True, "logprobs": 1, "logit_bias": {"1": 1}},
    "/v1/chat/completions": {"model": "eyes", "messages": MESSAGES, "tools": TOOLS, "tool_choice": TOOLS[0]},
    "/v1/responses": {"model": "eyes", "input": MESSAGES + ITEMS, "text": {"format": FORMAT}, "tools": TOOLS},
    "/v1/responses?agent": {"input": [*ITEMS, *AGENT_ITEMS], "tools": AGENT_TOOLS, "tool_choice": ALLOWED},
    "/v1/chat/completions?older": {"messages": OLDER_MESSAGES, "functions": [WEATHER], "guided_choice": ["a"]},
    "/v1/messages": {"model": "eyes", "messages": TURNS, "tools": [{"name": "w", "input_schema": {}}]} | FORCED,
    "/v1/messages/count_tokens": {"model": "eyes", "messages": TURNS, "system": [{"type": "text", "text": "a"}]},
}


@pytest.fixture(scope="module")
def served():
    backend = ScriptedBackend()
    client = connect(backend)
    with asyncio.Runner() as runner:
        yield backend, lambda path, **sent: runner.run(asyncio.wait_for(client.post(path, **sent), 10))


def assert_clean(reply):
    assert reply.status_code in (200, 400, 404, 422), reply.text
    if reply.status_code == 200:
        assert "Internal error" not in reply.text
    else:
        assert reply.json()["error"]


@pytest.mark.parametrize("path", VALID)
@settings(seeded, max_examples=150)
@given(data=st.data())
def test_a_damaged_body_gets_an_answer_or_a_stated_error(served, path, data):
    _, post = served
    assert_clean(post(path, content=json.dumps(damage(data.draw, VALID[path]))))


@pytest.mark.parametrize("path", VALID)
def test_the_undamaged_bodies_are_valid(served, path):
    _, post = served
    assert post(path, json=VALID[path]).status_code == 200


@settings(seeded, max_examples=200)
@given(
    start=st.sampled_from([b"", b"{", b'{"inputs":"', b"\xff\xfe", b"\0\0\0\x10ftyp", b"RIFF", b"PK\3\4"]),
    rest=st.binary(max_size=40),
    charset=st.sampled_from(["utf-8", "utf-16", "hex", "none", "idna", "unicode_escape", "utf-7", '"']),
)
def test_any_bytes_get_an_answer_or_a_stated_error(served, start, rest, charset):
    _, post = served
    assert_clean(post("/models/eyes", content=start + rest, headers={"content-type": f"text/plain; charset={charset}"}))


@settings(seeded, max_examples=40)
@given(pieces=st.lists(st.text('a \n"世\u2028\x85😀', max_size=3), min_size=1, max_size=8), size=st.integers(1, 4))
def test_every_stream_adds_up_to_the_text(served, pieces, size):
    backend, post = served
    backend.script, backend.batch_size = [word(piece) for piece in pieces], size

    def joined(path, body, read):
        return "".join(read(e) for e in events(post(path, json=body | {"stream": True})) if e != "[DONE]")

    chat = {"messages": [{"role": "user", "content": "a"}]}
    text = "".join(pieces)
    assert joined("/", {"inputs": "a"}, lambda e: e["token"]["text"]) == text
    assert joined("/v1/completions", {"prompt": "a"}, lambda e: e["choices"][0]["text"]) == text
    assert joined("/v1/chat/completions", chat, lambda e: e["choices"][0]["delta"].get("content", "")) == text
    assert joined("/v1/responses", {"input": "a"}, lambda e: e.get("delta", "")) == text
    assert joined("/v1/messages", chat, lambda e: e.get("delta", {}).get("text", "")) == text
    assert "".join(map(Stripper(started=False).push, pieces)) == text.strip()


@pytest.fixture(scope="module")
def openapi():
    return schemathesis.openapi.from_asgi("/openapi.json", make_app(ScriptedBackend()))


@pytest.mark.slow
@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize(("method", "path"), [(method, path.replace(":path", "")) for method, path, _ in ROUTES])
@settings(seeded, max_examples=8)
@given(data=st.data())
def test_schemathesis_finds_no_server_error(openapi, method, path, mode, data):
    if method == "GET":
        mode = GenerationMode.POSITIVE  # there is no body to get wrong
    names = {name: "eyes" for name in ("name", "id") if f"{{{name}}}" in path}
    case = data.draw(openapi[path][method].as_strategy(generation_mode=mode, path_parameters=names))
    case.call_and_validate(checks=[not_a_server_error, response_schema_conformance])

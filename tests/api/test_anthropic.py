"""Anthropic's routes, mostly through its own SDK."""

import json

import anthropic
import httpx2
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from deployments.protocol import Chat, Event, Grammar, MediaSource, ToolCall
from deployments.protocol.errors import ContextTooLong, GenerationFailed, Overloaded, Unavailable
from deployments.protocol.parameters import Parameters
from tests.api.scripted import EOS, TOOLS, USER, WEATHER, connect, events, make_app, word

ASK = {"model": "chat", "max_tokens": 4, "messages": USER}
TOOL = {"name": "weather", "input_schema": WEATHER["parameters"]}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CACHED = {"cache_control": {"type": "ephemeral"}}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
USE = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
AGENT = [
    word("h", text="", reasoning="h"),
    word("m", text="Look", reasoning="m"),
    word("ing."),
    word("1", text="", calls=(ToolCall("weather", '{"city": "Oslo"}'),)),
    word("2", text="", calls=(ToolCall("weather", "{}"),)),
    Event(0, EOS),
]


def sdk_for(backend, key="sesame", **settings):
    http = httpx2.AsyncClient(transport=httpx2.ASGITransport(make_app(backend, "sesame", **settings)))
    return anthropic.AsyncAnthropic(base_url="http://127.0.0.1", api_key=key, http_client=http, max_retries=0)


@pytest.fixture
def sdk(backend):
    return sdk_for(backend)


async def both_ways(sdk, **arguments):
    async with sdk.messages.stream(**arguments) as stream:
        streamed = await stream.get_final_message()
    return await sdk.messages.create(**arguments), streamed


def text(value, **rest):
    return {"type": "text", "text": value, **rest}


def saying(*blocks, role="user"):
    return {"messages": [{"role": role, "content": list(blocks)}]}


async def test_a_plain_message(sdk, backend):
    reply = await sdk.messages.create(**ASK, system="Be brief", stop_sequences=["x"], extra_body={"top_k": 3})
    assert (reply.content[0].text, reply.stop_reason, reply.model) == ("Hello 世界", "end_turn", "chat")
    messages = [{"role": "system", "content": "Be brief"}, *USER]
    assert backend.request.prompt == Chat(messages, template_arguments={"enable_thinking": False})
    assert backend.request.parameters == Parameters(max_new_tokens=4, stop=("x",), top_k=3)


@pytest.mark.parametrize("batch_size", [1, 2, 10])
async def test_thinking_text_and_calls_come_as_blocks(sdk, backend, batch_size):
    backend.script, backend.batch_size = AGENT, batch_size
    for reply in await both_ways(sdk, **ASK, tools=[TOOL], thinking={"type": "enabled", "budget_tokens": 1024}):
        thought, said, first, second = reply.content
        assert (thought.thinking, said.text, first.input, second.input) == ("hm", "Looking.", {"city": "Oslo"}, {})
        assert thought.signature and first.id != second.id
        assert (reply.stop_reason, reply.usage.output_tokens) == ("tool_use", 6)
    assert (backend.request.prompt.tools, backend.request.prompt.template_arguments) == (
        TOOLS,
        {"enable_thinking": True},
    )


async def test_replies_fit_the_types_of_the_sdk_and_events_come_in_order(client, backend):
    backend.script, backend.batch_size = AGENT[:4], 10
    Message.model_validate((await client.post("/models/chat/v1/messages", json=ASK)).json())
    reply = await client.post("/v1/messages?beta=true", json=ASK | {"stream": True})
    parsed = TypeAdapter(list[RawMessageStreamEvent]).validate_python(events(reply))
    start, delta, stop = (f"content_block_{name}" for name in ("start", "delta", "stop"))
    blocks = [start, delta, delta, stop, start, delta, stop, start, delta, stop]
    names = [line.removeprefix("event: ") for line in reply.text.splitlines() if line.startswith("event:")]
    assert [event.type for event in parsed] == names == ["message_start", *blocks, "message_delta", "message_stop"]
    assert (parsed[0].message.content, parsed[0].message.usage.input_tokens) == ([], 3)


@pytest.mark.parametrize(
    ("reason", "stop", "max_tokens", "expected"),
    [
        ("stop_sequence", "END", 9, "stop_sequence"),
        ("length", None, 4, "max_tokens"),
        ("length", None, 9, "model_context_window_exceeded"),
    ],
)
async def test_stop_reasons(sdk, backend, reason, stop, max_tokens, expected):
    backend.reason, backend.stop = reason, stop
    for reply in await both_ways(sdk, **ASK | {"max_tokens": max_tokens}):
        assert (reply.stop_reason, reply.stop_sequence) == (expected, stop)


@pytest.mark.parametrize(
    ("marked", "expected"),
    [
        ({}, (3, 0)),
        (CACHED, (1, 2)),
        ({"system": [text("a", **CACHED)]}, (1, 2)),
        ({"tools": [TOOL | CACHED]}, (1, 2)),
        (saying(text("a", **CACHED)), (1, 2)),
    ],
)
async def test_cached_tokens_are_listed_apart_only_for_a_caller_that_asks_for_caching(sdk, marked, expected):
    for reply in await both_ways(sdk, **ASK | marked):
        assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens) == expected


@pytest.mark.parametrize(("display", "shown"), [("summarized", "hm"), ("omitted", "")])
async def test_a_reply_and_its_results_go_back_in(sdk, backend, display, shown):
    backend.script = AGENT
    for reply in await both_ways(sdk, **ASK, thinking={"type": "adaptive", "display": display}):
        assert reply.content[0].thinking == shown
        first, second = (block.id for block in reply.content[2:])
        results = [
            {"type": "tool_result", "tool_use_id": first, "content": [text("Map"), PICTURE]},
            {"type": "tool_result", "tool_use_id": second, "content": "No city", "is_error": True},
            {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
        ]
        messages = [*USER, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        await sdk.messages.create(**ASK | {"model": "eyes", "messages": messages})
        _, turn, *rest = backend.request.prompt.messages
        assert (turn["reasoning_content"], turn["content"]) == ("hm", "Looking.")
        calls = [(call["id"], call["function"]["arguments"]) for call in turn["tool_calls"]]
        assert calls == [(first, '{"city": "Oslo"}'), (second, "{}")]
        assert rest == [
            {"role": "tool", "tool_call_id": first, "content": [text("Map"), {"type": "image"}]},
            {"role": "tool", "tool_call_id": second, "content": "Error:\nNo city"},
            {"role": "user", "content": [{"type": "image"}]},
        ]
        assert backend.media == [MediaSource("image", "AAAA"), MediaSource("image", "https://example.com/a.png")]


async def test_documents_and_search_results_are_read_as_text(sdk, backend):
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    found = {"type": "search_result", "source": "S", "title": "R", "content": [text("C")]}
    await sdk.messages.create(**ASK | {"messages": saying(document, found)["messages"] + USER})
    assert backend.request.prompt.messages == [{"role": "user", "content": "T\nD\nR (S)\nC\nHi"}]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, ("auto", None, False)),
        ({"type": "any"}, ("required", None, True)),
        ({"type": "tool", "name": "weather"}, ("required", "weather", True)),
        ({"type": "none"}, ("none", None, True)),
    ],
)
async def test_tool_choice(sdk, backend, choice, expected):
    await sdk.messages.create(**ASK, tools=[SEARCH, TOOL], tool_choice=choice)
    chat = backend.request.prompt
    assert (chat.tools, (chat.tool_choice, chat.forced_tool, chat.parallel_tool_calls)) == (TOOLS, expected)


async def test_a_strict_tool_with_examples(sdk, backend):
    await sdk.messages.create(**ASK, tools=[TOOL | {"strict": True, "input_examples": [{"city": "Oslo"}]}])
    [tool] = backend.request.prompt.tools
    assert tool["function"] == WEATHER | {"strict": True, "description": 'Example input: {"city": "Oslo"}'}


async def test_an_argument_too_large_for_a_float_is_not_lost(sdk, backend):
    backend.script = [word("1", text="", calls=(ToolCall("weather", '{"a": 1e999, "b": 0.5}'),))]
    assert (await sdk.messages.create(**ASK)).content[0].input == {"a": "1e999", "b": 0.5}


@pytest.mark.parametrize(("prefill", "continued"), [("It is", True), ("", False)])
async def test_a_last_assistant_message_is_continued(sdk, backend, prefill, continued):
    messages = [*USER, {"role": "assistant", "content": prefill}]
    await sdk.messages.create(**ASK | {"messages": messages})
    assert backend.request.prompt.messages == (messages if continued else USER)
    assert backend.request.prompt.template_arguments.get("continue_final_message", False) == continued


async def test_structured_output_and_effort(sdk, backend):
    config = {"format": {"type": "json_schema", "schema": WEATHER["parameters"]}, "effort": "low"}
    await sdk.messages.create(**ASK, output_config=config)
    assert backend.request.grammar == Grammar("json", WEATHER["parameters"])
    assert backend.request.prompt.template_arguments == {"enable_thinking": False, "reasoning_effort": "low"}


async def test_what_claude_code_adds_does_not_reach_the_model(sdk, backend):
    await sdk.beta.messages.create(
        **ASK,
        betas=["context-management-2025-06-27"],
        system=[text("x-anthropic-billing-header: cch=1;"), text("One", **CACHED), text("Two")],
        tools=[TOOL | CACHED | {"defer_loading": True, "eager_input_streaming": True}],
        metadata={"user_id": "me"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    assert backend.request.prompt.messages == [{"role": "system", "content": "One\nTwo"}, *USER]
    assert backend.request.prompt.tools == TOOLS


async def test_count_tokens_counts_the_prompt_that_would_be_sent(sdk, backend):
    arguments = {"model": "eyes", "system": "Be brief", "tools": [TOOL]} | saying(PICTURE, text("Hi"))
    assert (await sdk.messages.count_tokens(**arguments)).input_tokens == 3
    await sdk.messages.create(**arguments, max_tokens=1)
    counted, sent = ((request.prompt, media) for _, request, media in backend.calls)
    assert counted == sent


@pytest.mark.parametrize(
    "long",
    [{"system": "a" * 200}, {"tools": [TOOL | {"description": "a" * 200}]}, {"chat_template_kwargs": {"a": "a" * 200}}],
)
async def test_count_tokens_is_bounded_by_text_and_not_by_images(backend, long):
    client = connect(backend, limits={"tokenize_characters": 200})
    body = {"model": "eyes"} | saying({"type": "image", "source": {"type": "base64", "data": "A" * 400}})
    assert (await client.post("/v1/messages/count_tokens", json=body)).status_code == 200
    reply = await client.post("/v1/messages/count_tokens", json=body | long)
    assert reply.status_code == 400 and "limits.tokenize_characters" in reply.text


async def test_blocks_inside_results_count_towards_the_limit(backend):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("a")] * 8}
    reply = await connect(backend, limits={"messages": 1}).post("/v1/messages", json=saying(result))
    assert reply.status_code == 400 and "limits.messages" in reply.text


@pytest.mark.parametrize(
    ("change", "failure", "status", "kind", "words"),
    [
        ({"key": "wrong"}, None, 401, "authentication_error", "x-api-key"),
        ({"models": {"other": {"family": "causal", "source": "org/other"}}}, None, 404, "not_found_error", "other"),
        ({"limits": {"body_bytes": 9}}, None, 413, "request_too_large", "limits.body_bytes"),
        ({}, Overloaded("full"), 429, "rate_limit_error", "full"),
        ({}, ContextTooLong("600 tokens"), 400, "invalid_request_error", "prompt is too long: 600 tokens"),
        ({}, GenerationFailed("broke"), 500, "api_error", "broke"),
        ({}, Unavailable("loading"), 503, "overloaded_error", "loading"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
async def test_errors_have_the_shape_of_the_dialect(backend, change, failure, status, kind, words, stream):
    backend.fail_after = failure and (0, failure)
    with pytest.raises(anthropic.APIStatusError) as caught:
        await sdk_for(backend, **change).messages.create(**ASK, stream=stream)
    error = caught.value
    assert (error.status_code, error.body["type"], error.body["error"]["type"]) == (status, "error", kind)
    assert words in error.body["error"]["message"]


async def test_the_sdk_raises_on_a_failure_in_a_stream(sdk, backend):
    backend.fail_after = 1, Unavailable("The replica was lost.")
    with pytest.raises(anthropic.APIStatusError, match="replica was lost"):
        [event async for event in await sdk.messages.create(**ASK, stream=True)]


async def test_the_key_may_be_in_either_header_and_a_browser_may_send_it(backend):
    client = connect(backend, api_key="sesame", ingress={"cors_origins": ["https://app.example"]})
    for key, bearer, status in (("sesame", "no", 200), ("no", "sesame", 200), ("no", "no", 401), ("", "", 401)):
        headers = {"x-api-key": key, "authorization": f"Bearer {bearer}"}
        assert (await client.post("/v1/messages", json=ASK, headers=headers)).status_code == status
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key,anthropic-version"}
    reply = await client.options("/v1/messages", headers={"origin": "https://app.example"} | asked)
    assert "x-api-key" in reply.headers["access-control-allow-headers"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"messages": []}, "`messages`"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "`messages.0.role`"),
        (saying({"type": "text"}), "`messages.0.content.0.text`"),
        (saying(USE), "'tool_use' is not supported here"),
        (saying(PICTURE), "cannot read the image"),
        (saying({"type": "image", "source": {"type": "file", "file_id": "f"}}), "no files are stored"),
        (saying({"type": "document", "source": {"type": "base64", "data": "AAAA"}}), "PDFs"),
        (saying({"type": "document", "source": {"type": "text"}, "citations": {"enabled": True}}), "citations"),
        (saying(USE, role="assistant"), "`tool_result` must follow"),
        (saying({"type": "thinking", "thinking": "hm"}, role="assistant"), "ends with thinking"),
        (saying(text("{"), role="assistant") | {"output_format": {"type": "json_object"}}, "prefill"),
        ({"tools": [{"name": "a"}]}, "`tools.0.input_schema`"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "hosted tool"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "no `tools`"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "`tool_choice.name`"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "does not shorten"),
        ({"mcp_servers": [{"name": "a"}]}, "`mcp_servers`"),
        ({"model": "custom"}, "handler.py"),
    ],
)
@pytest.mark.parametrize("route", ["/v1/messages", "/v1/messages/count_tokens"])
async def test_bad_requests_name_the_cause(client, backend, route, change, words):
    reply = await client.post(route, content=json.dumps(ASK | change))
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert words in reply.json()["error"]["message"]
    assert not backend.calls

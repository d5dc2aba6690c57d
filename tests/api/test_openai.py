import math

import httpx2
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from deployments.api.conventions import CHAT, COMPLETIONS
from deployments.protocol import Chat, Event, Grammar, MediaSource, Token, ToolCall
from deployments.protocol.errors import ContextTooLong, Unavailable
from deployments.protocol.parameters import Parameters
from tests.api.scripted import EOS, MODELS, TOOLS, USER, WEATHER, connect, events, make_app, word

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
AGENT = [
    word("hm", text="", reasoning="hm"),
    word("Looking."),
    word("1", text="", calls=(ToolCall("weather", '{"city": "Oslo"}'),)),
    word("2", text="", calls=(ToolCall("weather", '{"city": "Rome"}'),)),
    Event(0, EOS),
]


@pytest.fixture
def sdk(backend):
    http = httpx2.AsyncClient(transport=httpx2.ASGITransport(make_app(backend)))
    return openai.AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="none", http_client=http, max_retries=0)


async def test_completion(sdk, backend):
    reply = await sdk.completions.create(model="chat", prompt="Hi", max_tokens=5, stop="x", user="me")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("Hello 世界", "stop")
    assert (reply.usage.total_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (7, 2)
    assert (backend.request.conventions, backend.request.logprobs) == (COMPLETIONS, None)
    assert backend.request.parameters == Parameters(max_new_tokens=5, stop=("x",))


@pytest.mark.parametrize("stream", [False, True])
async def test_a_list_of_prompts_runs_a_batch_at_a_time_and_keeps_its_order(backend, stream):
    client = connect(backend, models={"m": MODELS["chat"] | {"max_batch": 6}})
    body = {"prompt": list("abcdefg"), "n": 2, "echo": True, "stream": stream, "stream_options": {"include_usage": 1}}
    reply = await client.post("/v1/completions", json=body)
    chunks = events(reply)[:-1] if stream else [reply.json()]
    texts = [""] * 14
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        texts[choice["index"]] += choice["text"]
    assert texts == [f"{prompt}Hello 世界" for prompt in "aabbccddeeffgg"]
    assert (chunks[-1]["usage"]["prompt_tokens"], chunks[-1]["usage"]["completion_tokens"]) == (7 * 3, 14 * 4)
    assert backend.most_running == 3


async def test_one_failing_prompt_ends_the_others(client, backend):
    backend.fail_after = 0, ContextTooLong("600 tokens, 512 fit")
    reply = await client.post("/v1/completions", json={"prompt": ["a"] * 100})
    assert reply.json()["error"]["code"] == "context_length_exceeded"
    assert "maximum context length is" in reply.json()["error"]["message"]
    assert backend.running == 0
    assert len(backend.calls) < 100


async def test_echo_with_log_probabilities_as_lm_eval_reads_them(client, backend):
    backend.script = [word("!")]
    body = {"prompt": [[1, 5, 6]], "echo": True, "logprobs": 1, "max_tokens": 1}
    [choice] = (await client.post("/v1/completions", json=body)).json()["choices"]
    assert backend.request.prompt == [1, 5, 6]
    assert choice["text"] == "<s>Hi!"
    assert choice["logprobs"] == {
        "tokens": ["<s>", "H", "i", "!"],
        "token_logprobs": [None, -3, -4, -1],
        "top_logprobs": [None, {"H": -3}, {"i": -4}, {"alt0": -0.1, "!": -1}],
        "text_offset": [0, 3, 4, 5],
    }


async def test_scoring_a_prompt_with_no_new_tokens(client, backend):
    backend.script, backend.reason = [Event(0, None)], "length"
    reply = await client.post("/v1/completions", json={"prompt": "Hi", "echo": True, "logprobs": 0, "max_tokens": 0})
    [choice] = reply.json()["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("Hi", [0, 0, 1])
    assert (backend.request.parameters.max_new_tokens, reply.json()["usage"]["completion_tokens"]) == (0, 0)


async def test_parts_of_characters_and_impossible_tokens(client, backend):
    backend.script = [Event(0, Token(1, b"\xe4", False, -1.0, (Token(2, b"\xe5", False, -math.inf),)))]
    reply = await client.post("/v1/completions", json={"prompt": "Hi", "logprobs": 1})
    assert reply.json()["choices"][0]["logprobs"]["top_logprobs"] == [{"bytes:\\xe5": -9999, "bytes:\\xe4": -1}]


async def test_a_batch_is_one_chunk(client):
    *chunks, done = events(await client.post("/v1/chat/completions", json={"messages": USER, "stream": True}))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas == [{"role": "assistant", "content": ""}, {"content": "Hello 世"}, {"content": "界"}]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None, "stop"]
    assert done == "[DONE]"


@pytest.mark.parametrize("batch_size", [1, 3, 10])
async def test_the_stream_helper_adds_up_to_the_plain_chat(sdk, backend, batch_size):
    backend.script, backend.batch_size = AGENT, batch_size
    arguments = {"model": "chat", "messages": USER, "n": 2, "logprobs": True, "top_logprobs": 2}
    plain = await sdk.chat.completions.create(**arguments)
    async with sdk.chat.completions.stream(**arguments) as stream:
        streamed = await stream.get_final_completion()
    for choice in (*plain.choices, *streamed.choices):
        message = choice.message
        assert (message.role, message.content, message.reasoning_content) == ("assistant", "Looking.", "hm")
        assert [call.function.arguments for call in message.tool_calls] == ['{"city": "Oslo"}', '{"city": "Rome"}']
        assert len({call.id for call in message.tool_calls}) == 2
        assert choice.finish_reason == "tool_calls"
        assert [len(token.top_logprobs) for token in choice.logprobs.content] == [2] * 5


async def test_a_reply_cut_off_after_a_call_ends_with_length(sdk, backend):
    backend.script, backend.reason = AGENT[2:3], "length"
    [choice] = (await sdk.chat.completions.create(model="chat", messages=USER)).choices
    assert (choice.finish_reason, choice.message.content) == ("length", None)


async def test_chat_options(client, backend):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    history = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    history += [{"role": "tool", "content": "Sun", "tool_call_id": "c"}]
    returned = [history[0] | {"refusal": None, "annotations": [], "tool_calls": [call | {"index": 0}]}, history[1]]
    body = {"messages": USER + returned, "tools": TOOLS, "tool_choice": TOOLS[0], "parallel_tool_calls": False}
    body |= {"chat_template_kwargs": {"enable_thinking": False}, "max_completion_tokens": 3, "max_tokens": 9}
    await client.post("/models/chat/v1/chat/completions", json=body)
    assert backend.request.prompt == Chat(
        USER + history, TOOLS, "required", "weather", False, {"enable_thinking": False}
    )
    assert (backend.request.conventions, backend.request.parameters) == (CHAT, Parameters(max_new_tokens=3))


@pytest.mark.parametrize(
    ("response_format", "expected"),
    [
        ({"type": "text"}, None),
        ({"type": "json_object"}, Grammar("json", {"type": "object"})),
        ({"type": "json_object", "value": SCHEMA}, Grammar("json", SCHEMA)),
        ({"type": "json_object", "schema": SCHEMA}, Grammar("json", SCHEMA)),
        ({"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}, Grammar("json", SCHEMA)),
        ({"type": "json_schema", "json_schema": {"schema": {}}}, Grammar("json", {})),
        ({"type": "regex", "value": "a"}, Grammar("regex", "a")),
    ],
)
async def test_response_formats(client, backend, response_format, expected):
    await client.post("/v1/chat/completions", json={"messages": USER, "response_format": response_format})
    assert backend.request.grammar == expected


@pytest.mark.parametrize("kind", ["image", "video"])
async def test_media_spellings(client, backend, kind):
    parts = [
        {"type": kind, kind: "0"},
        {f"{kind}_url": "1"},
        {f"{kind}_url": {"url": "2", "detail": "auto"}},
        {"type": kind, "url": "3"},
        {"type": f"{kind}_url", f"{kind}_url": {"url": "4"}, "text": None},
        {"type": "video", "video": ["a", "b"], "fps": 2},
    ]
    await client.post("/v1/chat/completions", json={"model": "eyes", "messages": [{"role": "user", "content": parts}]})
    assert backend.media == [*(MediaSource(kind, str(i)) for i in range(5)), MediaSource("video", ("a", "b"), 2)]
    assert backend.request.prompt.messages[0]["content"] == [{"type": kind}] * 5 + [{"type": "video"}]


@pytest.mark.parametrize("batch_size", [1, 2, 10])
async def test_responses_plain_and_streamed(sdk, backend, batch_size):
    backend.script, backend.batch_size = AGENT, batch_size
    plain = await sdk.responses.create(model="chat", input="Hi")
    async with sdk.responses.stream(model="chat", input="Hi") as stream:
        deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
        streamed = await stream.get_final_response()
    for response in (plain, streamed):
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
        assert response.output_text == "".join(deltas) == "Looking."
        assert (response.output[0].content[0].text, response.output[3].arguments) == ("hm", '{"city": "Rome"}')
        assert (response.status, response.usage.output_tokens) == ("completed", 5)


@pytest.mark.parametrize("reason", ["eos_token", "length"])
async def test_responses_fit_the_types_of_the_sdk(client, backend, reason):
    backend.script, backend.reason = AGENT, reason
    body = {"input": "Hi", "top_logprobs": 1, "tools": [{"type": "function", "strict": False} | WEATHER]}
    body["text"] = {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}
    response = Response.model_validate((await client.post("/v1/responses", json=body)).json())
    assert response.status == ("incomplete" if reason == "length" else "completed")
    assert [token.token for token in response.output[1].content[0].logprobs] == ["Looking."]
    assert backend.request.grammar == Grammar("json", SCHEMA)
    streamed = events(await client.post("/v1/responses", json=body | {"stream": True}))
    parsed = TypeAdapter(list[ResponseStreamEvent]).validate_python(streamed)
    assert [event.sequence_number for event in parsed] == list(range(len(parsed)))


async def test_the_output_of_a_response_goes_back_in_as_one_turn(sdk, backend):
    backend.script = AGENT
    output = (await sdk.responses.create(model="eyes", input="Hi")).output
    question = {"role": "user", "content": [{"type": "input_image", "image_url": "u", "detail": "auto"}]}
    result = {"type": "function_call_output", "call_id": output[2].call_id, "output": "Sun"}
    tools = [{"type": "function"} | WEATHER]
    await sdk.responses.create(model="eyes", instructions="Be brief", input=[question, *output, result], tools=tools)
    system, _, turn, answer = backend.request.prompt.messages
    assert system == {"role": "system", "content": "Be brief"}
    assert (turn["reasoning_content"], turn["content"]) == ("hm", [{"type": "text", "text": "Looking."}])
    assert [call["id"] for call in turn["tool_calls"]] == [output[2].call_id, output[3].call_id]
    assert answer == {"role": "tool", "tool_call_id": output[2].call_id, "content": "Sun"}
    assert (backend.media, backend.request.prompt.tools) == ([MediaSource("image", "u")], TOOLS)


async def test_the_sdk_raises_on_a_failure_in_a_stream(sdk, backend):
    backend.fail_after = 1, Unavailable("The replica was lost.")
    chat = await sdk.chat.completions.create(model="chat", messages=USER, stream=True)
    for stream in (chat, await sdk.responses.create(model="chat", input="Hi", stream=True)):
        with pytest.raises(openai.APIError, match="replica was lost"):
            [event async for event in stream]


def saying(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("completions", {}, "prompt"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": [1, "a"]}, "prompt"),
        ("completions", {"prompt": [-1]}, "prompt"),
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("completions", {"prompt": "a", "best_of": 3}, "best_of"),
        ("completions", {"prompt": "a", "max_tokens": -1}, "max_tokens"),
        ("completions", {"prompt": "a", "n": 0}, "n"),
        ("completions", {"prompt": "a", "model": 5}, "model"),
        ("completions", {"prompt": "a", "logit_bias": {"7": 1000}}, "logit_bias.7"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "king", "content": "a"}]}, "messages.0.role"),
        ("chat/completions", saying({"type": "input_audio"}), "messages.0.content.0"),
        ("chat/completions", saying("a", {"type": "image"}), "messages.0.content.1"),
        ("chat/completions", saying({"image": "a", "max_pixels": 5}), "messages.0.content.0"),
        ("chat/completions", saying({"image": "a"}), "messages"),
        ("chat/completions", {"messages": USER, "tool_choice": "required"}, "tool_choice"),
        ("chat/completions", {"messages": USER, "tools": TOOLS, "tool_choice": {"name": "other"}}, "tool_choice"),
        ("chat/completions", {"messages": USER, "tools": [{"type": "function"}]}, "tools.0.function.name"),
        ("chat/completions", {"messages": USER, "response_format": {"type": "json_schema"}}, "response_format"),
        ("chat/completions", {"messages": USER, "top_logprobs": 2}, "top_logprobs"),
        ("responses", {"input": "a", "previous_response_id": "r"}, "previous_response_id"),
        ("responses", {"input": "a", "tools": [{"type": "local_shell"}]}, "tools.0"),
        ("responses", {"input": [{"type": "item_reference"}]}, "input.0.type"),
        ("responses", {"input": [{"type": "function_call_output", "output": "a"}]}, "input.0.call_id"),
    ],
)
async def test_bad_requests_name_the_field(client, backend, route, body, param):
    reply = await client.post(f"/v1/{route}", json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert not backend.calls

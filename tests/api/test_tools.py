"""The types of tool that agents send, and the way of their calls back into a conversation."""

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from deployments.protocol import ToolCall
from tests.api.scripted import TOOLS, USER, WEATHER, events, word

FUNCTION = {"type": "function"} | WEATHER
CLOCK = {"type": "function", "name": "now"}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}}


def namespace(name, *tools, description=""):
    return {"type": "namespace", "name": name, "description": description, "tools": list(tools)}


def calling(*calls):
    return [word("x", text="", calls=(ToolCall(*call),)) for call in calls]


def shown(backend):
    return {tool["function"]["name"]: tool["function"] for tool in backend.request.prompt.tools}


def past_calls(backend):
    calls = (call for message in backend.request.prompt.messages for call in message.get("tool_calls", ()))
    return [(call["function"]["name"], call["function"]["arguments"]) for call in calls]


async def respond(client, **body):
    """The output of a stream, every event of which must fit the SDK's types."""
    streamed = events(await client.post("/v1/responses", json={"input": "Hi", "stream": True} | body))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(streamed)
    done = [event["item"] for event in streamed if event["type"] == "response.output_item.done"]
    assert done == streamed[-1]["response"]["output"]
    return done


async def test_what_codex_sends(client, backend):
    body = {
        "input": [
            {"type": "message", "id": "m", "role": "developer", "content": [{"type": "input_text", "text": "a"}]}
        ],
        "tools": [FUNCTION, namespace("time", CLOCK, description="All about time."), {"type": "web_search"}],
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "client_metadata": {"turn_id": "t"},
        "prompt_cache_key": "k",
        "store": False,
    }
    assert (await client.post("/v1/responses", json=body)).status_code == 200
    assert shown(backend) == {
        "weather": WEATHER,
        "now": {"name": "now", "description": "Namespace time (now): All about time."},
    }
    assert backend.request.prompt.template_arguments == {"verbosity": "low"}


async def test_calls_keep_their_namespace_and_equal_names_are_told_apart(client, backend):
    tools = [FUNCTION, namespace("a", FUNCTION, CLOCK), namespace("b", FUNCTION)]
    calls = [(name, "{}") for name in ("weather", "a__weather", "now", "b__weather")]
    backend.script = calling(*calls)
    output = await respond(client, tools=tools)
    assert list(shown(backend)) == [name for name, _ in calls]
    named = [(item.get("namespace"), item["name"]) for item in output]
    assert named == [(None, "weather"), ("a", "weather"), ("a", "now"), ("b", "weather")]
    choice = {"type": "function", "name": "weather", "namespace": "b"}
    await respond(client, tools=tools, input=USER + output, tool_choice=choice)
    assert (past_calls(backend), backend.request.prompt.forced_tool) == (calls, "b__weather")


async def test_a_custom_tool_takes_free_text_in_a_response(client, backend):
    backend.script = calling(("patch", '{"input": "a\\nb"}'), ("patch", '{"other": 1}'))
    call, wrong = await respond(client, tools=[PATCH], tool_choice={"type": "custom", "name": "patch"})
    assert (call["type"], call["input"], wrong["input"]) == ("custom_tool_call", "a\nb", '{"other": 1}')
    assert "start: X" in shown(backend)["patch"]["description"]
    assert shown(backend)["patch"]["parameters"]["required"] == ["input"]
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done"}
    await respond(client, tools=[PATCH], input=[*USER, call, result])
    assert past_calls(backend) == [("patch", '{"input": "a\\nb"}')]
    assert backend.request.prompt.messages[-1] == {"role": "tool", "tool_call_id": call["call_id"], "content": "Done"}


async def test_a_custom_tool_takes_free_text_in_a_chat(client, backend):
    backend.script = calling(("patch", '{"input": "a"}'))
    tool = {"type": "custom", "custom": {"name": "patch", "format": {"grammar": PATCH["format"]}}}
    reply = (await client.post("/v1/chat/completions", json={"messages": USER, "tools": [tool]})).json()
    assert ChatCompletion.model_validate(reply).choices[0].message.tool_calls[0].custom.input == "a"
    assert "start: X" in shown(backend)["patch"]["description"]
    await client.post("/v1/chat/completions", json={"messages": [*USER, reply["choices"][0]["message"]]})
    assert past_calls(backend) == [("patch", '{"input": "a"}')]


async def test_tools_that_the_client_finds_or_adds_are_offered(client, backend):
    backend.script = calling(("tool_search", '{"query": "time"}'))
    [call] = await respond(client, tools=[SEARCH])
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"query": "time"})
    tools = [namespace("time", CLOCK | {"defer_loading": True})]
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": tools}
    added = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION, *tools]}
    await respond(client, tools=[SEARCH], input=[*USER, call, found, added])
    assert (list(shown(backend)), shown(backend)["now"]) == (["tool_search", "now", "weather"], {"name": "now"})
    assert past_calls(backend) == [("tool_search", '{"query": "time"}')]
    assert backend.request.prompt.messages[-1]["content"] == "Tools found: time"


@pytest.mark.parametrize("kind", ["web_search", "web_search_preview", "file_search", "code_interpreter", "mcp"])
async def test_a_hosted_tool_is_left_out_unless_it_is_forced(client, backend, kind):
    body = {"input": "Hi", "tools": [{"type": kind}]}
    assert (await client.post("/v1/responses", json=body)).status_code == 200
    assert shown(backend) == {}
    for choice in ({"type": kind}, "required"):
        reply = await client.post("/v1/responses", json=body | {"tool_choice": choice})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tool_choice")


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("any", (["weather", "now"], "required", None)),
        ("now", (["weather", "now"], "required", "now")),
        ({"type": "allowed_tools", "mode": "auto", "tools": [CLOCK]}, (["now"], "auto", None)),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS}},
            (["weather"], "required", None),
        ),
    ],
)
async def test_other_ways_to_choose(client, backend, choice, expected):
    await client.post("/v1/chat/completions", json={"messages": USER, "tools": [*TOOLS, CLOCK], "tool_choice": choice})
    chat = backend.request.prompt
    assert (list(shown(backend)), chat.tool_choice, chat.forced_tool) == expected


async def test_the_older_functions_are_answered_in_kind(client, backend):
    backend.script = calling(("weather", "{}"))
    body = {"messages": USER, "functions": [WEATHER], "function_call": {"name": "weather"}}
    [plain] = (await client.post("/v1/chat/completions", json=body)).json()["choices"]
    [last] = events(await client.post("/v1/chat/completions", json=body | {"stream": True}))[-2]["choices"]
    called = {"function_call": {"name": "weather", "arguments": "{}"}}
    assert (plain["message"], last["delta"]) == ({"role": "assistant", "content": None} | called, called)
    assert plain["finish_reason"] == last["finish_reason"] == "function_call"
    chat = backend.request.prompt
    assert (chat.tools, chat.forced_tool, chat.parallel_tool_calls) == (TOOLS, "weather", False)
    result = {"role": "function", "name": "weather", "content": "Sun"}
    await client.post("/v1/chat/completions", json={"messages": [*USER, plain["message"], result]})
    assert past_calls(backend) == [("weather", "{}")]
    assert backend.request.prompt.messages[-1] == result | {"role": "tool"}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": [FUNCTION, FUNCTION]}, "tools"),
        ({"tools": [FUNCTION, namespace("a", FUNCTION), {"name": "a__weather"}]}, "tools"),
        ({"tools": [namespace("a", namespace("b"))]}, "tools.0.tools.0"),
        ({"tools": [{"type": "functon", "name": "a"}]}, "tools.0"),
        ({"tools": TOOLS, "tool_choice": "sometimes"}, "tool_choice"),
        ({"tools": TOOLS, "functions": [WEATHER]}, "functions"),
    ],
)
async def test_bad_tools_name_the_field(client, body, param):
    reply = await client.post("/v1/chat/completions", json={"messages": USER} | body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)

"""Tool calls and thinking, from the openai SDK to the model and back."""

import json

import jsonschema
import openai
import pytest

from tests.clients.common import ASK, ASK_WEATHER, FORECAST, TOOLS, WEATHER, data_uri, disc, post
from tests.text.schemas import SHORT, SMALL, record

BOOKING = record(guest=SHORT, nights=SMALL, pets={"type": "boolean"}, room={"enum": ["1", "2"]})
BOOK = {"type": "function", "function": {"name": "book", "parameters": BOOKING}}


def complete(sdk, stream, **options):
    if not stream:
        return sdk.chat.completions.create(**options).choices[0]
    with sdk.chat.completions.stream(**options) as events:
        return events.until_done().current_completion_snapshot.choices[0]


@pytest.mark.parametrize("stream", [False, True])
def test_granite_completes_a_tool_loop(sdk, stream):
    options = {"model": "granite", "tools": TOOLS, "temperature": 0, "max_tokens": 60}
    choice = complete(sdk, stream, messages=ASK_WEATHER, **options)
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Boston"} and not choice.message.content

    result = {"role": "tool", "tool_call_id": call.id, "content": FORECAST}
    choice = complete(sdk, stream, messages=[*ASK_WEATHER, choice.message, result], **options)
    assert choice.finish_reason == "stop" and "23" in choice.message.content and not choice.message.tool_calls


def test_granite_completes_a_tool_loop_in_responses(local_sdk):
    options = {"model": "granite", "tools": [{"type": "function", **WEATHER}], "temperature": 0}
    with local_sdk.responses.stream(input=ASK_WEATHER, **options) as stream:
        [call] = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Boston"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}
    assert "23" in local_sdk.responses.create(input=[*ASK_WEATHER, call, result], **options).output_text


def test_granite_calls_in_parallel_unless_told_not_to(local_sdk):
    messages = [{"role": "user", "content": "What is the weather in Boston and in Paris?"}]
    for parallel, cities in [(True, ["Boston", "Paris"]), (False, ["Boston"])]:
        options = {"model": "granite", "tools": TOOLS, "temperature": 0, "parallel_tool_calls": parallel}
        choice = complete(local_sdk, True, messages=messages, max_tokens=80, **options)
        assert [json.loads(call.function.arguments)["city"] for call in choice.message.tool_calls] == cities
        assert choice.finish_reason == "tool_calls"


def test_qwen_makes_a_forced_call_and_reads_its_result(local_sdk):
    """The stand-in's weights are random, so only the grammar makes this a call."""
    messages = [{"role": "user", "content": [{"image_url": data_uri(disc("red"))}, {"text": "Book this."}]}]
    options = {"model": "qwen", "tools": [*TOOLS, BOOK], "messages": messages, "max_tokens": 200}
    named = {"type": "function", "function": {"name": "book"}}
    plain, streamed = (complete(local_sdk, stream, tool_choice=named, **options) for stream in (False, True))
    [call], [streamed_call] = plain.message.tool_calls, streamed.message.tool_calls
    assert call.function.name == "book" and call.function.arguments == streamed_call.function.arguments
    assert plain.finish_reason == streamed.finish_reason == "tool_calls"
    jsonschema.validate(json.loads(call.function.arguments), BOOKING)

    # Qwen3.5's template raises on the last of these, and on arguments that are a string.
    result = {"role": "tool", "tool_call_id": call.id, "content": "Booked."}
    later = [*messages, plain.message, result, {"role": "developer", "content": "Be brief."}]
    assert complete(local_sdk, False, **options | {"messages": later, "max_tokens": 3}).message.content


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [1, 8, 20])
def test_a_call_that_the_limit_cuts_is_not_sent(local_sdk, stream, max_tokens):
    options = {"model": "qwen", "tools": [BOOK], "tool_choice": "required", "max_tokens": max_tokens}
    choice = complete(local_sdk, stream, messages=ASK, **options)
    assert choice.finish_reason == "length" and not choice.message.tool_calls and not choice.message.content


def test_the_bare_post_leaves_a_call_in_the_text(local_url):
    body = {"inputs": ASK, "tools": [BOOK], "tool_choice": BOOK}
    text = post(f"{local_url}/models/qwen", body)[0]["generated_text"]
    assert text.startswith("<tool_call>\n<function=book>\n<parameter=guest>\n") and text.endswith("</tool_call>")


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_is_switched_for_each_request(local_sdk, stream):
    def message(**options):
        return complete(local_sdk, stream, model="qwen", messages=ASK, max_tokens=5, **options).message

    answer = message(reasoning_effort="none")
    assert answer.content and not hasattr(answer, "reasoning_content")
    for options in ({"reasoning_effort": "low"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}):
        thought = message(**options)
        assert thought.reasoning_content and not thought.content


@pytest.mark.parametrize("model", ["chat", "t5"])
def test_tools_are_an_error_where_the_model_would_not_see_them(local_sdk, model):
    with pytest.raises(openai.BadRequestError, match="template") as raised:
        local_sdk.chat.completions.create(model=model, messages=ASK_WEATHER, tools=TOOLS)
    assert raised.value.param == "tools"

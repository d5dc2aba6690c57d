"""The anthropic SDK against published models."""

import anthropic
import pytest

from tests.clients.common import ASK, ASK_WEATHER, FORECAST, KEY, WEATHER, Capital, data_uri, disc

GREEDY = {"extra_body": {"temperature": 0}}
TOOL = {"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}


def connect(url):
    return anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, timeout=300)


def about_a_disc(colour):
    source = {"type": "base64", "media_type": "image/png", "data": data_uri(disc(colour)).partition(",")[2]}
    question = {"type": "text", "text": "What colour is the circle?"}
    return [{"role": "user", "content": [{"type": "image", "source": source}, question]}]


def test_a_prefill_is_continued_up_to_a_stop_sequence(local_url):
    messages = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "one, two, three,"}]
    arguments = {"model": "chat", "messages": messages, "system": "Be brief."}
    with connect(local_url) as sdk:
        # More tokens than the context holds, as clients that must state a number ask for.
        with sdk.messages.stream(**arguments, **GREEDY, max_tokens=32000, stop_sequences=["?", ", fi"]) as stream:
            opening = next(iter(stream)).message.usage.input_tokens
            reply = stream.get_final_message()
        assert opening == reply.usage.input_tokens == sdk.messages.count_tokens(**arguments).input_tokens
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" four", "stop_sequence", ", fi")


def test_tokens_are_counted_beyond_the_context(url):
    def asking(words):
        return {"model": "chat", "messages": [{"role": "user", "content": "a" + " word" * words}]}

    with connect(url) as sdk:
        short, long = (sdk.messages.count_tokens(**asking(words)).input_tokens for words in (0, 20_000))
        assert long == short + 20_000
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            sdk.messages.create(**asking(20_000), max_tokens=1)


@pytest.mark.slow
def test_an_image_is_seen_and_counted(ray_url):
    arguments = {"model": "eyes", "messages": about_a_disc("red")}
    with connect(ray_url) as sdk:
        reply = sdk.messages.create(**arguments, **GREEDY, max_tokens=8)
        assert sdk.messages.count_tokens(**arguments).input_tokens == reply.usage.input_tokens > 64
    assert "red" in reply.content[0].text.lower()


@pytest.mark.slow
def test_a_streamed_tool_loop(ray_url):
    arguments = {"model": "granite", "tools": [TOOL], "messages": list(ASK_WEATHER)}
    with connect(ray_url) as sdk:
        with sdk.messages.stream(**arguments, **GREEDY, max_tokens=60) as stream:
            asked = stream.get_final_message()
        [call] = asked.content
        assert (asked.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Boston"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
        arguments["messages"] += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        with sdk.messages.stream(**arguments, **GREEDY, max_tokens=60, cache_control={"type": "ephemeral"}) as stream:
            assert "23" in "".join(stream.text_stream)
            answer = stream.get_final_message()
        counted = sdk.messages.count_tokens(**arguments).input_tokens
    assert answer.stop_reason == "end_turn"
    assert 0 < answer.usage.cache_read_input_tokens == counted - answer.usage.input_tokens


@pytest.mark.slow
def test_parse(ray_url):
    with connect(ray_url) as sdk:
        reply = sdk.messages.parse(model="chat", messages=ASK, output_format=Capital, max_tokens=40, **GREEDY)
    assert reply.parsed_output.city == "Paris"

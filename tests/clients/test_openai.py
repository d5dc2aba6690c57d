"""The openai SDK against published models."""

import openai
import pytest

from tests.clients.common import ASK, COUNTING, QUESTION, Capital, data_uri, disc

GREEDY = {"model": "chat", "temperature": 0}


def test_chat_plain_and_streamed(sdk):
    options = GREEDY | {"messages": ASK, "max_completion_tokens": 20, "logprobs": True, "top_logprobs": 2}
    plain = sdk.chat.completions.create(**options)
    with sdk.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for reply in (plain, streamed):
        [choice] = reply.choices
        assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")
        assert len(choice.logprobs.content) == reply.usage.completion_tokens
        assert all(token.token == token.top_logprobs[0].token for token in choice.logprobs.content)
    assert 0 < streamed.usage.prompt_tokens_details.cached_tokens < plain.usage.prompt_tokens


def test_seeded_choices_differ_and_come_again(sdk):
    options = {"model": "chat", "prompt": "Once upon a time", "max_tokens": 6, "n": 3, "temperature": 1.5, "seed": 1}
    first, again = ([choice.text for choice in sdk.completions.create(**options).choices] for _ in range(2))
    assert first == again and len(set(first)) == 3


def test_a_list_of_prompts_and_a_stop(sdk):
    reply = sdk.completions.create(**GREEDY, prompt=[COUNTING, "1, 2, 3,"], max_tokens=4, stop=", fi")
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [(" four", "stop"), (" 4, ", "length")]


def test_the_options_of_vllm(local_sdk):
    def complete(**options):
        return local_sdk.completions.create(**GREEDY, prompt=COUNTING, max_tokens=8, extra_body=options).choices[0]

    for choice in ("C++ / 1.5 (é)", "a\n\\d-#&~\"'"):
        assert complete(guided_choice=[choice], max_completion_tokens=30).text == choice
    comma = 28
    stopped = complete(stop_token_ids=[comma])
    assert (stopped.text, stopped.finish_reason) == (" four", "stop")
    assert complete(stop=", fi", include_stop_str_in_output=True).text == " four, fi"


def test_parse(sdk):
    reply = sdk.chat.completions.parse(**GREEDY, messages=ASK, response_format=Capital, max_tokens=40)
    assert reply.choices[0].message.parsed.city == "Paris"
    assert sdk.responses.parse(**GREEDY, input=QUESTION, text_format=Capital).output_parsed.city == "Paris"


def test_responses_plain_and_streamed(sdk):
    options = GREEDY | {"instructions": "Be brief.", "input": QUESTION, "max_output_tokens": 20}
    plain = sdk.responses.create(**options)
    with sdk.responses.stream(**options) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == plain.output_text
    assert "Paris" in plain.output_text and plain.status == "completed"


def test_images_in_a_chat_and_in_a_response(sdk):
    question, options = "What color is the circle?", {"model": "eyes", "temperature": 0}
    parts = [{"type": "image_url", "image_url": {"url": data_uri(disc("red"))}}, {"type": "text", "text": question}]
    reply = sdk.chat.completions.create(**options, messages=[{"role": "user", "content": parts}], max_tokens=10)
    assert "red" in reply.choices[0].message.content.lower()
    parts = [{"type": "input_image", "image_url": data_uri(disc("blue"))}, {"type": "input_text", "text": question}]
    response = sdk.responses.create(**options, input=[{"role": "user", "content": parts}], max_output_tokens=10)
    assert "blue" in response.output_text.lower()


def test_models(sdk):
    assert {"chat", "granite", "t5", "eyes"} <= {model.id for model in sdk.models.list()}
    assert sdk.models.retrieve("ibm-granite/granite-4.0-350m").id == "granite"


@pytest.mark.parametrize("stream", [False, True])
def test_typed_exceptions(sdk, stream):
    def ask(client=sdk, **options):
        client.chat.completions.create(**GREEDY | {"messages": ASK, "stream": stream} | options)

    with pytest.raises(openai.BadRequestError) as raised:
        ask(top_p=2)
    assert raised.value.param == "top_p"
    with pytest.raises(openai.BadRequestError, match=r"maximum context length is 8192 tokens.* 9\d\d\d") as raised:
        ask(messages=[{"role": "user", "content": " word" * 9000}])
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match="granite"):
        ask(model="gpt")
    with pytest.raises(openai.AuthenticationError):
        ask(sdk.with_options(api_key="wrong"))

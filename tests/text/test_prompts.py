from concurrent.futures import ThreadPoolExecutor

import pytest

from deployments.protocol import Request
from deployments.protocol.errors import ContextTooLong, InvalidRequest
from deployments.text import prompt
from tests.text.models import GRANITE, SMOL, T5, USER, build, chat, codec_of, ids_of, sentencepiece, tokenizer_of, tool

CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "sunny"}
EACH = "{%% for m in messages %%}%s{%% endfor %%}"


def encode(name, request, **options):
    return codec_of(name).encode(request, **options).token_ids


def rendered(template, request):
    tokenizer = sentencepiece()
    tokenizer.chat_template = template
    return tokenizer.decode(build(tokenizer).encode(request).token_ids)


def text(*texts):
    return [{"type": "text", "text": each} for each in texts]


@pytest.mark.parametrize("name", [SMOL, T5, "sentencepiece", "bytes"])
def test_a_string_gets_the_tokenizers_own_ids(name):
    assert encode(name, Request(" Hello\n世界")) == tokenizer_of(name).encode(" Hello\n世界")
    assert encode(name, Request("Hello", add_special_tokens=False)) == ids_of(name, "Hello")


def test_there_is_one_bos():
    assert encode("sentencepiece", Request("<s>a")).count(1) == 1
    assert rendered("{{ bos_token }}" + EACH % "{{ m.content }}", chat()).count("<s>") == 1


def test_an_empty_prompt_starts_a_text():
    assert encode(SMOL, Request("")) == [tokenizer_of(SMOL).bos_token_id]
    assert encode(T5, Request("")) == [tokenizer_of(T5).eos_token_id]


@pytest.mark.parametrize(("token_ids", "cause"), [([], "empty"), ([5, -1], "-1"), ([49152], "49152")])
def test_token_ids_are_checked(token_ids, cause):
    with pytest.raises(InvalidRequest, match=cause):
        encode(SMOL, Request(token_ids))


def test_half_a_surrogate_pair_reads_as_the_replacement_character():
    assert encode(SMOL, Request("a\ud83db")) == ids_of(SMOL, "a\ufffdb")
    assert encode(SMOL, chat(USER | {"content": "\udc00"})) == encode(SMOL, chat(USER | {"content": "\ufffd"}))


@pytest.mark.parametrize("name", [SMOL, T5, "sentencepiece"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("huge", [2**20, 64])
def test_truncation_keeps_the_special_tokens(name, side, huge, monkeypatch):
    monkeypatch.setattr(prompt, "HUGE_CHARACTERS", huge)
    words = " ".join(map(str, range(2000)))
    whole = tokenizer_of(name).encode(words)
    opening, closing = int(name == "sentencepiece"), int(name == T5)
    head = opening if side == "left" else 10 - closing
    expected = whole[:head] + whole[len(whole) - (10 - head) :]
    assert encode(name, Request(words, truncate=10, truncation_side=side)) == expected
    assert encode(name, Request(words, truncate=len(whole), truncation_side=side)) == whole


def test_a_huge_text_is_refused_without_being_tokenized_whole(monkeypatch):
    monkeypatch.setattr(prompt, "HUGE_CHARACTERS", 64)
    with pytest.raises(ContextTooLong, match="maximum context length is 100 tokens"):
        encode(SMOL, Request("word " * 10_000), context=100)
    assert len(encode(T5, Request("a" + " " * 10_000 + "b"), context=100)) < 10


@pytest.mark.parametrize(("name", "text"), [(SMOL, "word " * 200_000), (T5, " " * 3_000_000)], ids=["words", "spaces"])
def test_little_of_a_prompt_far_beyond_the_context_is_tokenized(name, text, monkeypatch):
    encoder, sizes = codec_of(name)._encoder, []
    tokenize = encoder._ids
    monkeypatch.setattr(encoder, "_ids", lambda text: sizes.append(len(text)) or tokenize(text))
    with pytest.raises(ContextTooLong):
        encode(name, chat(USER | {"content": text}), context=2048)
    assert sum(sizes) <= prompt.HUGE_CHARACTERS


def test_spans_point_into_the_text():
    spans = codec_of(T5).tokenize("Hello wörld", add_special_tokens=True)
    assert [span.id for span in spans] == tokenizer_of(T5).encode("Hello wörld")
    assert (spans[0].text, spans[0].start, spans[0].stop, spans[-1].text) == ("Hello", 0, 5, "")


def test_threads_share_a_codec():
    tokenizer = sentencepiece()
    tokenizer("a", truncation=True, max_length=4)
    codec = build(tokenizer)
    requests = [Request("a re " * 2000, truncate=limit) for limit in (None, 5, 50) * 20]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(codec.encode, requests)) == [codec.encode(request) for request in requests]


def test_a_tool_loop_gets_the_ids_that_transformers_gives():
    tools = [tool("f", {"a": {"type": "integer"}})]
    sent = [
        {"role": "developer", "content": "Be brief."},
        USER | {"content": text("One", "Two")},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        RESULT,
    ]
    plain = [sent[0] | {"role": "system"}, *sent[1:]]
    expected = tokenizer_of(GRANITE).apply_chat_template(plain, tools, add_generation_prompt=True)["input_ids"]
    assert encode(GRANITE, chat(*sent, tools=tools)) == expected


def test_tools_that_may_not_be_called_are_not_shown():
    assert encode(GRANITE, chat(tools=[tool("f", {})], tool_choice="none")) == encode(GRANITE, chat())


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{{ '' + m.content }}",
        "{% for part in m.content %}{{ part.text }}{{ '\n' if not loop.last }}{% endfor %}",
    ],
)
@pytest.mark.parametrize("content", ["a\nb", text("a", "b")])
def test_content_takes_the_shape_that_the_template_reads(body, content):
    assert rendered(EACH % body, chat(USER | {"content": content})) == "a\nb"


@pytest.mark.parametrize(
    "arguments", ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"]
)
def test_arguments_take_the_shape_that_the_template_reads(arguments):
    template = EACH % ("{% for c in m.tool_calls %}{{ " + arguments + " }}{% endfor %}")
    assert rendered(template, chat({"role": "assistant", "content": None, "tool_calls": [CALL]})) == '{"a": 1}'


@pytest.mark.parametrize("late", ["{{ raise_exception('late') }}", ""])
def test_late_system_messages_join_the_first_if_the_template_has_no_place_for_them(late):
    template = EACH % (
        "{% if m.role == 'system' and not loop.first %}" + late + "{% else %}[{{ m.content }}]{% endif %}"
    )
    messages = [{"role": "system", "content": "a"}, USER, {"role": "developer", "content": "b"}]
    assert rendered(template, chat(*messages)) == "[a\n\nb][Hello]"
    assert rendered(EACH % "[{{ m.content }}]", chat(*messages)) == "[a][Hello][b]"


def test_words_and_calls_get_a_turn_each_if_the_template_takes_only_one():
    call = "{{ m.tool_calls[0].function.arguments | tojson }}"
    body = "{% if 'tool_calls' in m %}" + call + "{% else %}{{ m.content }}{% endif %}|"
    messages = [USER | {"tool_calls": []}, {"role": "assistant", "content": "Wait", "tool_calls": [CALL, CALL]}]
    assert rendered(EACH % body, chat(*messages)) == 'Hello|Wait|{"a": 1}|{"a": 1}|'


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{{ raise_exception('takes only speech') }}", "takes only speech"),
        ("{{ m.content if m.role == 'user' }}", "ignores the content of a message with the role 'assistant'"),
    ],
)
def test_what_no_rearrangement_mends_is_refused(body, cause):
    with pytest.raises(InvalidRequest, match=cause):
        rendered(EACH % body, chat(USER, {"role": "assistant", "content": "Hi"}))


def test_calls_and_results_become_text_for_a_template_that_has_no_place_for_them():
    template = EACH % "{{ m.role + ': ' + m.content + '|' if m.role != 'tool' }}"
    assert rendered(template, chat(USER, {"role": "assistant", "tool_calls": [CALL]}, RESULT)) == (
        'user: Hello|assistant: Tool call: {"name": "f", "arguments": {"a": 1}}|user: Result of f:\nsunny|'
    )


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", "Oslo"])
def test_malformed_arguments_of_an_earlier_call_are_shown_as_they_were(arguments):
    template = EACH % "{% for c in m.tool_calls %}{{ c.function.arguments.values() | join }}{% endfor %}"
    call = {"function": {"name": "f", "arguments": arguments}}
    assert rendered(template, chat({"role": "assistant", "tool_calls": [call]})) == arguments


@pytest.mark.parametrize(
    ("given", "effort"),
    [
        ({"reasoning_effort": "minimal"}, "high"),
        ({"reasoning_effort": "none"}, "none"),
        ({"enable_thinking": True}, "high"),
        ({"enable_thinking": False}, "none"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(given, effort):
    check = "{{ raise_exception('no') if reasoning_effort is defined and reasoning_effort not in ['none', 'high'] }}"
    template = check + EACH % "{{ m.content }}" + " {{ reasoning_effort }}"
    assert rendered(template, chat(template_arguments=given)) == f"Hello {effort}"


@pytest.mark.parametrize("key", ["chat_template", "tokenize", "messages", "tools", "tokenizer_kwargs", "bos_token"])
def test_a_request_cannot_choose_a_template(key):
    with pytest.raises(InvalidRequest, match=key):
        encode(SMOL, chat(template_arguments={key: "{{ 1 }}"}))


@pytest.mark.parametrize("variable", ["enable_thinking", "thinking"])
def test_thinking_is_switched_under_either_name(variable):
    template = EACH % "{{ m.content }}" + "{{ '!' if " + variable + " }}"
    assert [rendered(template, chat(thinking=each)) for each in (True, False)] == ["Hello!", "Hello"]


def test_a_final_message_can_be_continued():
    request = chat(USER, {"role": "assistant", "content": "Well"}, template_arguments={"continue_final_message": True})
    assert tokenizer_of(SMOL).decode(encode(SMOL, request)).endswith("assistant\nWell")


def test_a_model_without_a_template_reads_a_chat_as_text():
    assert not codec_of(T5).has_chat_template
    assert encode(T5, chat()) == encode(T5, Request("Hello"))
    talk = chat(USER, {"role": "assistant", "content": "Hi"}, USER)
    assert encode(T5, talk) == encode(T5, Request("User: Hello\nAssistant: Hi\nUser: Hello\nAssistant:"))
    with pytest.raises(InvalidRequest, match="cannot call tools"):
        encode(T5, chat(tools=[tool("f", {})]))

"""The checks that benchmarks/templates.py makes of real templates, on small ones of our own."""

import json

import pytest

from benchmarks.template_checks import CHECKS, Subject
from benchmarks.template_conversations import FIRST, TOOLS, calls, result
from deployments.protocol import Grammar, Request
from deployments.protocol.errors import InvalidRequest
from tests.text.models import USER, chat, codec_of, permits, read, tokenizer_of
from tests.text.templates import OTHER_TEMPLATES, TEMPLATES

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"


def prompt_of(name, request):
    return tokenizer_of(name).decode(codec_of(name).encode(request).token_ids)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", TEMPLATES | OTHER_TEMPLATES)
def test_a_template_takes_every_conversation_and_its_turns_are_read_back(name, special):
    subject = Subject((TEMPLATES | OTHER_TEMPLATES)[name], special)
    assert subject.codec.calls_tools == (name in TEMPLATES)
    assert [fault for check in CHECKS for fault in check(subject)] == []


def test_the_checks_notice_markers_that_leak():
    subject = Subject(OTHER_TEMPLATES["marked answer"], special=False)
    subject.codec.markers = codec_of("json").markers
    assert any("<mull>" in fault for check in CHECKS for fault in check(subject))


def test_an_unknown_format_is_refused_with_the_settings_that_help():
    with pytest.raises(InvalidRequest, match=r"`chat_template`.*`tool_format`.*mistral"):
        Subject(OTHER_TEMPLATES["wrapped"], special=True).codec.encode(chat(tools=TOOLS))


@pytest.mark.parametrize(
    ("name", "reply", "reasoning", "text"),
    [
        ("harmony special", f"{ANALYSIS}Easy.{NEXT}{FINAL}Five.", "Easy.", "Five."),
        ("harmony special", f"{FINAL}Five.", "", "Five."),
        ("harmony special", f"{ANALYSIS}A.{NEXT}{ANALYSIS}B.{NEXT}{FINAL}Five.", "A.B.", "Five."),
        ("harmony special", f"<|channel|>commentary<|message|>So.{NEXT}{FINAL}Five.", "", "So.\nFive."),
        ("harmony special", "<|channel|>final <|constrain|>JSON<|message|>{}", "", "{}"),
        ("harmony special", f"{ANALYSIS}Easy.<|end|><|start|>", "Easy.", ""),
        ("gemma4 special", "<|channel>thought\nEasy.\n<channel|>Five.", "Easy.", "Five."),
        ("mistral special", "[THINK]Easy.[/THINK]Five.", "Easy.", "Five."),
    ],
)
def test_each_family_has_its_own_markers(name, reply, reasoning, text):
    piece = read(name, chat(), reply)
    assert (piece.reasoning, piece.text) == (reasoning, text)


@pytest.mark.parametrize(
    "header",
    ["<|channel|>commentary to=functions.tell_time <|constrain|>json", " to=functions.tell_time<|channel|>commentary"],
)
def test_harmony_names_the_recipient_on_either_side_of_the_channel(header):
    piece = read("harmony special", chat(tools=TOOLS), f"{ANALYSIS}Ask.{NEXT}{header}<|message|>{{}}<|call|>")
    assert (piece.reasoning, piece.text, [call.name for call in piece.calls]) == ("Ask.", "", ["tell_time"])


def test_a_forced_answer_comes_in_the_models_own_frame_and_may_quote_it():
    request = chat(grammar=Grammar("json", {"type": "string"}))
    reply = f'{ANALYSIS}Easy.{NEXT}{FINAL}"{NEXT}"'
    assert permits("harmony special", request, reply)
    assert json.loads(read("harmony special", request, reply).text) == NEXT


def test_tools_are_described_to_a_template_that_does_not_read_them():
    prompt = prompt_of("deepseek", chat({"role": "system", "content": "Be brief."}, USER, tools=TOOLS))
    system = prompt.partition("<|im_end|>")[0]
    assert system.startswith("<|im_start|>system: Be brief.\n\n## Tools")
    assert json.dumps(TOOLS[0]["function"]["parameters"]) in system
    assert "<｜tool▁call▁begin｜>function<｜tool▁sep｜>tool_name\n```json" in system


def test_a_result_follows_its_own_call_where_a_turn_has_one_call():
    prompt = prompt_of("harmony special", chat(FIRST, calls(5, 6), result(6), result(5), tools=TOOLS))
    places = [prompt.index(text) for text in ('"word6"', "word60", '"word5"', "word50")]
    assert places == sorted(places)
    assert prompt.count("<|start|>tool<|message|>") == 2


def test_only_the_repairs_that_a_template_needs_are_made():
    prompt = prompt_of("mistral", chat(FIRST, USER, calls(5, 6), result(5), result(6), tools=TOOLS))
    assert "user: word1\n\nHello<|im_end|>" in prompt
    assert prompt.count("assistant: [TOOL_CALLS]") == 1
    assert prompt.count("<|im_start|>tool: ") == 2


def test_kimi_sees_earlier_calls_with_ids_of_its_own_form():
    assert "functions.write_file:1<" in prompt_of("kimi", chat(FIRST, calls(5, 6), result(5), result(6)))


def test_special_tokens_are_kept_on_request():
    assert read("json", Request("a"), "b<|im_start|>c").text == "bc"
    assert read("json", Request("a", skip_special_tokens=False), "b<|im_start|>c").text == "b<|im_start|>c"

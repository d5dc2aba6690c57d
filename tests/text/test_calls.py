import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.protocol import ToolCall
from deployments.protocol.errors import InvalidRequest
from deployments.text.calls import FORMATS
from tests.text.models import (
    GRANITE,
    SMOL,
    TURNS,
    USER,
    build,
    chat,
    codec_of,
    ids_of,
    permits,
    pieces_of,
    read,
    sentencepiece,
    tokenizer_of,
    tool,
)
from tests.text.templates import TEMPLATES

TOOLS = [tool("write", {"text": {"type": "string"}, "count": {"type": "integer"}}), tool("wait", {})]
CALLS = [("write", {"text": '    世 "}" </tool_call>\n', "count": 3}), ("wait", {})]
# Harmony's markers are special tokens in every model that has them.
NAMES = [form + special for form in TEMPLATES for special in ("", " special") if form + special != "harmony"]
every_form = pytest.mark.parametrize("name", [*NAMES, GRANITE])
NEXT_MESSAGE = "<|end|><|start|>assistant"


def written(name, calls):
    """The calls as a model of that form writes them, which is how its template does."""
    form = "json" if name == GRANITE else name.split()[0]
    if form == "harmony":
        head = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
        return NEXT_MESSAGE.join(head.format(each) + json.dumps(values, ensure_ascii=False) for each, values in calls)
    made = []
    for function, arguments in calls:
        spelled = json.dumps(arguments, ensure_ascii=False) if form.startswith("deepseek") else arguments
        identifier = f"functions.{function}:0" if form == "kimi" else "abcdefghi"
        made.append({"id": identifier, "function": {"name": function, "arguments": spelled}})
    turns = [USER, {"role": "assistant", "content": "", "tool_calls": made}]
    text = tokenizer_of(form).apply_chat_template(turns, tokenize=False)
    return text.partition("assistant: ")[2].removesuffix("<|im_end|>")


def said(name, text):
    """The text as a model writes it before a call."""
    return f"<|channel|>commentary<|message|>{text}{NEXT_MESSAGE}" if name.startswith("harmony") else text


def test_every_format_has_a_template_here_and_is_found_in_it():
    assert {name: codec_of(name).form.name for name in TEMPLATES} == {name: name.split("-")[0] for name in TEMPLATES}
    assert {name.split("-")[0] for name in TEMPLATES} == {form.name for form in FORMATS}


def made(piece):
    return [(call.name, json.loads(call.arguments)) for call in piece.calls]


@every_form
def test_calls_are_parted_from_the_text(name):
    piece = read(name, chat(tools=TOOLS), said(name, "One moment.\n\n") + written(name, CALLS) + "\n")
    assert (piece.text, made(piece)) == ("One moment.", CALLS)


@every_form
def test_text_without_a_call_is_untouched(name):
    text = ' a < b; <tool> {"name": "Ann", "age": 3} \n'
    piece = read(name, chat(tools=TOOLS), text)
    assert (piece.text, piece.calls) == (text, ())


@every_form
def test_the_limit_swept_through_the_calls_breaks_none(name):
    token_ids = ids_of(name, said(name, "Sure.\n"), written(name, CALLS))
    gap = re.match(r"\n*", written(name, CALLS))[0]
    counts = set()
    for limit in range(len(token_ids) + 1):
        piece = read(name, chat(tools=TOOLS), token_ids[:limit], cut_off=True)
        assert ("Sure.\n" + gap).startswith(piece.text)
        assert made(piece) == CALLS[: len(piece.calls)]
        counts.add(len(piece.calls))
    assert counts == ({0, 2} if "list" in name else {0, 1, 2})


@every_form
def test_one_call_ends_the_reply_if_calls_may_not_be_parallel(name):
    piece = read(name, chat(tools=TOOLS, parallel_tool_calls=False), written(name, CALLS))
    assert (piece.text, made(piece), piece.stopped) == ("", CALLS[:1], True)


@every_form
def test_stops_do_not_cut_a_call(name):
    assert made(read(name, chat(tools=TOOLS), written(name, CALLS), stop=("count",))) == CALLS


@pytest.mark.parametrize("name", [*(name for name in NAMES if "harmony" not in name), GRANITE])
def test_no_call_is_read_when_none_is_allowed(name):
    piece = read(name, chat(tools=TOOLS, tool_choice="none"), written(name, CALLS))
    assert (piece.text, piece.calls) == (written(name, CALLS), ())


FRAGMENTS = ["\n", " ", "a", "世", "🙂", "<", "</", "<tool", "{", '"', "\\", ";", "STO", "STOP", "</think", "<think>"]
MARKERS = ["</think>", "</parameter>", "<|python_tag|>", "}", " `", NEXT_MESSAGE, "<|channel|>final<|message|>"]
prose = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)


def tags_of(name):
    """The tags in the model's calls, and the markers of its thinking."""
    markers = codec_of(name).markers
    return [*dict.fromkeys(re.findall(r"<[^<>]+>|\[[A-Z_]+\]", written(name, CALLS))), markers.open, markers.close]


def read_parts(name, request, parts, stop, cut_off):
    """Like `read`, for a model whose tokens are these texts."""
    codec = codec_of(name)
    reader = codec.reader(request, codec.encode(request), stop)
    reader._detokenizer = SimpleNamespace(push=parts.__getitem__, finish=lambda cut_off: "")
    pieces = [*map(reader.push, range(len(parts))), reader.finish(cut_off)]
    text, reasoning = ("".join(getattr(piece, key) for piece in pieces) for key in ("text", "reasoning"))
    return text, reasoning if not pieces[-1].stopped else "", [call for piece in pieces for call in piece.calls]


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=80, derandomize=True, deadline=None)
@given(data=st.data())
def test_output_cut_anywhere_adds_up_to_the_same_reply(name, data):
    call = prose.map(lambda text: written(name, [("write", {"text": text})]))
    broken = st.tuples(call, st.integers(1, 120)).map(lambda pair: pair[0][: pair[1]])
    tag = st.sampled_from(MARKERS + tags_of(name))
    text = "".join(data.draw(st.lists(prose | call | broken | tag, max_size=6)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=20)))
    parts = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    request = chat(tools=TOOLS, thinking=data.draw(st.sampled_from([None, True, False])))
    options = {"stop": ("STOP",), "cut_off": data.draw(st.booleans())}

    whole = read(name, request, text, **options)
    assert read(name, request, ids_of(name, *parts), **options) == whole
    assert read(name, request, ids_of(name, *text), **options) == whole
    assert read_parts(name, request, parts, **options) == read_parts(name, request, [text], **options)
    assert "\ufffd" not in whole.text + whole.reasoning
    assert "STOP" not in whole.text or whole.calls


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=20, derandomize=True, deadline=None)
@given(data=st.data())
def test_a_tag_mentioned_in_prose_is_prose(name, data):
    tags = [tag for tag in tags_of(name) if tag != NEXT_MESSAGE]
    mention = st.tuples(st.sampled_from(["{}", "`{}`", '"{}', "({})"]), st.sampled_from(tags))
    mentions = data.draw(st.lists(mention, min_size=1, max_size=3))
    text = "A call has " + ", or else ".join(frame.format(tag) for frame, tag in mentions) + " in it. And so on."
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    parts = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    request = chat(tools=TOOLS)

    assert read_parts(name, request, parts, (), cut_off=data.draw(st.booleans())) == (text, "", [])
    piece = read(name, request, said(name, text + "\n") + written(name, CALLS))
    assert (piece.text, made(piece)) == (text, CALLS)


@every_form
def test_a_whole_call_in_inline_code_is_prose(name):
    text = f"It looks like `{written(name, CALLS[1:]).strip()}`."
    piece = read(name, chat(tools=TOOLS), text)
    assert (piece.text, piece.calls) == (text, ())


def test_prose_after_a_mentioned_tag_is_streamed_at_once():
    text = "A call opens with <tool_call> and then has a name."
    pieces = pieces_of("json", chat(tools=TOOLS), ids_of("json", text))
    assert "".join(piece.text for piece in pieces[:-1]) == text


@every_form
def test_a_long_call_is_read_whole(name):
    calls = [("write", {"text": "if (a[0] > b) { return c; }\n" * 40})]
    assert made(read(name, chat(tools=TOOLS), written(name, calls))) == calls


@every_form
def test_calls_that_the_server_writes_are_read_back_and_fit_its_grammar(name):
    calls = [("write", {"count": 3, "text": 'a "b"\n'} if "gemma" in name else {"text": 'a "b"\n', "count": 3})]
    text = codec_of(name).form.write(calls)
    assert made(read(name, chat(tools=TOOLS), text)) == calls
    assert permits(name, chat(tools=TOOLS, tool_choice="required", thinking=False), text)


def test_an_xml_call_without_its_opening_tag_counts_if_the_tool_was_offered():
    reply = "<function=write>\n<parameter=text>\nx\n</parameter>\n</function>\n</tool_call>"
    piece = read("xml", chat(tools=TOOLS), reply)
    assert (piece.text, made(piece)) == ("", [("write", {"text": "x"})])
    assert read("xml", chat(tools=TOOLS[1:]), reply).text == reply
    strict = {"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}
    assert read("xml", chat(tools=[strict]), reply).calls == ()  # no grammar has checked it


def test_gemmas_values_nest():
    reply = '<|tool_call>call:wait{a b:[1,<|"|>x,y:{"\\<|"|>,None],c:{d:true}}<tool_call|>'
    arguments = {"a b": [1, 'x,y:{"\\', None], "c": {"d": True}}
    assert made(read("gemma4 special", chat(tools=TOOLS), reply)) == [("wait", arguments)]


def test_a_name_that_the_format_cannot_carry_is_refused():
    with pytest.raises(InvalidRequest, match="cannot write the name 'a b'"):
        read("glm", chat(tools=[tool("a b", {})]), "")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, "None", "None"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "    indented\n", "    indented\n"),
        ({"type": "string"}, "\n\na </parameter> b", "\n\na </parameter> b"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, "123", 123),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "1e-05", 1e-5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "array"}, '["a", null]', ["a", None]),
        ({"type": "object"}, "{'a': True}", {"a": True}),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "123", "123"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "123", 123),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"enum": ["1", "None"]}, "None", "None"),
        ({"enum": [1, 2]}, "2", 2),
        ({"$ref": "#/$defs/Zip"}, "90210", "90210"),
        ({"allOf": [{"$ref": "#/$defs/Zip"}], "description": "A code"}, "90210", "90210"),
        ({"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "null"}]}, "True", True),
        ({}, "[1]", [1]),
    ],
)
def test_values_without_quotes_are_typed_by_the_resolved_schema(schema, text, value):
    definitions = {"Zip": {"type": "string"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "boolean"}]}}
    tools = [tool("f", {"x": schema}, **{"$defs": definitions})]
    (call,) = read("xml", chat(tools=tools), written("xml", [("f", {"x": text})])).calls
    assert call.arguments == json.dumps({"x": value})


def test_json_values_of_a_type_that_the_schema_forbids_are_converted():
    piece = read("json", chat(tools=TOOLS), written("json", [("write", {"text": 123, "count": "3"})]))
    assert made(piece) == [("write", {"text": "123", "count": 3})]


def test_numbers_and_escapes_survive():
    arguments = r'{"a": 1e999, "b": 0.10000000000000000001, "c": "\ud83d"}'
    reply = f'<tool_call>{{"name": "wait", "arguments": {arguments}}}</tool_call>'
    assert read("json", chat(tools=TOOLS), reply).calls == (ToolCall("wait", arguments),)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("xml", "<tool_call>\n<function=write>\n<parameter=text>\nx</parameter>\n</function>\n</tool_call>"),
        ("xml", "<tool_call><function=write><parameter=text>x</parameter></function></tool_call>"),
        ("xml", "<tool_call>\n<function=write>\n<parameter=text>\nx\n</function>\n</tool_call>"),
        ("xml", "<tool_call>\n<function=write>\n<parameter=text>\nx\n</parameter>\n</tool_call>"),
        ("xml", "<tool_call>\n<function=write>\n<parameter=text>\nx\n</parameter>\n</function>\n"),
        ("json", '<tool_call>{"arguments": "{\\"text\\": \\"x\\"}", "name": "write"}</tool_call>'),
        ("json", '<tool_call>\n{"name": "write", "arguments": {"text": "x"}}\n'),
        ("llama3 special", '<|python_tag|>{"type": "function", "name": "write", "parameters": {"text": "x"}}'),
        ("llama3", '{\n  "name": "write",\n  "parameters": {"text": "x"}\n}\n'),
        ("deepseek", '<｜tool▁call▁begin｜>write<｜tool▁sep｜>{"text": "x"}<｜tool▁call▁end｜>'),
    ],
)
def test_loose_framing_still_gives_two_calls(name, reply):
    piece = read(name, chat(tools=TOOLS), reply * 2)
    assert (piece.text, made(piece)) == ("", [("write", {"text": "x"})] * 2)


@pytest.mark.parametrize(
    ("name", "malformed"),
    [
        ("json", '<tool_call>{"name": "write", "arguments": {"text": }}</tool_call>'),
        ("json", '<tool_call>{"name": "write", "text": "x"}</tool_call>'),
        ("json", '<tool_call>{"name": "write", "arguments": [1]}</tool_call>'),
        ("json", "<tool_call>" + "[" * 3000 + "</tool_call>"),
        ("xml", "<tool_call>write(x)</tool_call>"),
        ("llama3", '{"name": "unknown", "parameters": {}}'),
        ("deepseek", "<｜tool▁call▁begin｜>write<｜tool▁call▁end｜>"),
    ],
)
def test_a_malformed_call_is_text_and_spares_the_next(name, malformed):
    piece = read(name, chat(tools=TOOLS), malformed + written(name, CALLS[1:]))
    assert (piece.text, made(piece)) == (malformed, CALLS[1:])


@pytest.mark.parametrize("name", ["json", "xml", "llama3"])
def test_a_call_that_the_model_abandons_is_text(name):
    reply = written(name, CALLS).partition("世")[0].rstrip()
    piece = read(name, chat(tools=TOOLS), reply)
    assert (piece.text, piece.calls) == (reply, ())


def test_a_call_is_released_by_the_token_that_completes_it():
    pieces = pieces_of(GRANITE, chat(tools=TOOLS), ids_of(GRANITE, written(GRANITE, CALLS[1:])))
    assert [bool(piece.calls) for piece in pieces[-3:]] == [False, True, False]


def test_tools_are_refused_by_a_template_that_ignores_them():
    with pytest.raises(InvalidRequest, match="ignores tools") as refusal:
        read(SMOL, chat(tools=TOOLS), "")
    assert refusal.value.param == "tools"


def test_the_setting_names_a_form_that_the_template_does_not_show():
    tokenizer = sentencepiece()
    tokenizer.chat_template = TURNS
    with pytest.raises(InvalidRequest, match="tool_format"):
        build(tokenizer).encode(chat(tools=TOOLS))
    assert build(tokenizer).encode(chat(tools=TOOLS, structured=False)).token_ids
    assert build(tokenizer, tool_format="xml").encode(chat(tools=TOOLS)).token_ids
    tokenizer.chat_template = TEMPLATES["json"]
    assert build(tokenizer, tool_format="xml").form.name == "xml"

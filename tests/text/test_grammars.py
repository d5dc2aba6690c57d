import enum
import json
import re
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import jsonschema
import numpy as np
import pydantic
import pytest

from deployments.protocol import Grammar, Request
from deployments.protocol.errors import InvalidRequest
from tests.text.models import (
    GRANITE,
    SMOL,
    T5,
    chat,
    codec_of,
    constraint_of,
    ids_of,
    permits,
    ramble,
    read,
    tokenizer_of,
    tool,
)
from tests.text.schemas import SCHEMAS, SHORT, SMALL, record
from tests.text.templates import TEMPLATES

VOCABULARIES = [SMOL, GRANITE, T5, "sentencepiece", "bytes"]
FORMS = [GRANITE, "xml", "deepseek", *(name + " special" for name in TEMPLATES)]
TOOLS = [{"type": "function", "function": {"name": f"f{i}", "parameters": each}} for i, each in enumerate(SCHEMAS)]
ANSWER = Grammar("json", record(a=SHORT))
CALL = '<tool_call>\n{"name": "f0", "arguments": {"name": "x", "age": 3}}\n</tool_call>'


def finished(name, request, tries):
    if "harmony" in name:  # its thinking cannot be turned off, and a random reply that starts thinking never ends
        tries *= 3
    replies = [reply for seed in range(tries) if (reply := ramble(name, request, seed))]
    assert replies
    return replies


def validate(value, schema):
    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", VOCABULARIES)
def test_whatever_tokens_are_picked_the_json_fits_its_schema(name):
    for schema in SCHEMAS:
        for reply in finished(name, Request("Say:", grammar=Grammar("json", schema)), 4):
            validate(json.loads(reply.text), schema)


@pytest.mark.parametrize("name", VOCABULARIES)
@pytest.mark.parametrize("pattern", ["yes|no", r" \d{2}/\d{2} \.", "^\\{a\n<b>\\}$", "(é|ü){2}", ""])
def test_whatever_tokens_are_picked_the_text_matches_its_pattern(name, pattern):
    for reply in finished(name, Request("Say:", grammar=Grammar("regex", pattern)), 3):
        assert re.fullmatch(pattern, reply.text)


@pytest.mark.parametrize("name", FORMS)
def test_a_named_tool_is_called_once_with_arguments_that_fit(name):
    for index, schema in enumerate(SCHEMAS):
        for reply in finished(
            name, chat(tools=TOOLS, tool_choice="required", forced_tool=f"f{index}", thinking=False), 3
        ):
            (call,) = reply.calls
            assert (reply.text, call.name) == ("", f"f{index}")
            validate(json.loads(call.arguments), schema)


@pytest.mark.parametrize("name", FORMS)
def test_a_required_call_may_be_to_any_tool_and_one_of_several(name):
    replies = finished(name, chat(tools=TOOLS, tool_choice="required", thinking=False), 24)
    assert all(reply.calls and not reply.text for reply in replies)
    assert len({call.name for reply in replies for call in reply.calls}) > 1
    assert any(len(reply.calls) > 1 for reply in replies) == ("harmony" not in name)  # there, a call ends the turn


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("function", [{"name": "now"}, tool("now", {})["function"]])
def test_a_tool_without_parameters_gets_none(name, function):
    request = chat(tools=[{"function": function}], tool_choice="required", forced_tool="now", thinking=False)
    assert {reply.calls[0].arguments for reply in finished(name, request, 3)} == {"{}"}


def test_a_forced_xml_string_may_hold_markup():
    request = chat(tools=[tool("f", {"code": {"type": "string"}}, ["code"])], tool_choice="required")
    reply = "<tool_call>\n<function=f>\n<parameter=code>\n  <p>a</p>\n\n</parameter>\n</function>\n</tool_call>"
    assert permits("xml", request, reply)


def test_whitespace_is_bounded_whatever_the_schema_asks():
    schema = record(a=SMALL) | {"x-guidance": {"whitespace_flexible": True}}
    request = chat(grammar=Grammar("json", schema))
    assert permits(SMOL, request, '{"a": 1}')
    assert permits(SMOL, request, '{"a":1}')
    assert not any(permits(SMOL, request, text) for text in ('{"a":  1}', '{\n"a": 1}', ' {"a": 1}', '{"a": 1} '))


def test_unlisted_keys_are_written_only_where_the_schema_invites_them():
    def permits_extra(schema):
        return permits(SMOL, chat(grammar=Grammar("json", schema)), '{"a": 1, "b": 2}')

    assert not permits_extra(record(a=SMALL))
    assert permits_extra(record(a=SMALL) | {"additionalProperties": True})
    assert permits_extra({"type": "object"})
    assert permits_extra({"allOf": [record(a=SMALL), record(b=SMALL)]})


@pytest.mark.parametrize("name", ["json", "json special"])
def test_thinking_comes_before_the_constrained_answer(name):
    reply = 'Not {JSON}.\n</think>\n\n{"a": "x"}'
    request = chat(grammar=ANSWER, thinking=True)
    assert permits(name, request, reply)
    assert not permits(name, request, '{"a": "x"}')
    assert not permits(name, request, "Hm.</think>\n\nNot JSON")
    piece = read(name, request, reply)
    assert (piece.reasoning, piece.text) == ("Not {JSON}.", '{"a": "x"}')

    assert permits(name, chat(grammar=ANSWER), "<think>" + reply)
    assert permits(name, chat(grammar=ANSWER), '{"a": "x"}')
    assert not permits(name, chat(grammar=ANSWER, thinking=False), "<think>" + reply)
    assert permits(name, chat(tools=TOOLS, tool_choice="required", thinking=True), "Hm.</think>\n\n" + CALL)


def test_a_reply_that_is_all_text_has_no_thinking_to_spoil_its_json():
    assert permits("json", chat(grammar=ANSWER, thinking=True, structured=False), '{"a": "x"}')
    assert not permits(GRANITE, chat(grammar=ANSWER), '<think></think>\n\n{"a": "x"}')


def test_with_optional_tools_the_reply_is_calls_or_the_answer():
    request = chat(tools=TOOLS, grammar=Grammar("json", record(a={"type": "string"})))
    answer = '{"a": "<tool_call>"}'
    assert permits(GRANITE, request, CALL)
    assert permits(GRANITE, request, answer)
    assert not permits(GRANITE, request, "Hello")
    assert read(GRANITE, request, CALL).calls[0].name == "f0"
    assert read(GRANITE, request, answer).text == answer


@pytest.mark.parametrize("name", [GRANITE, "json"])
def test_a_strict_tool_is_optional_but_its_arguments_fit(name):
    request = chat(tools=[{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}])
    assert permits(name, request, "Just <words>.")
    assert permits(name, request, "Looking.\n" + CALL)
    assert not permits(name, request, "Looking.\n" + CALL.replace("3", '"3"'))
    assert constraint_of(name, chat(tools=TOOLS)) is None


def test_a_complete_reply_allows_only_the_end_and_copies_go_their_own_way():
    constraint = constraint_of(SMOL, chat(grammar=Grammar("regex", "yes")))
    copy = constraint.copy()
    constraint.accept(*ids_of(SMOL, "yes"))
    assert np.flatnonzero(constraint.allowed()).tolist() == [tokenizer_of(SMOL).eos_token_id]
    assert not copy.allowed()[tokenizer_of(SMOL).eos_token_id]


def test_special_tokens_are_not_text():
    allowed = constraint_of(SMOL, chat(grammar=Grammar("regex", ".+"))).allowed()
    assert not allowed[list(tokenizer_of(SMOL).added_tokens_decoder)].any()


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (Grammar("json", {"type": "array", "uniqueItems": True}), "uniqueItems"),
        (Grammar("json", {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (Grammar("json", {"type": "object", "propertyNames": {"maxLength": 3}}), "propertyNames"),
        (Grammar("json", {"$ref": "#/nowhere"}), "nowhere"),
        (Grammar("json", {"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (Grammar("json", {"type": 3}), "type must be"),
        (Grammar("json", {"properties": [1], "required": 3}), "must be"),
        (Grammar("regex", r"(a)\1"), "backreferences"),
        (Grammar("regex", "("), "unclosed"),
    ],
)
def test_what_is_unsupported_is_named(grammar, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        constraint_of(SMOL, chat(grammar=grammar))
    assert "x-guidance" not in refusal.value.message


@pytest.mark.parametrize("name", ["json", "xml"])
@pytest.mark.parametrize("schema", [{"properties": 3}, {"properties": {"a": {"type": "array", "uniqueItems": True}}}])
def test_a_bad_schema_in_a_forced_tool_is_the_callers_error(name, schema):
    with pytest.raises(InvalidRequest) as refusal:
        constraint_of(name, chat(tools=[{"function": {"name": "f", "parameters": schema}}], tool_choice="required"))
    assert refusal.value.param == "tools"
    assert refusal.value.message.startswith("tool 'f': ")


@pytest.mark.parametrize("name", FORMS)
def test_a_loose_tool_need_not_compile_beside_a_strict_one(name):
    strict = {"type": "function", "function": tool("sure", {"a": SMALL}, ["a"])["function"] | {"strict": True}}
    loose = tool("loose", {"b": {"type": "array", "uniqueItems": True}})
    request, write = chat(tools=[strict, loose], thinking=False), codec_of(name).form.write
    for call in [("sure", {"a": 1}), ("loose", {"b": [1, 1]})]:
        assert permits(name, request, write([call]))
        assert [each.name for each in read(name, request, write([call])).calls] == [call[0]]
    assert not permits(name, request, write([("sure", {"a": 999})]))

    loose["function"]["strict"] = True
    with pytest.raises(InvalidRequest, match=r"tool 'loose': .*uniqueItems"):
        constraint_of(name, request)


class Colour(enum.StrEnum):
    RED = "red"


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
UUID4 = "3f2b8c1e-9d4a-4b6f-8e2d-5a7c9b1d3e4f"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (Path, "a/b", 1),
        (date, "2024-02-29", "2023-02-29"),
        (date, "2023-12-31", "1900-02-29"),
        (bytes, "ab", 1),
        (pydantic.SecretStr, "ab", 1),
        (re.Pattern, "a+", 1),
        (pydantic.UUID4, UUID4, UUID4.replace("-4b", "-1b")),
        (Decimal, 1.5, []),
        ({"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?\d*$"}]}, 1.5, "-"),
        (dict[Colour, int], {"red": 1}, {"blue": 1}),
        (dict[UUID, int], {UUID4: 1}, {UUID4: "a"}),
        ({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": SMALL}, {"a": 1}, {"a": ""}),
        ({"type": "object", "propertyNames": {"type": "string", "pattern": "^a"}}, {"ab": 1}, {"b": 1}),
        ({"type": "array", "uniqueItems": False, "minContains": 2}, [1, 1], {}),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"type": "object", "unevaluatedProperties": False, "dependentRequired": {}}, {}, {"a": 1}),
        ({"type": "number", "minimum": 0, "maximum": sys.float_info.max}, 1.5, -1),
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a.b@c.de", "a..b@c.de"),
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a@c.de", ".a@c.de"),
    ],
)
def test_what_pydantic_and_zod_write_is_taken_and_still_enforced(schema, good, bad):
    schema = schema if isinstance(schema, dict) else pydantic.TypeAdapter(schema).json_schema()
    request = chat(grammar=Grammar("json", schema))
    assert permits(SMOL, request, json.dumps(good))
    assert not permits(SMOL, request, json.dumps(bad))


def test_text_that_the_vocabulary_cannot_spell_is_an_error():
    with pytest.raises(InvalidRequest, match="no tokens for"):
        ramble(T5, Request("Say:", grammar=Grammar("json", {"const": "世"})), seed=0)

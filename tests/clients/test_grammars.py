"""Constrained replies of every family, sampled hot and in one batch."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

from deployments.text.grammar.constraint import Constraint
from tests.clients.common import ASK, data_uri, disc
from tests.text.schemas import OPEN, SCHEMAS


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


@pytest.mark.parametrize(("model", "n"), [("chat", 5), ("t5", 3), ("eyes", 2), ("qwen", 3), ("coder", 3)])
def test_hot_replies_fit_their_schemas(local_sdk, model, n):
    """128 replies in all."""
    image = [{"image_url": data_uri(disc("red"))}] if model in ("eyes", "qwen") else []
    messages = [{"role": "user", "content": [*image, {"text": "Make up a record, in JSON."}]}]

    def choices(seed, schema):
        options = {"temperature": 1.5, "top_p": 1, "seed": seed * n, "n": n, "max_tokens": 80}
        options |= {"response_format": schema_format(schema), "extra_body": {"top_k": 0}}
        return local_sdk.chat.completions.create(model=model, messages=messages, **options).choices

    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        replies = list(pool.map(choices, range(len(SCHEMAS)), SCHEMAS))
    texts = []
    for schema, reply in zip(SCHEMAS, replies, strict=True):
        for choice in reply:
            if choice.finish_reason != "length":
                texts.append(choice.message.content)
                jsonschema.validate(json.loads(texts[-1]), schema, format_checker=jsonschema.FormatChecker())
    closed = [choice for schema, reply in zip(SCHEMAS, replies, strict=True) if schema is not OPEN for choice in reply]
    assert [choice.message.content for choice in closed if choice.finish_reason == "length"] == []
    assert len(set(texts)) > len(SCHEMAS)


def test_json_object(local_sdk):
    options = {"temperature": 0, "max_tokens": 60, "response_format": {"type": "json_object"}}
    reply = local_sdk.chat.completions.create(model="granite", messages=ASK, **options)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_an_unsupported_schema_is_named(local_sdk):
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        unique = schema_format({"type": "array", "uniqueItems": True})
        local_sdk.chat.completions.create(model="chat", messages=ASK, response_format=unique)


def test_other_requests_run_while_a_grammar_compiles(local_sdk, monkeypatch):
    compiling, answered, compile_grammar = threading.Event(), threading.Event(), Constraint.compile

    def compile_slowly(*arguments):
        compiling.set()
        assert answered.wait(120)
        return compile_grammar(*arguments)

    def ask(**options):
        return local_sdk.chat.completions.create(model="coder", messages=ASK, max_tokens=9, **options).choices[0]

    monkeypatch.setattr(Constraint, "compile", compile_slowly)
    with ThreadPoolExecutor(1) as pool:
        constrained = pool.submit(ask, response_format=schema_format({"const": 7}))
        assert compiling.wait(120)
        assert ask().finish_reason == "length" and not constrained.done()
        answered.set()
        assert constrained.result().message.content == "7"

"""Seeded searches, against real models, for a body that gets a 5xx or no answer."""

import json

import httpx
import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from deployments.protocol.parameters import Parameters
from tests.api.damage import damage, seeded
from tests.clients.common import ASK, FORECAST, MODELS, TOOLS, data_uri, disc
from tests.text.schemas import SCHEMAS

SEEING = [{"role": "user", "content": [{"text": "a"}, {"image_url": {"url": data_uri(disc("red"))}}]}]
CALL = {"id": "c", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
HISTORY = [*ASK, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": FORECAST}]
FORCED = {"type": "function", "function": {"name": "record", "parameters": SCHEMAS[5]}}
VALID = {
    "/models/qwen": {"inputs": SEEING, "parameters": {"details": True, "truncate": 200}},
    "/models/t5?stream=true": {"inputs": "a", "grammar": {"type": "json", "value": SCHEMAS[3]}},
    "/models/coder/v1/completions": {"prompt": [[1], [2]], "echo": True, "logprobs": 1, "logit_bias": {"1": 1}},
    "/models/qwen/v1/chat/completions": {"messages": HISTORY, "tools": [*TOOLS, FORCED], "tool_choice": "required"},
    "/models/qwen/v1/responses": {"input": HISTORY, "text": {"format": {"type": "json", "schema": SCHEMAS[6]}}},
}
EDGES = [0, 1, 2, -2, 8, -8, 128, 1000, 2**31 - 1, 1e-300, 1e-3, 0.999999, 1e300, True, [], [2], [[2]], {"1": -100}]


@pytest.fixture(scope="module")
def client(standins):
    """Short replies, and no fetching: a made-up body may name any host."""
    from tests.support.local import serve_locally

    models = {
        "qwen": {"family": "vision", "source": str(standins / "qwen3_5")},
        "coder": {"family": "causal", "source": str(standins / "deepseek")},
        "t5": MODELS["t5"],
    }
    args = {"models": models, "images": {"fetch_urls": False}, "limits": {"new_tokens": 3, "n": 3, "beams": 3}}
    with serve_locally(args) as url, httpx.Client(base_url=url, timeout=120) as client:
        yield client


def assert_clean(reply):
    assert reply.status_code in (200, 400, 404, 422), reply.text
    assert reply.status_code != 200 or '{"error":' not in reply.text, reply.text


@pytest.mark.parametrize("path", VALID)
def test_the_undamaged_bodies_are_valid(client, path):
    assert client.post(path, json=VALID[path]).status_code == 200


@pytest.mark.parametrize("path", VALID)
@settings(seeded, max_examples=50)
@given(data=st.data())
def test_a_damaged_body_gets_an_answer_or_a_stated_error(client, path, data):
    assert_clean(client.post(path, content=json.dumps(damage(data.draw, VALID[path]))))


@pytest.mark.parametrize("name", Parameters.model_fields)
def test_a_parameter_at_its_edge_gets_an_answer_or_a_stated_error(client, name):
    for value in EDGES:
        assert_clean(client.post("/models/coder/v1/completions", json={"prompt": "a b", "seed": 0, name: value}))


@pytest.mark.slow
@pytest.mark.parametrize("name", Parameters.model_fields)
def test_a_parameter_at_its_edge_under_beam_search(client, name):
    for value in EDGES:
        body = {"prompt": "a b", "seed": 0, "num_beams": 2, "temperature": 0, name: value}
        assert_clean(client.post("/models/coder/v1/completions", json=body))


@pytest.fixture(scope="module")
def openapi(client):
    return schemathesis.openapi.from_url(str(client.base_url.join("/openapi.json")))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen", "t5"])
@pytest.mark.parametrize("route", ["", "/tokenize", "/v1/completions", "/v1/chat/completions", "/v1/responses"])
@settings(seeded, max_examples=12)
@given(data=st.data())
def test_schemathesis_finds_no_server_error(openapi, model, route, data):
    operation = openapi["/models/{name}" + route]["POST"]
    case = data.draw(operation.as_strategy(generation_mode=GenerationMode.POSITIVE, path_parameters={"name": model}))
    case.call_and_validate(checks=[not_a_server_error, response_schema_conformance], timeout=120)

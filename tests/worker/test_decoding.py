"""Which of request, `defaults`, generation_config.json and route decides each parameter."""

import pytest

from deployments.api.conventions import CHAT, COMPLETIONS, HUGGING_FACE
from deployments.protocol import Request
from deployments.protocol.errors import ContextTooLong, InvalidRequest
from deployments.protocol.parameters import Parameters
from deployments.worker.decoding import DecodingDefaults, checkpoint_parameters

ROUTES = {"huggingface": HUGGING_FACE, "completions": COMPLETIONS, "chat": CHAT}


def resolve(asked=(), route="huggingface", defaults=(), checkpoint=(), prompt=10, encoder_decoder=False):
    layers = Parameters(**dict(defaults)), checkpoint_parameters(dict(checkpoint))
    model = DecodingDefaults(*layers, frozenset({2}), 100, 1000, encoder_decoder, new_tokens_limit=995)
    return model.resolve(Request("", Parameters(**dict(asked)), ROUTES[route]), prompt)


def test_the_request_wins_over_defaults_and_those_over_the_checkpoint():
    found = resolve({"top_k": 1}, defaults={"top_k": 2, "top_p": 0.2}, checkpoint={"top_p": 0.3, "min_p": 0.3})
    assert (found.stated.top_k, found.stated.top_p, found.stated.min_p) == (1, 0.2, 0.3)


@pytest.mark.parametrize(
    ("route", "asked", "defaults", "sampled"),
    [
        ("huggingface", {}, {}, False),
        ("huggingface", {"temperature": 0.7}, {}, True),
        ("huggingface", {"temperature": 0.7}, {"do_sample": False}, False),
        ("huggingface", {"do_sample": True, "temperature": 0}, {}, False),
        ("chat", {}, {}, True),
        ("chat", {}, {"do_sample": False}, False),
        ("chat", {"temperature": 0.7}, {"do_sample": False}, True),
        ("chat", {"temperature": 0}, {"do_sample": True}, False),
    ],
)
def test_whether_tokens_are_drawn(route, asked, defaults, sampled):
    assert resolve(asked, route, defaults).sampled == sampled


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({}, 256),
        ({"route": "completions"}, 16),
        ({"route": "chat"}, 990),
        ({"defaults": {"max_new_tokens": 400}, "prompt": 900}, 100),
        ({"asked": {"max_length": 25}}, 15),
        ({"asked": {"max_new_tokens": 500}, "prompt": 900, "encoder_decoder": True}, 500),
    ],
)
def test_length_of_the_reply(options, length):
    assert resolve(**options).max_new_tokens == length


@pytest.mark.parametrize("layer", ["checkpoint", "defaults"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_default_max_length_gives_the_same_reply_length_whatever_the_prompt(layer, route):
    stated = {layer: {"max_length": 20}}
    assert {resolve(route=route, prompt=length, **stated).max_new_tokens for length in (1, 19, 20, 21, 500)} == {20}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"prompt": 1001}, ContextTooLong, "1000 tokens, but the prompt has 1001"),
        ({"asked": {"max_new_tokens": 991}}, ContextTooLong, "has 10 and 991 more"),
        ({"asked": {"max_new_tokens": 996}, "prompt": 1}, InvalidRequest, "limits.new_tokens"),
        ({"asked": {"logit_bias": {100: 1}}}, InvalidRequest, "logit_bias: token 100"),
        ({"asked": {"min_new_tokens": 9, "max_new_tokens": 8}}, InvalidRequest, "min_new_tokens"),
        ({"asked": {"num_beams": 2, "presence_penalty": 1}}, InvalidRequest, "beam search"),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        resolve(**options)


def test_what_a_checkpoint_states_in_vain_is_warned_of(caplog):
    assert resolve(checkpoint={"top_p": 7, "guidance_scale": 2, "top_k": 5}).stated.top_k == 5
    assert "top_p = 7 is out of range" in caplog.text
    assert "guidance_scale is not supported" in caplog.text

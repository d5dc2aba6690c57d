"""What real models write, from their tokens to the wire."""

import re

import httpx
import pytest
import torch
from transformers import AutoTokenizer

from tests.clients.common import AUTHORIZATION, MODELS, post
from tests.support.oracle import reference_model

ALPHABET = "ABCDEFGHIJKLM"


def both_ways(sdk, text, **options):
    """Makes the model write `text`, and returns the plain reply, which the stream must add up to."""
    options |= {"model": "coder", "prompt": "Say:", "seed": 0}
    options["extra_body"] = {"response_format": {"type": "regex", "value": text}}
    [choice] = sdk.completions.create(**{"max_tokens": 99} | options).choices
    chunks = sdk.completions.create(**{"max_tokens": 99} | options, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    return choice


@pytest.mark.parametrize("text", ["A 世ab", "👩\u200d👩\u200d👧 ok", "ශ්\u200dරී ලංකාව", "a\u2028b\x85c"])
def test_characters_split_over_tokens(local_sdk, text):
    assert both_ways(local_sdk, text).text == text


def test_a_limit_inside_a_character_leaves_it_out(local_sdk):
    texts = [both_ways(local_sdk, "🦩🦩", max_tokens=limit).text for limit in range(1, 9)]
    assert set(texts) == {"", "🦩", "🦩🦩"}


@pytest.mark.parametrize(("stop", "text"), [("DEFGHIJ", "ABC"), ("DEFGX", ALPHABET), ("LMN", ALPHABET)])
def test_stop_strings(local_sdk, stop, text):
    assert both_ways(local_sdk, ALPHABET, stop=stop).text == text


def test_rows_beyond_the_tokenizer_are_never_sampled(local_url):
    body = {"inputs": "a", "temperature": 1, "seed": 0, "max_new_tokens": 100, "ignore_eos": True, "details": True}
    ids = [token["id"] for token in post(f"{local_url}/models/padded/generate", body)["details"]["tokens"]]
    assert len(set(ids)) > 90 and max(ids) < 49152


@pytest.mark.parametrize(("token", "reason"), [(2, "eos_token"), (500, "eos_token"), (700, "eos_token"), (9, "length")])
def test_every_stated_eos_ends_a_reply(local_url, token, reason):
    body = {"inputs": "a", "logit_bias": {token: 100}, "max_new_tokens": 2, "details": True}
    assert post(f"{local_url}/models/padded/generate", body)["details"]["finish_reason"] == reason


def test_a_token_cannot_be_both_forced_and_suppressed(local_url):
    body = {"prompt": "a", "forced_eos_token_id": [2], "suppress_tokens": [2]}
    assert "forced_eos_token_id" in post(f"{local_url}/v1/completions", body, 400)["error"]["message"]


def test_prompt_log_probabilities_match_transformers(local_sdk):
    source = MODELS["chat"]["source"]
    model, tokenizer = reference_model("causal", source), AutoTokenizer.from_pretrained(source)
    # They share more than a page, whose keys are cached but whose log-probabilities are not.
    prompts = [tokenizer.encode("The ferry left the harbour at dawn. " * 3 + end) for end in ("It sank.", "It came.")]
    for prompt in prompts:
        reply = local_sdk.completions.create(model="chat", prompt=prompt, echo=True, logprobs=1, max_tokens=0)
        with torch.no_grad():
            expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        [choice] = reply.choices
        assert choice.text == tokenizer.decode(prompt)
        assert choice.logprobs.token_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_long_prompt_is_cut_only_when_asked(local_url):
    body = {"inputs": " word" * 5000, "max_new_tokens": 1, "decoder_input_details": True}
    error = post(f"{local_url}/models/coder/generate", body, 422)["error"]
    assert "4096" in error and "5000" in error
    assert len(post(f"{local_url}/models/coder/generate", body | {"truncate": 9})["details"]["prefill"]) == 9


def test_a_huge_prompt_is_refused_without_counting_it_all(local_url):
    error = post(f"{local_url}/models/coder", {"inputs": " word" * 1_000_000}, 422)["error"]
    assert "4096" in error and "5000000 characters" in error


def test_tokenize(local_url):
    tokens = post(f"{local_url}/models/t5/tokenize", {"inputs": "Hello world"})
    assert [token["id"] for token in tokens] == AutoTokenizer.from_pretrained(MODELS["t5"]["source"]).encode(
        "Hello world"
    )


def test_every_example_in_the_docs_works(url):
    with httpx.Client(base_url=url, headers=AUTHORIZATION, timeout=300) as client:
        for path, operations in client.get("/openapi.json").json()["paths"].items():
            [(method, operation)] = operations.items()
            example = operation["requestBody"]["content"]["application/json"]["example"] if method == "post" else None
            filled = path.format(**{parameter["name"]: parameter["example"] for parameter in operation["parameters"]})
            if "{name}" in path and re.search("embed|pipeline|rerank", path):  # with a key, no example has their names
                filled = path.format(name="reranker" if "rerank" in path else "embedder")
            reply = client.request(method, filled, json=example)
            assert reply.status_code == 200 and '"error_type"' not in reply.text, (path, reply.text)
            if path.endswith("/count_tokens"):
                assert reply.json()["input_tokens"] > 0
            elif "similarity" in path:
                assert reply.json()[0] < reply.json()[1]
            elif re.search("embed|pipeline", path):
                vectors = [item["embedding"] for item in reply.json()["data"]] if "/v1/" in path else reply.json()
                assert list(map(len, vectors)) == [384, 384]
            elif "rerank" in path:
                assert (reply.json()["results"] if "documents" in example else reply.json())[0]["index"] == 1
            elif example and not path.endswith("/tokenize"):
                assert ("Paris" if "France" in str(example) else "four") in reply.text, (path, reply.text)

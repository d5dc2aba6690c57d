"""huggingface_hub's InferenceClient against published models."""

import json
import re

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError, ValidationError

from tests.clients.common import ASK, COUNTING, KEY, Capital, data_uri, disc
from tests.media.samples import encode


@pytest.fixture
def hub(url):
    return lambda model: InferenceClient(f"{url}/models/{model}", api_key=KEY)


def test_text_generation(hub):
    client = hub("chat")
    assert client.text_generation(COUNTING, max_new_tokens=3) == " four, five"
    assert "".join(client.text_generation(COUNTING, max_new_tokens=3, stream=True)) == " four, five"
    reply = client.text_generation(COUNTING, max_new_tokens=9, stop=["five"], details=True, decoder_input_details=True)
    assert (reply.generated_text, reply.details.finish_reason) == (" four, ", "stop_sequence")
    assert "".join(token.text for token in reply.details.prefill) == COUNTING
    assert [token.logprob is None for token in reply.details.prefill] == [True] + [False] * 5


def test_text_generation_under_a_pattern(hub):
    pattern = r" \d{4}-\d\d"
    assert re.fullmatch(pattern, hub("chat").text_generation("Date:", grammar={"type": "regex", "value": pattern}))


def test_chat_completion(hub):
    client = hub("chat")
    plain = client.chat_completion(ASK, max_tokens=12, temperature=0).choices[0].message.content
    chunks = client.chat_completion(ASK, max_tokens=12, temperature=0, stream=True)
    assert "Paris" in plain == "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    schema = {"type": "json_schema", "json_schema": {"name": "capital", "schema": Capital.model_json_schema()}}
    reply = client.chat_completion(ASK, max_tokens=40, temperature=0, response_format=schema)
    assert json.loads(reply.choices[0].message.content)["city"] == "Paris"


def test_image_to_text(url):
    client = InferenceClient(f"{url}/models/eyes?max_new_tokens=16", api_key=KEY)
    assert "green" in client.image_to_text(encode(disc("green"), "JPEG")).generated_text.lower()


@pytest.mark.slow
def test_an_image_in_markdown(ray_url):
    """The bare route wraps the text in a chat, and /generate takes it as the whole prompt."""
    question = f"![]({data_uri(disc('blue'))})What colour is the circle?"
    for route, prompt in (("", question), ("/generate", f"<|im_start|>User:{question}<end_of_utterance>\nAssistant:")):
        client = InferenceClient(f"{ray_url}/models/eyes{route}", api_key=KEY)
        assert "blue" in client.text_generation(prompt, max_new_tokens=8).lower()


def test_summarization(hub):
    text = "summarize: The ferry left the harbour at dawn. A storm forced the ferry to turn back, and nobody was hurt."
    assert "ferry" in hub("t5").summarization(text).summary_text
    assert len(hub("t5").summarization(text, generate_parameters={"max_new_tokens": 1}).summary_text.split()) == 1


def test_endpoint_info(url):
    client = InferenceClient(f"{url}/models/chat", provider="hf-inference", api_key=KEY)  # or it refuses to ask
    assert client.health_check()
    info = client.get_endpoint_info()
    assert (info["engine"], info["max_total_tokens"]) == ("batched", 8192)


def test_typed_exceptions(hub):
    with pytest.raises(ValidationError, match="top_p"):
        hub("chat").text_generation(COUNTING, top_p=2)
    with pytest.raises(ValidationError, match="8192"):
        hub("chat").text_generation(COUNTING, max_new_tokens=9000, stream=True)
    with pytest.raises(BadRequestError, match="top_p"):
        hub("chat").chat_completion(ASK, top_p=2)

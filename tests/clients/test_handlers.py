"""The callers of the four handlers in cluster/handlers.yaml, each held to what its handler's `generate` call gives."""

import httpx
import pytest
import torch
import transformers as hf
from PIL import Image

from tests.clients.common import AUTHORIZATION, MODELS, TOOLS, data_uri, disc, post
from tests.media.samples import as_base64, video
from tests.support.checkpoints import SINHALA
from tests.support.oracle import reference_model

SEED, TOKENS = 7, 12


def generate(model, tokenizer, inputs, **options):
    torch.manual_seed(SEED)
    output = model.generate(**inputs, **{"max_new_tokens": TOKENS} | options)
    start = 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return tokenizer.batch_decode(output[:, start:], skip_special_tokens=True)


def test_dsp(local_url):
    source, prompt = MODELS["t5"]["source"], "Translate to German: The house is small."
    model, tokenizer = reference_model("seq2seq", source), hf.AutoTokenizer.from_pretrained(source)
    for kwargs, options in [
        ({}, {}),
        ({"temperature": 0.9, "presence_penalty": 0, "max_tokens": 3}, {"max_new_tokens": 3}),
        ({"frequency_penalty": -1}, {"repetition_penalty": 2.0}),
        ({"n": 2, "num_beams": 3}, {"num_return_sequences": 2, "num_beams": 3}),
    ]:
        texts = generate(model, tokenizer, tokenizer(prompt, return_tensors="pt"), **{"max_new_tokens": 150} | options)
        reply = post(f"{local_url}/models/dsp", {"prompt": prompt, "kwargs": kwargs})
        assert isinstance(reply.pop("latency"), float)
        assert reply == {"prompt": prompt, "choices": [{"text": text} for text in texts]}


def test_dsp_allows_every_origin(local_url):
    reply = httpx.get(f"{local_url}/models/dsp/health", headers=AUTHORIZATION | {"Origin": "https://app.example"})
    assert reply.headers["access-control-allow-origin"] == "*"


def test_coder(local_url, standins):
    folder, prompt = standins / "deepseek", "def add(a, b):\n    "
    model = hf.DeepseekV2ForCausalLM.from_pretrained(folder)
    tokenizer = hf.TokenizersBackend.from_pretrained(folder)
    inputs, defaults = tokenizer(prompt, return_tensors="pt"), {"do_sample": True, "top_p": 0.95, "top_k": 50}
    for body, options in [({"inputs": prompt}, {}), ({"prompt": prompt, "temperature": "0.2"}, {"temperature": 0.2})]:
        [text] = generate(model, tokenizer, inputs, **defaults | options)
        reply = post(f"{local_url}/models/coder", body | {"max_new_tokens": str(TOKENS), "seed": SEED})
        assert reply == [{"generated_text": text}]


@pytest.mark.parametrize("repeats", [1, 200])
def test_sinhala(local_url, standins, repeats):
    tokenizer = hf.AutoTokenizer.from_pretrained(standins / "extended-tokenizer")
    model = reference_model("causal", standins / "extended-llama", vocab_size=len(tokenizer))
    prompt = " ".join(SINHALA * repeats) + " The end."
    inputs = tokenizer(prompt, return_tensors="pt", truncation=True, max_length=1024)
    assert (inputs.input_ids.shape[1] == 1024) == (repeats > 1)
    sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.1}
    [text] = generate(model, tokenizer, inputs, **sampling)
    body = {"inputs": prompt, "parameters": {"max_new_tokens": TOKENS, "seed": SEED}}
    assert post(f"{local_url}/models/sinhala", body) == {"generated_text": text.strip()}


@pytest.mark.parametrize("sampled", [False, True])
def test_qwen(local_url, standins, sampled):
    model = reference_model("vision", standins / "qwen3_5")
    processor = hf.AutoProcessor.from_pretrained(standins / "qwen3_5")
    sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 50} if sampled else {}
    parameters = {"max_new_tokens": TOKENS} | ({"do_sample": True, "seed": SEED} if sampled else {})
    parts = [{"type": "image", "image": data_uri(disc("red"))}, {"type": "text", "text": "Where is this?"}]
    seeing = [{"role": "user", "content": parts}]
    for body, messages, images in [
        ({"inputs": "Hello"}, [{"role": "user", "content": "Hello"}], None),
        ({"inputs": seeing, "tools": TOOLS}, seeing, [disc("red")]),
    ]:
        prompt = processor.apply_chat_template(messages, tools=body.get("tools"), add_generation_prompt=True)
        [text] = generate(model, processor, processor(text=[prompt], images=images, return_tensors="pt"), **sampling)
        assert post(f"{local_url}/models/qwen", body | {"parameters": parameters}) == [{"generated_text": text}]


@pytest.mark.parametrize(("model", "length"), [("dsp", 150), ("coder", 256), ("sinhala", 400), ("qwen", 1024)])
def test_default_lengths(local_url, model, length):
    reply = post(f"{local_url}/models/{model}/generate", {"inputs": "Hello", "ignore_eos": True, "details": True})
    assert (reply["details"]["generated_tokens"], reply["details"]["finish_reason"]) == (length, "length")


@pytest.mark.parametrize("colour", ["red", "blue"])
def test_smolvlm2_answers_about_a_video(local_url, colour):
    frames = [Image.new("RGB", (384, 256), "white") for _ in range(10)]
    for number, frame in enumerate(frames):
        frame.paste(disc(colour), (12 * number, 0))
    parts = [{"type": "video", "video": as_base64(video(frames, fps=5))}, {"text": "What color is the circle?"}]
    body = {"inputs": [{"role": "user", "content": parts}], "parameters": {"max_new_tokens": 10}}
    assert colour in post(f"{local_url}/models/eyes", body)[0]["generated_text"].lower()

"""The models that the clients talk to, and things to say to them."""

from typing import Literal

import httpx
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field

from tests.media.samples import as_base64, encode

KEY = "sesame"
AUTHORIZATION = {"Authorization": f"Bearer {KEY}"}
MODELS = {
    "chat": {"family": "causal", "source": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "granite": {"family": "causal", "source": "ibm-granite/granite-4.0-350m"},
    "t5": {"family": "seq2seq", "source": "google/flan-t5-small", "task": "summarization"},
    "eyes": {
        "family": "vision",
        "source": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        "processor": {"size": {"longest_edge": 512}},
    },
    "embedder": {"family": "embedding", "source": "sentence-transformers/all-MiniLM-L6-v2"},
    "reranker": {"family": "classifier", "source": "cross-encoder/ms-marco-MiniLM-L6-v2"},
}
QUESTION = "What is the capital of France?"
ASK = [{"role": "user", "content": QUESTION}]
COUNTING = "one, two, three,"
ASK_WEATHER = [{"role": "user", "content": "What is the weather in Boston?"}]
FORECAST = '{"temperature": "23 degrees", "sky": "sunny"}'
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
TOOLS = [{"type": "function", "function": WEATHER}]


class Capital(BaseModel):
    city: str = Field(max_length=12)
    continent: Literal["Europe", "Asia"]


def disc(colour):
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((40, 40, 216, 216), colour)
    return image


def data_uri(image):
    return "data:image/png;base64," + as_base64(encode(image))


def post(url, body, status=200):
    reply = httpx.post(url, json=body, headers=AUTHORIZATION, timeout=300)
    assert reply.status_code == status, reply.text
    return reply.json()

"""The requests of the soak's `heavy` part. Most are at a default limit, and the rest just short of being offloaded."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from deployments.api import weight
from deployments.config import Limits
from tests.media.samples import as_base64, encode, noise

LIMITS = Limits()
ITEMS = LIMITS.json_items - 100
BYTES = LIMITS.body_bytes - 1000
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOO_LONG = "maximum context length"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
SCORED = {"logprobs": True, "top_logprobs": LIMITS.logprobs, "ignore_eos": True}


@dataclass(frozen=True)
class HeavyRequest:
    name: str
    path: str
    body: Callable[[], Any]
    status: int
    words: str  # that the reply must hold
    times: int = 1  # how often at least
    model: str = "large"

    def encoded(self) -> bytes:
        body = self.body()
        return body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()


def _words(characters: int) -> str:
    return "many words " * (characters // 11)


def _chat(*contents: Any) -> dict[str, Any]:
    return HELLO | {"messages": [{"role": "user", "content": content} for content in contents]}


def _bitmap(size: int) -> bytes:
    side = int((size / 3) ** 0.5) - 4
    return encode(noise((side, side)), "BMP")


def _image(size: int) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": as_base64(_bitmap(size * 3 // 4))}}


def _tools() -> list[dict[str, Any]]:
    return [{"name": f"t{index}"} for index in range(weight.BODY_ITEMS // 2 - LIMITS.prompts)]


# fmt: off
REQUESTS = (
    HeavyRequest("`/tokenize`, a token for each character", "/tokenize",
                 lambda: {"inputs": "1" * LIMITS.tokenize_characters}, 200, '"start"', LIMITS.tokenize_characters),
    HeavyRequest("2 million `{}` in `metadata`", CHAT,
                 lambda: HELLO | {"metadata": [{}] * (ITEMS // 2)}, 200, '"usage"'),
    HeavyRequest("4 million keys in `chat_template_kwargs`", CHAT,
                 lambda: HELLO | {"chat_template_kwargs": {"x": dict.fromkeys(range(ITEMS), 0)}}, 200, '"usage"'),
    HeavyRequest("A million invalid stop strings", CHAT, lambda: HELLO | {"stop": [0] * 10**6}, 400, "stop"),
    HeavyRequest("A chat of 64 MB", CHAT, lambda: _chat(_words(BYTES) + "🙂"), 400, TOO_LONG),
    HeavyRequest("2,048 messages of 8 parts, 64 MB", CHAT,
                 lambda: _chat(*[[_words(BYTES // 8 // LIMITS.messages - 10)] * 8] * LIMITS.messages), 400, TOO_LONG),
    HeavyRequest("64 MB to `/v1/messages`", "/v1/messages", lambda: _chat(_words(BYTES)), 400, '"error"'),
    HeavyRequest("4 million token ids", COMPLETIONS, lambda: {"prompt": [300] * ITEMS}, 400, TOO_LONG),
    HeavyRequest("256 prompts, 64 MB, truncated", "",
                 lambda: {"inputs": [_words(BYTES // LIMITS.prompts - 5)] * LIMITS.prompts, "truncate": 8,
                          "max_new_tokens": 1, "return_full_text": True}, 200, '"generated_text"', LIMITS.prompts),
    HeavyRequest("256 prompts that share 4,700 tools", "",
                 lambda: {"inputs": ["Hi"] * LIMITS.prompts, "tools": _tools(), "tool_choice": "none",
                          "max_new_tokens": 1}, 200, '"generated_text"', LIMITS.prompts),
    HeavyRequest("An image of 64 MB in base64", CHAT, lambda: _chat([_image(BYTES)]), 200, '"usage"', model="vision"),
    HeavyRequest("An image of 64 MB as the body", "?max_new_tokens=1",
                 lambda: _bitmap(BYTES), 200, '"generated_text"', model="vision"),
    HeavyRequest("4 million values to a handler", "",
                 lambda: {"inputs": [0.5] * ITEMS}, 200, str(ITEMS), model="handler"),
    HeavyRequest("64 MB from a handler", "",
                 lambda: {"inputs": "", "characters": BYTES}, 200, "x", BYTES, model="handler"),
    HeavyRequest("`echo` of 8,000 tokens, 20 alternatives", COMPLETIONS,
                 lambda: {"prompt": [300] * 8000, "echo": True, "logprobs": LIMITS.logprobs, "max_tokens": 1},
                 200, '":-', 8000 * 15),
    HeavyRequest("32 choices of 400 tokens, 20 alternatives", CHAT,
                 lambda: HELLO | SCORED | {"n": LIMITS.n, "max_tokens": 400}, 200, '"bytes"', LIMITS.n * 400 * 21),
    HeavyRequest("The same, streamed", CHAT,
                 lambda: HELLO | SCORED | {"n": LIMITS.n, "max_tokens": 400, "stream": True},
                 200, '"bytes"', LIMITS.n * 400 * 21),
    HeavyRequest("A stream of `/v1/responses`, 2,000 tokens, 20 alternatives", "/v1/responses",
                 lambda: {"input": "Hi", "top_logprobs": LIMITS.logprobs, "max_output_tokens": 2000, "stream": True,
                          "ignore_eos": True}, 200, '"bytes"', 2000 * 21),
    HeavyRequest("Not offloaded: 2 MB of text", CHAT, lambda: _chat(_words(weight.BODY_BYTES - 100)), 400, TOO_LONG),
    HeavyRequest("Not offloaded: 10,000 invalid stop strings", CHAT,
                 lambda: HELLO | {"stop": [0] * (weight.BODY_ITEMS - 20)}, 400, "stop"),
    HeavyRequest("Not offloaded: 10,000 tokens and alternatives", CHAT,
                 lambda: HELLO | SCORED | {"max_tokens": weight.REPLY_TOKENS // 21},
                 200, '"bytes"', weight.REPLY_TOKENS - 21),
)
# fmt: on

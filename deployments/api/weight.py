"""Tells from its size alone whether reading a request, or writing its reply, could hold up the ingress.

A request just within these bounds costs the event loop about a tenth of a second at most.
"""

from deployments.config import MEGABYTE, Limits, ModelSettings
from deployments.protocol import PoolingRequest, Request

BODY_BYTES = 2 * MEGABYTE
BODY_ITEMS = 10_000
REPLY_TOKENS = 10_000  # each alternative of a token counts as another
POOLED_TEXTS = 128  # each may give thousands of numbers


class Heavy(Exception):
    """Ends a route before it has had any effect, so that it can be run again in the offload process."""


def is_heavy_body(body: bytes) -> bool:
    """Items are counted as for `limits.json_items`."""
    return len(body) > BODY_BYTES or (len(body) > BODY_ITEMS and sum(map(body.count, b",[{")) > BODY_ITEMS)


def is_heavy_text(text: str) -> bool:
    """For `/tokenize`. Each byte may be a token."""
    return len(text) > REPLY_TOKENS or len(text.encode()) > REPLY_TOKENS


def is_heavy_pooling(request: PoolingRequest) -> bool:
    return len(request.inputs) > POOLED_TEXTS


def is_heavy_reply(requests: list[Request], body: bytes, model: ModelSettings, limits: Limits) -> bool:
    """Judges by the longest reply that the requests may get."""
    request = requests[0]
    choices = len(requests) * request.n
    if len(body) * choices > BODY_BYTES:  # each prompt has a copy of the options, and each choice may repeat its prompt
        return True
    tokens = len(body) * request.n if request.echo else 0  # the prompts have no more tokens than the body has bytes
    # Text alone is cheap if it comes bit by bit, or if there is only one choice of it.
    if request.logprobs is not None or (choices > 1 and not request.stream):
        tokens += choices * _most_new_tokens(request, model, limits)
    return tokens * (1 + (request.logprobs or 0)) > REPLY_TOKENS


def _most_new_tokens(request: Request, model: ModelSettings, limits: Limits) -> int:
    asked, defaults = request.parameters, model.defaults
    lengths = (asked.max_new_tokens, asked.max_length, defaults.max_new_tokens, defaults.max_length)
    length = next((each for each in (*lengths, request.conventions.new_tokens) if each is not None), limits.new_tokens)
    return max(length, asked.min_new_tokens or 0)

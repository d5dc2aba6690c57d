"""The limits on what one request may ask for, checked in one place for all dialects."""

import json
from typing import Any

from deployments.config import Limits
from deployments.protocol import Chat, MediaSource, Request
from deployments.protocol.errors import InvalidRequest


def check(limits: Limits, key: str, count: int | None, what: str, param: str) -> None:
    limit = getattr(limits, key)
    if count is not None and count > limit:
        raise InvalidRequest(f"`{param}`: {count} {what}, but the limit is {limit} (limits.{key}).", param)


def check_request(limits: Limits, request: Request, media: list[MediaSource]) -> None:
    parameters = request.parameters
    stops = parameters.stop or ()
    check(limits, "n", request.n, "choices", "n")
    check(limits, "beams", parameters.num_beams, "beams", "num_beams")
    check(limits, "logprobs", request.logprobs, "alternatives for each token", "logprobs")
    check(limits, "stops", len(stops), "stop strings", "stop")
    check(limits, "stop_characters", max(map(len, stops), default=0), "characters in a stop string", "stop")
    check(limits, "images", len(media), "images and videos", "messages")
    check(limits, "new_tokens", parameters.max_new_tokens, "new tokens", request.conventions.length_param)
    check(limits, "new_tokens", parameters.min_new_tokens, "new tokens", "min_new_tokens")
    check(limits, "listed_tokens", sum(map(len, parameters.bad_words_ids or ())), "token ids", "bad_words_ids")
    check(limits, "listed_tokens", len(request.stop_token_ids), "token ids", "stop_token_ids")
    for name in ("logit_bias", "suppress_tokens", "begin_suppress_tokens", "eos_token_id", "forced_eos_token_id"):
        if isinstance(listed := getattr(parameters, name), tuple | dict):
            check(limits, "listed_tokens", len(listed), "token ids", name)
    for source in media:
        if isinstance(source.reference, tuple):
            check(limits, "video_frames", len(source.reference), "frames in a video", "messages")
    if request.grammar:
        _check_schema(limits, request.grammar.value, request.conventions.grammar_param)
    if isinstance(request.prompt, Chat) and request.prompt.tools:
        _check_schema(limits, request.prompt.tools, "tools")


def _check_schema(limits: Limits, schema: Any, param: str) -> None:
    try:
        size = len(json.dumps(schema, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode())
    except ValueError:
        raise InvalidRequest(f"`{param}` holds NaN or Infinity, which JSON does not have.", param) from None
    check(limits, "schema_bytes", size, "bytes of schema", param)

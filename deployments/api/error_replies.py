"""The one place that maps an error to an HTTP status and a body, in the format that the route's clients expect."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from deployments.api import wire
from deployments.protocol import errors
from deployments.protocol.errors import ModelyardError

# If a 400 reply contains these words, huggingface_hub retries the request forever. A handler.py may raise an error that
# contains them, so they are replaced.
UNUSED_ARGUMENTS = "The following `model_kwargs` are not used by the model"
# litellm detects that the context length was exceeded only by finding these words in the message.
CONTEXT_WORDS = "maximum context length is"
# Likewise, these make Claude Code shorten its conversation.
ANTHROPIC_CONTEXT_WORDS = "prompt is too long"

Dialect = Literal["Hugging Face", "OpenAI", "Anthropic"]


class NoSuchRoute(ModelyardError):
    """No route has that path."""


class WrongMethod(ModelyardError):
    """The route takes another method."""


@dataclass(frozen=True)
class Kind:
    status: int
    error_type: str
    openai_status: int
    openai_type: str
    openai_code: str | None = None
    headers: dict[str, str] = field(default_factory=dict)


BAD, SERVER = "invalid_request_error", "server_error"
KINDS: dict[type, Kind] = {
    errors.InvalidRequest: Kind(422, "validation", 400, BAD),
    errors.ContextTooLong: Kind(422, "validation", 400, BAD, "context_length_exceeded"),
    errors.TooLarge: Kind(413, "validation", 413, BAD, "request_too_large"),
    errors.Unauthorized: Kind(401, "unauthorized", 401, BAD, "invalid_api_key", {"WWW-Authenticate": "Bearer"}),
    errors.ModelNotFound: Kind(404, "not_found", 404, BAD, "model_not_found"),
    NoSuchRoute: Kind(404, "not_found", 404, BAD, "unknown_url"),
    WrongMethod: Kind(405, "method_not_allowed", 405, BAD, "method_not_allowed"),
    errors.Overloaded: Kind(429, "overloaded", 429, "rate_limit_error", "overloaded", {"Retry-After": "1"}),
    errors.Unavailable: Kind(503, "unavailable", 503, SERVER, "model_unavailable", {"Retry-After": "10"}),
    errors.LoadFailed: Kind(503, "unavailable", 503, SERVER, "model_unavailable", {"Retry-After": "10"}),
    errors.TimedOut: Kind(504, "timeout", 504, SERVER, "timeout"),
    errors.GenerationFailed: Kind(424, "generation", 500, SERVER, "generation_failed"),
    errors.CallInterrupted: Kind(424, "handler", 424, SERVER),
    errors.HandlerFailed: Kind(400, "handler", 400, BAD),
    ModelyardError: Kind(500, "internal", 500, SERVER),
}
# Anthropic's routes have the statuses of OpenAI's, and the status decides the type.
ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


@dataclass(frozen=True)
class Failure:
    status: int
    body: dict[str, Any]
    headers: dict[str, str]


def failure(error: ModelyardError, path: str) -> Failure:
    kind = next(KINDS[base] for base in type(error).__mro__ if base in KINDS)
    message = error.message.replace(UNUSED_ARGUMENTS, "The model takes no such arguments")
    too_long = isinstance(error, errors.ContextTooLong)
    match dialect_of(path):
        case "Hugging Face":
            return Failure(kind.status, {"error": message, "error_type": kind.error_type}, kind.headers)
        case "Anthropic":
            error_type = ANTHROPIC_TYPES.get(kind.openai_status, "api_error")
            reason = {"type": error_type, "message": f"{ANTHROPIC_CONTEXT_WORDS}: {message}" if too_long else message}
            return Failure(kind.openai_status, {"type": "error", "error": reason}, kind.headers)
    if too_long and CONTEXT_WORDS not in message:
        message = f"This model's {CONTEXT_WORDS} exceeded: {message}"
    detail = {"message": message, "type": kind.openai_type, "param": error.param, "code": kind.openai_code}
    return Failure(kind.openai_status, {"error": detail}, kind.headers)


def error_event(body: wire.Json, path: str) -> bytes:
    """A failure's body as the last event of a stream."""
    if path.endswith("/v1/responses"):  # its events are told apart by their type
        return wire.event({**body["error"], **body, "type": "error"}, "error")
    return wire.event(body, "error" if dialect_of(path) == "Anthropic" else None)


def dialect_of(path: str) -> Dialect:
    if re.match(r"(/models/[^/]+)?/v1/messages(/|$)", path):
        return "Anthropic"
    return "OpenAI" if re.match(r"(/models/[^/]+)?/(v1(/|$)|v2/rerank$)", path) else "Hugging Face"

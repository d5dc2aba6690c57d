"""The one place that maps an error to an HTTP status and a body, in the format that the route's clients expect."""

import re
from dataclasses import dataclass, field
from typing import Any

from deployments.protocol import errors
from deployments.protocol.errors import ModelyardError

# If a 400 reply contains these words, huggingface_hub retries the request forever. A handler.py may raise an error that
# contains them, so they are replaced.
UNUSED_ARGUMENTS = "The following `model_kwargs` are not used by the model"
# litellm detects that the context length was exceeded only by finding these words in the message.
CONTEXT_WORDS = "maximum context length is"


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


@dataclass(frozen=True)
class Failure:
    status: int
    body: dict[str, Any]
    headers: dict[str, str]


def failure(error: ModelyardError, path: str) -> Failure:
    kind = next(KINDS[base] for base in type(error).__mro__ if base in KINDS)
    message = error.message.replace(UNUSED_ARGUMENTS, "The model takes no such arguments")
    if not speaks_openai(path):
        return Failure(kind.status, {"error": message, "error_type": kind.error_type}, kind.headers)
    if isinstance(error, errors.ContextTooLong) and CONTEXT_WORDS not in message:
        message = f"This model's {CONTEXT_WORDS} exceeded: {message}"
    detail = {"message": message, "type": kind.openai_type, "param": error.param, "code": kind.openai_code}
    return Failure(kind.openai_status, {"error": detail}, kind.headers)


def speaks_openai(path: str) -> bool:
    return re.match(r"(/models/[^/]+)?/v1(/|$)", path) is not None

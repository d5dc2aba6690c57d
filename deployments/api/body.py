"""Decodes a request's body as JSON or as a raw image, video or audio file, tolerating common client mistakes."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from typing import Any, Literal, TypeVar

import filetype
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, from_json

from deployments.config import Limits
from deployments.protocol.errors import InvalidRequest, TooLarge

Model = TypeVar("Model", bound=BaseModel)

HEAD_BYTES = 1024  # enough to tell text from a picture
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x1f]")
# pydantic puts the name of a union's branch into an error's location.
UNION_BRANCH = re.compile(r"str|int|bool|float|constrained-\w+|.*\[.*\]")


@dataclass(frozen=True)
class Binary:
    kind: Literal["image", "video", "audio"]
    data: bytes


def decode(data: bytes, content_type: str, limits: Limits) -> Any:
    """Returns a `Binary` or parsed JSON. The content decides which, since Content-Type is often absent or wrong."""
    header = Message()
    header["content-type"] = content_type
    if header.get_content_maintype() == "multipart":
        raise InvalidRequest("Multipart forms are not read. Send JSON, or the file itself as the body.")
    if not data.strip():
        raise InvalidRequest("The body is empty.")
    encoding = json.detect_encoding(data)
    head = data[:HEAD_BYTES].decode(encoding, errors="replace").lstrip()
    if not head.startswith(("{", "[")) and (binary := _as_binary(data, head, header.get_content_maintype())):
        return binary
    return _parse_json(_text(data, encoding, header.get_content_charset()), limits)


def _as_binary(data: bytes, head: str, declared: str) -> Binary | None:
    found = (filetype.guess_mime(data) or declared).partition("/")[0]
    if found == "video":
        return Binary("video", data)
    if found == "audio":
        return Binary("audio", data)
    if found == "image" or CONTROL_CHARACTERS.search(head):
        return Binary("image", data)  # if it is not an image, the image decoder's error names its format
    return None


def _text(data: bytes, detected: str, declared: str | None) -> str:
    for encoding in filter(None, (detected, declared)):
        with suppress(ValueError, LookupError):
            return data.decode(encoding)
    raise InvalidRequest("The body is not valid UTF-8. Send UTF-8, or name the charset in the Content-Type.")


def _parse_json(text: str, limits: Limits) -> Any:
    # Count the items before parsing, because "[]," takes thirty times its size in memory once parsed. The count may be
    # too high, since it includes the commas and brackets inside strings.
    if len(text) > limits.json_items and sum(map(text.count, ",[{")) > limits.json_items:
        raise TooLarge(f"The body has more than {limits.json_items} JSON items (limits.json_items).")
    too_deep = InvalidRequest(f"The body is nested more than {limits.json_depth} deep (limits.json_depth).")
    try:
        # Unlike the standard parser, this one refuses half a surrogate pair, which no tokenizer can take.
        value = from_json(text.encode(), cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    level = [value]
    for _ in range(limits.json_depth):
        level = [child for parent in level for child in _children(parent) if isinstance(child, dict | list)]
        if not level:
            return value
    raise too_deep


def _children(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def as_object(value: Any, name: str | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidRequest(f"{f'`{name}`' if name else 'The body'} must be a JSON object.", name)
    return value


def validate(model: type[Model], value: Any, name: str = "") -> Model:
    """`name` is the path of `value` within the body. The error names the field and never quotes its value."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        # A union gives one error for each branch. The most deeply nested error is from the branch the caller meant.
        problem = max(error.errors(include_url=False), key=lambda problem: len(_location(problem)))
    field = ".".join(filter(None, (name, *_location(problem))))[:200]
    if problem["type"] == "extra_forbidden":
        raise InvalidRequest(f"`{field}` is not a parameter that this server supports.", field)
    reason = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    reason = reason.removeprefix("Value error, ").rstrip(".")
    raise InvalidRequest(f"`{field}`: {reason}." if field else f"{reason}.", field or None)


def _location(problem: ErrorDetails) -> list[str]:
    parts = [str(part) for part in problem["loc"]]
    return parts[:1] + [part for part in parts[1:] if not UNION_BRANCH.fullmatch(part)]

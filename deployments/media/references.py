"""Parses a reference to an image or a video: a URL, a data URI or bare base64. It can never name a local file."""

import binascii
import re
from urllib.parse import unquote_to_bytes

from yarl import URL

from deployments.protocol.errors import InvalidRequest

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]{0,31}):", re.IGNORECASE)
# The header of a data URI before its base64 content. Clients send it complete, partial or duplicated.
_HEADERS = re.compile(r"(?:(?:data:)?[^,]{0,255}?base64\s{0,8},\s{0,8}){1,2}", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_URL_CHARACTERS = 16384
ACCEPTED = "send an http(s) URL, a data URI or base64; local paths are never read"


def read_reference(reference: str | bytes) -> URL | bytes:
    """Returns the content, or the URL that has it."""
    if isinstance(reference, bytes):
        return reference
    text = reference.strip("\ufeff \t\r\n")
    scheme = match[1].lower() if (match := _SCHEME.match(text)) else None
    if scheme in ("http", "https"):
        return parse_url(text)
    if scheme not in (None, "data"):
        raise InvalidRequest(f"'{scheme}:' references are not accepted: {ACCEPTED}")
    if headers := _HEADERS.match(text):
        return _decode_base64(text[headers.end() :])
    if scheme is None:
        return _decode_base64(text)
    _, comma, content = text.partition(",")
    if not comma:
        raise InvalidRequest("the data URI has no comma before its content")
    return unquote_to_bytes(content.encode(errors="replace"))


def parse_url(text: str) -> URL:
    if len(text) > _URL_CHARACTERS:
        raise InvalidRequest(f"the URL is longer than {_URL_CHARACTERS} characters")
    try:
        # Re-encoding would invalidate a signed URL, so one that needs no more escaping keeps its path and query.
        url = URL(text)
        if re.fullmatch(r"[!-~]+", text):
            written = URL(text, encoded=True)
            url = URL.build(
                scheme=url.scheme,
                authority=url.raw_authority,
                path=written.raw_path,
                query_string=written.raw_query_string,
                encoded=True,
            )
    except ValueError:
        raise InvalidRequest("the URL is malformed") from None
    return url


def _decode_base64(text: str) -> bytes:
    if text[:2] in ("b'", 'b"') and text[-1] == text[1]:  # Python's bytes, formatted without `.decode()`
        text = text[2:-1]
    data = text.encode(errors="replace")
    for escape, character in ((b"%2B", b"+"), (b"%2F", b"/"), (b"%3D", b"="), (b"%0A", b""), (b"%0D", b"")):
        data = data.replace(escape, character).replace(escape.lower(), character)
    data = data.replace(b"\\n", b"").replace(b"\\r", b"")
    if _has_spaces_for_pluses(data):
        data = data.replace(b" ", b"+")
    data = data.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error:
        raise InvalidRequest(f"the reference is neither a URL nor valid base64: {ACCEPTED}") from None


def _has_spaces_for_pluses(data: bytes) -> bool:
    """Whether the spaces in base64 were plus signs before form decoding replaced them.

    Spaces that come from line wrapping are told apart by being at regular intervals.
    """
    width = data.find(b" ")
    if width < 0 or any(mark in data for mark in (b"+", b"-", b"_", b"\n")):
        return False
    return width not in (64, 76) or bool(data[width :: width + 1].strip(b" "))

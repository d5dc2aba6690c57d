import base64
import textwrap
from contextlib import suppress
from urllib.parse import quote, quote_from_bytes

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.config import Limits
from deployments.media.images import decode_image
from deployments.media.references import read_reference
from deployments.protocol.errors import InvalidRequest
from tests.media.samples import as_base64, encode, noise

SPELLINGS = {
    "bytes": lambda data: data,
    "bare": as_base64,
    "no padding": lambda data: as_base64(data).rstrip("="),
    "too much padding": lambda data: as_base64(data) + "===",
    "url-safe": lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
    "lines": lambda data: base64.encodebytes(data).decode(),
    "crlf": lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
    "lines joined by a shell": lambda data: " ".join(textwrap.wrap(as_base64(data), 76)),
    "percent-encoded": lambda data: quote(as_base64(data), safe=""),
    "python bytes": lambda data: str(base64.encodebytes(data)),
    "data URI": lambda data: f"data:image/png;base64,{as_base64(data)}",
    "python bytes in a data URI": lambda data: f"data:image/png;base64,{base64.b64encode(data)}",
    "loose data URI": lambda data: f"\ufeff DATA:image/jpg; charset=utf-8; BASE64, {as_base64(data)}\n",
    "no type": lambda data: f"data:;base64,{as_base64(data)}",
    "no scheme": lambda data: f"image/png;base64,{as_base64(data)}",
    "header twice": lambda data: f"data:image/jpeg;base64,data:image/png;base64,{as_base64(data)}",
    "data URI without base64": lambda data: f"data:image/png,{quote_from_bytes(data)}",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.binary(min_size=1, max_size=300))
def test_every_spelling_gives_the_same_bytes(spelling, data):
    assert read_reference(SPELLINGS[spelling](data)) == data


def test_pluses_that_became_spaces():
    data = encode(noise())
    assert read_reference(as_base64(data).replace("+", " ")) == data


def test_a_signed_url_keeps_its_escapes():
    url = "https://example.com/a%2Fb%7E.png?key=x%2By%2F%3D&to=a%3Ab"
    assert str(read_reference(f" {url}\n")) == url


def test_a_url_as_a_browser_shows_it():
    assert str(read_reference("HTTP://bücher.example/a b.png")) == "http://xn--bcher-kva.example/a%20b.png"


@pytest.mark.parametrize("spelling", ["{}", "file://{}", "FILE:{}", "~/..{}", "C:{}"])
@pytest.mark.parametrize("name", ["picture.png", "picture"])
def test_a_local_file_is_never_read(tmp_path, spelling, name):
    (tmp_path / name).write_bytes(encode(noise()))
    with pytest.raises(InvalidRequest, match="local paths are never read") as refusal:
        decode_image(read_reference(spelling.format(tmp_path / name)), Limits())
    assert name not in str(refusal.value)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.sampled_from(["", "data:", "data:;base64,", "http://", "https://[", "http://a:", "b'"]), st.text(st.characters())
)
def test_any_text_is_read_or_refused(prefix, text):
    with suppress(InvalidRequest):
        assert read_reference(prefix + text) is not None

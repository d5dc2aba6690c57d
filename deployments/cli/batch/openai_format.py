"""Reads the rows of OpenAI's batch input: `custom_id`, `method`, `url` and `body`."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from deployments.cli.batch.jsonl import Records
from deployments.cli.batch.rows import INVALID, WRONG_FORMAT, Request, Row, RowError

KEYS = ("custom_id", "method", "url", "body")
STREAM_KEYS = ("stream", "stream_options")
PATH = re.compile(r"/(?!/)[^\x00-\x20\x7f-\U0010ffff\\#]*")
NOT_A_REQUEST = "A row of OpenAI's batch format is an object with `url` and `body`. For prompts, add --model NAME."


def request_rows(records: Records) -> Iterator[Row]:
    for number, record in records:
        if isinstance(record, RowError):
            yield Row(number, record)
        elif isinstance(record, dict):
            others = {key: value for key, value in record.items() if key not in KEYS}
            yield Row(number, _request(record), record.get("custom_id"), others or None)
        else:
            yield Row(number, RowError(WRONG_FORMAT, NOT_A_REQUEST))


def _request(record: dict[str, Any]) -> Request | RowError:
    if "url" not in record and "body" not in record:
        return RowError(WRONG_FORMAT, NOT_A_REQUEST)
    url, body = record.get("url"), record.get("body")
    if type(record.get("custom_id")) not in (str, int, type(None)):
        return RowError(INVALID, "`custom_id` must be a string or a whole number.")
    if str(record.get("method") or "POST").upper() != "POST":
        return RowError(INVALID, "`method` must be POST.")
    if not _is_path(url):
        return RowError(INVALID, "`url` must be only a path on the server, such as /v1/chat/completions.")
    if not isinstance(body, dict):
        return RowError(INVALID, "`body` must be a JSON object.")
    # A stream adds up to the plain reply, which is the only one that fits in a result.
    return Request(str(url), {key: value for key, value in body.items() if key not in STREAM_KEYS})


def _is_path(url: Any) -> bool:
    """Requests carry the API key, so a row may neither name a host nor climb out of the path of `--url`."""
    return isinstance(url, str) and bool(PATH.fullmatch(url)) and ".." not in unquote(url.partition("?")[0]).split("/")

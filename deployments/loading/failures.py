"""Turns any error during loading into a LoadFailed whose message is safe to show to a caller."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deployments.protocol.errors import LoadFailed

_FOLDERS = re.compile(r"(?<![\w:/.~-])(?:~|\.{0,2})/(?:[^\s'\"`/]+/)+")


def label(source: str) -> str:
    """A source's name for messages: a Hub id as it is, or the last component of a folder's path."""
    path = Path(source)
    return path.name if path.is_absolute() or source.startswith(("~", ".")) else source


def describe(error: BaseException) -> str:
    text = _FOLDERS.sub("", " ".join(str(error).split()))
    return f"{type(error).__name__}: {text[:600]}"


@contextmanager
def explaining(what: str) -> Iterator[None]:
    try:
        yield
    except LoadFailed:
        raise
    except Exception as error:
        raise LoadFailed(f"cannot load {what}: {describe(error)}") from error

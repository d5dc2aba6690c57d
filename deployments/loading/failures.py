"""Whatever goes wrong while loading becomes a LoadFailed that a caller may see."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deployments.protocol.errors import LoadFailed

_FOLDERS = re.compile(r"(?<![\w:/.~-])(?:~|\.{0,2})/(?:[^\s'\"`/]+/)+")


def label(source: str) -> str:
    """A Hub id as it is, and a folder by its last name."""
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

"""Which replicas have probably cached a prompt's prefix, judged from the text that was sent to each."""

from collections.abc import Container, Hashable, Iterator, Sequence
from itertools import islice
from typing import Generic, TypeVar

from cachetools import LRUCache

from deployments.protocol import Chat

Replica = TypeVar("Replica", bound=Hashable)

BLOCK_CHARACTERS = 256  # a shorter shared prefix is not worth uneven load
BLOCK_TOKENS = 64
MOST_MARKS = 256
REMEMBERED_MARKS = 50_000


def prefix_marks(prompt: str | list[int] | Chat, media_digests: Sequence[bytes] = ()) -> list[int]:
    """Hashes of ever longer prefixes: two prompts share a mark only if they are the same up to there."""
    marks: list[int] = []
    for block in islice(_blocks(prompt, iter(media_digests)), MOST_MARKS):
        marks.append(hash((marks[-1] if marks else 0, block)))
    return marks


def _blocks(prompt: str | list[int] | Chat, digests: Iterator[bytes]) -> Iterator[Hashable]:
    if not isinstance(prompt, Chat):
        size = BLOCK_CHARACTERS if isinstance(prompt, str) else BLOCK_TOKENS
        yield from (tuple(prompt[end - size : end]) for end in range(size, len(prompt) + 1, size))
        return
    text = str(prompt.tools) if prompt.tools else ""
    for message in prompt.messages:
        content = message.get("content") or ""
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            text += part.get("text", "")
            whole = len(text) - len(text) % BLOCK_CHARACTERS
            yield from (text[start : start + BLOCK_CHARACTERS] for start in range(0, whole, BLOCK_CHARACTERS))
            text = text[whole:]
            if part["type"] != "text":
                yield text, next(digests, b"")
                text = ""
        # However short a turn is, the conversation's next request starts with it. A short system prompt alone is
        # common to all conversations, so it marks nothing.
        if message["role"] == "user":
            yield text
            text = ""


def is_overloaded(load: int, least_load: int, max_batch: int) -> bool:
    """Whether a cached prefix is no longer worth it: the request would queue, or the replicas are far apart."""
    return load > least_load and (load >= max_batch or load - least_load > max(2, max_batch // 4))


class Affinity(Generic[Replica]):
    def __init__(self) -> None:
        self._sent: LRUCache[int, frozenset[Replica]] = LRUCache(REMEMBERED_MARKS)

    def remember(self, marks: Sequence[int], replica: Replica) -> None:
        for mark in marks:
            self._sent[mark] = self._sent.get(mark, frozenset()) | {replica}

    def holders(self, marks: Sequence[int], alive: Container[Replica]) -> set[Replica]:
        """The live replicas that were sent the longest of these prefixes."""
        for mark in reversed(marks):
            if found := {replica for replica in self._sent.get(mark, ()) if replica in alive}:
                return found
        return set()

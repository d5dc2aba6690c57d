"""Which replicas have probably cached a prompt's prefix, judged from the text that was sent to each."""

from collections.abc import Container, Hashable, Iterator, Sequence
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from cachetools import LRUCache

from deployments.protocol import Chat
from deployments.protocol.packed import Packed

Replica = TypeVar("Replica", bound=Hashable)

BLOCK_CHARACTERS = 256  # a shorter shared prefix saves too little to justify unbalancing the load
BLOCK_TOKENS = 64
MAX_BLOCKS = 256
REMEMBERED_HASHES = 50_000

Prompt = str | list[int] | Chat


class MediaBlock(NamedTuple):
    """A block that ends in an image or a video."""

    text: str


def prefix_blocks(prompt: Prompt | Packed[Prompt]) -> list[Hashable]:
    """The start of a prompt, cut into blocks. A packed prompt has them as its outline."""
    return prompt.outline if isinstance(prompt, Packed) else list(islice(_blocks(prompt), MAX_BLOCKS))


def prefix_hashes(prompt: Prompt | Packed[Prompt], media_digests: Sequence[bytes] = ()) -> list[int]:
    """Chained hashes of the prompt's blocks. Two prompts share a hash only if they are equal up to that block."""
    hashes: list[int] = []
    digests = iter(media_digests)
    for block in prefix_blocks(prompt):
        digest = next(digests, b"") if isinstance(block, MediaBlock) else None
        hashes.append(hash((hashes[-1] if hashes else 0, block, digest)))
    return hashes


def _blocks(prompt: Prompt) -> Iterator[Hashable]:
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
                yield MediaBlock(text)
                text = ""
        # End a block after each user turn, however short, because the conversation's next request starts with that
        # turn. A short system prompt is common to all conversations, so it gets no block of its own.
        if message["role"] == "user":
            yield text
            text = ""


def is_overloaded(load: int, least_load: int, max_batch: int) -> bool:
    """Whether to pass over a replica that has the prefix cached: the request would queue, or the load is too uneven."""
    return load > least_load and (load >= max_batch or load - least_load > max(2, max_batch // 4))


class Affinity(Generic[Replica]):
    def __init__(self) -> None:
        self._sent: LRUCache[int, frozenset[Replica]] = LRUCache(REMEMBERED_HASHES)

    def remember(self, hashes: Sequence[int], replica: Replica) -> None:
        for prefix_hash in hashes:
            self._sent[prefix_hash] = self._sent.get(prefix_hash, frozenset()) | {replica}

    def holders(self, hashes: Sequence[int], alive: Container[Replica]) -> set[Replica]:
        """The live replicas that were sent the longest of these prefixes."""
        for prefix_hash in reversed(hashes):
            if found := {replica for replica in self._sent.get(prefix_hash, ()) if replica in alive}:
                return found
        return set()

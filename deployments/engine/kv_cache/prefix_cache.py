"""Finds how much of a sequence has been computed before."""

from array import array
from hashlib import blake2b
from typing import Any

from cachetools import LRUCache

from deployments.engine.kv_cache.allocator import PageAllocator
from deployments.engine.sequence import Sequence

# A conversation's next turn often renders the last few tokens of this prompt differently (an opened thinking block,
# for one), so its snapshot is taken at least this far from the end.
_SNAPSHOT_MARGIN = 8


class PrefixCache:
    """With recurrent layers, pages alone are not enough: a prefix resumes only where a snapshot of the state is kept.

    `snapshots` is how many to keep, and None for a model without such state.
    """

    def __init__(self, pages: PageAllocator, snapshots: int | None) -> None:
        self._pages = pages
        self._snapshots: LRUCache[bytes, Any] | None = None if snapshots is None else LRUCache(snapshots)

    def find(self, sequence: Sequence) -> list[int]:
        hashes = self._reusable(sequence)
        pages = self._pages.find(hashes)
        while self._snapshots is not None and pages and hashes[len(pages) - 1] not in self._snapshots:
            pages.pop()
        return pages

    def is_coming(self, sequence: Sequence, found: int, running: list[Sequence]) -> bool:
        """Whether a running sequence has yet to compute the page after the `found` ones, which is worth a wait."""
        wanted = self._reusable(sequence)[found : found + 1]
        end = (found + 1) * self._pages.size
        return bool(wanted) and any(
            other.computed < end and other.hashes[found : found + 1] == wanted for other in running
        )

    def resume(self, sequence: Sequence, pages: list[int]) -> None:
        size = self._pages.size
        self._pages.share(pages)
        sequence.pages = list(pages)
        sequence.computed = len(pages) * size
        if not sequence.generated:
            sequence.cached_tokens = sequence.computed
        if self._snapshots is not None:
            sequence.state = self._snapshots[sequence.hashes[len(pages) - 1]] if pages else None
            branch = len(self._pages.find(self._reusable(sequence))) * size  # where it parts from an earlier prompt
            sequence.snapshot_points = {branch, (sequence.prompt_length - _SNAPSHOT_MARGIN) // size * size}

    def record(self, sequence: Sequence, start: int) -> None:
        """Remembers the pages that the tokens from `start` on have filled."""
        size = self._pages.size
        if not sequence.shareable or start // size == sequence.computed // size:
            return
        hashes = self._hashes(sequence)
        for index in range(start // size, sequence.computed // size):
            self._pages.remember(sequence.pages[index], hashes[index])
        if self._snapshots is not None and sequence.computed in sequence.snapshot_points:
            self._snapshots[hashes[sequence.computed // size - 1]] = sequence.state

    def _reusable(self, sequence: Sequence) -> list[bytes]:
        """The last token is always computed, because its logits are needed."""
        if not sequence.shareable or sequence.scoring:
            return []
        return self._hashes(sequence)[: (len(sequence.tokens) - 1) // self._pages.size]

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        size, hashes = self._pages.size, sequence.hashes
        for index in range(len(hashes), len(sequence.tokens) // size):
            digest = blake2b(hashes[-1] if hashes else b"", digest_size=16)
            digest.update(array("q", sequence.tokens[index * size : (index + 1) * size]))
            for placed in sequence.media:  # all images have the same placeholder tokens
                if placed.positions[0] // size == index:
                    digest.update(placed.media.digest)
            hashes.append(digest.digest())
        return hashes

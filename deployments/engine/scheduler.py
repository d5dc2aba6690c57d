"""Decides which tokens each step computes."""

from collections import deque

from deployments.engine.kv_cache.allocator import PageAllocator
from deployments.engine.kv_cache.prefix_cache import PrefixCache
from deployments.engine.sequence import Chunk, Sequence

# A scored token needs a whole row of logits, so a step takes few of them whatever its budget.
_SCORED_TOKENS = 256


class Scheduler:
    """First come, first served. When the pages run out, the youngest sequence gives up its own and waits again.

    A sequence must fit in the pool alone; then the oldest always advances, and so every sequence ends.
    """

    def __init__(self, pages: PageAllocator, *, max_batch: int, step_tokens: int, snapshots: int | None = None) -> None:
        self.pages = pages
        self.max_batch = max_batch
        self.step_tokens = step_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._prefixes = PrefixCache(pages, snapshots)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def admit(self) -> None:
        """Finds pages for the tokens that running sequences have gained, and then for sequences that wait."""
        self._grow()
        self._start_waiting()

    def schedule(self) -> list[Chunk]:
        """One token of every decoding sequence, then up to `step_tokens` of prompts."""
        ready = [sequence for sequence in self.running if sequence.prepared]
        chunks = [Chunk(each, each.computed, each.computed + 1) for each in ready if _pending(each) == 1]
        budget, scored = self.step_tokens, _SCORED_TOKENS
        for sequence in ready:
            allowed = min(budget, scored) if sequence.scoring else budget
            if _pending(sequence) > 1 and allowed:
                start = sequence.computed
                points = [point for point in sequence.snapshot_points if point > start]
                chunks.append(Chunk(sequence, start, min(len(sequence.tokens), start + allowed, *points)))
                budget -= chunks[-1].size
                scored -= chunks[-1].size if sequence.scoring else 0
        return chunks

    def complete(self, chunk: Chunk) -> None:
        chunk.sequence.computed = chunk.stop
        self._prefixes.record(chunk.sequence, chunk.start)

    def _grow(self) -> None:
        for sequence in list(self.running):
            while sequence.pages and len(sequence.pages) * self.pages.size < len(sequence.tokens):
                if self.pages.available:
                    sequence.pages += self.pages.allocate(1)
                else:
                    youngest = self.running[-1]
                    self._release(youngest)
                    self.waiting.appendleft(youngest)

    def _start_waiting(self) -> None:
        for sequence in list(self.waiting) if len(self.running) < self.max_batch else ():
            found = self._prefixes.find(sequence)
            if self._prefixes.is_coming(sequence, len(found), self.running):
                continue
            own = self.pages.needed(len(sequence.tokens)) - len(found)
            source = self.pages.needed(len(sequence.source))
            revived = sum(page not in self.pages.holders for page in found)
            # A spare page for each running sequence keeps the newcomer from being thrown out again at once.
            if own + source + revived + len(self.running) > self.pages.available:
                return
            self._prefixes.resume(sequence, found)
            sequence.pages += self.pages.allocate(own)
            sequence.source_pages = self.pages.allocate(source)
            sequence.prepared = not (sequence.source or sequence.media)
            self.waiting.remove(sequence)
            self.running.append(sequence)
            if len(self.running) == self.max_batch:
                return

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pages.release(sequence.source_pages + sequence.pages)
        sequence.pages, sequence.source_pages = [], []
        sequence.computed, sequence.prepared = 0, False
        sequence.preparation = sequence.state = None


def _pending(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.computed

"""Who holds which page of the key/value cache, and which prefixes the pages still remember."""

from collections import Counter, OrderedDict


class PageAllocator:
    """Every page is in exactly one place: held by sequences, evictable, or free. At most `keep` are evictable."""

    def __init__(self, numbers: range, size: int, keep: int | None = None) -> None:
        self._keep = len(numbers) if keep is None else keep
        self.size = size
        self.total = len(numbers)
        self.holders: Counter[int] = Counter()
        self._free = list(reversed(numbers))  # a stack, so that memory never used is touched last
        self._evictable: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def needed(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def beginning_in(self, pages: list[int], start: int, stop: int) -> list[int]:
        """Those of a sequence's pages whose first token lies in this range of positions."""
        return pages[self.needed(start) : self.needed(stop)]

    def allocate(self, count: int) -> list[int]:
        pages = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self.holders.update(pages)
        return pages

    def find(self, hashes: list[bytes]) -> list[int]:
        """The pages of the longest remembered prefix."""
        pages = []
        for digest in hashes:
            if (page := self._page_of.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def share(self, pages: list[int]) -> None:
        self.holders.update(pages)
        for page in pages:
            self._evictable.pop(page, None)

    def remember(self, page: int, digest: bytes) -> None:
        """The page is full, and nothing will write to it again."""
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._hash_of[page] = digest

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix is evicted from its end
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            del self.holders[page]
            if page in self._hash_of:
                self._evictable[page] = None
            else:
                self._free.append(page)
        while len(self._evictable) > self._keep:
            self._free.append(self._evict())

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        return page

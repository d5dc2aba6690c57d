"""The encoders' latest results, found by the content of their input."""

from collections.abc import Callable, Hashable

import torch
from cachetools import LRUCache


class EncoderCache:
    def __init__(self, max_bytes: int = 0) -> None:
        self.hits = 0
        self.misses = 0
        self._cache: LRUCache[Hashable, torch.Tensor] = LRUCache(max_bytes, getsizeof=lambda tensor: tensor.nbytes)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._cache

    def get(self, key: Hashable, encode: Callable[[], torch.Tensor]) -> torch.Tensor:
        if (encoded := self._cache.get(key)) is not None:
            self.hits += 1
            return encoded
        self.misses += 1
        encoded = encode()
        if encoded.nbytes <= self._cache.maxsize:
            self._cache[key] = encoded
        return encoded

"""Fixed workloads. A seed changes the words but not the lengths, so that no cache answers for an earlier run."""

import base64
import io
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image

WORDS = (  # noqa: SIM905
    "river market winter engine letter garden doctor window island paper music table horse "
    "road light story water city school field stone ship forest bridge child money train north"
).split()

Body = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    clients: int
    make: Callable[[random.Random], list[Body]]
    decoding: Body = field(default_factory=lambda: {"temperature": 0})
    ignore_eos: bool = True  # every request then gives exactly its `max_tokens`, so that all servers do the same work

    def bodies(self, seed: int) -> list[Body]:
        return [body | self.decoding | {"ignore_eos": self.ignore_eos} for body in self.make(random.Random(seed))]

    def first(self, requests: int) -> "Workload":
        return replace(self, make=lambda rng: self.make(rng)[:requests])


def _words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


def _texts(rng: random.Random, lengths: list[tuple[int, int]], opening: str = "") -> list[Body]:
    return [{"prompt": opening + _words(rng, words), "max_tokens": new} for words, new in lengths]


def _mixed(rng: random.Random) -> list[Body]:
    return _texts(rng, [(32 + i * 37 % 129, 16 + i * 53 % 113) for i in range(32)])


def _photo(rng: random.Random) -> str:
    small = Image.frombytes("RGB", (16, 12), rng.randbytes(16 * 12 * 3))
    small.resize((1024, 768), Image.Resampling.BICUBIC).save(jpeg := io.BytesIO(), "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()


def _questions(rng: random.Random, count: int) -> list[Body]:
    """On two photos in turn."""
    photos = [{"type": "image_url", "image_url": {"url": _photo(rng)}} for _ in range(2)]
    contents = [[photos[i % 2], {"type": "text", "text": _words(rng, 12)}] for i in range(count)]
    return [{"messages": [{"role": "user", "content": content}], "max_tokens": 24} for content in contents]


def crowd(clients: int) -> Workload:
    """Short questions and answers, for the streamed measurements."""
    lengths = [(24 + i * 29 % 49, 24 + i * 17 % 33) for i in range(max(6, clients * 3 // 2))]
    return Workload(clients, lambda rng: _texts(rng, lengths))


WORKLOADS = {
    "single": Workload(1, lambda rng: _texts(rng, [(64, 96)] * 3)),
    "single, long prompts": Workload(1, lambda rng: _texts(rng, [(640, 96)] * 3)),
    "mixed": Workload(16, _mixed),
    "prefix": Workload(4, lambda rng: _texts(rng, [(16, 24)] * 16, opening=_words(rng, 1000) + "\n")),
    "vision": Workload(2, lambda rng: _questions(rng, 6)),
    # The zeros turn off the filters that llama-server would add by default.
    "sampled": Workload(16, _mixed, {"temperature": 0.7, "top_p": 0.9, "top_k": 0, "min_p": 0}),
    "new photos": Workload(2, lambda rng: _questions(rng, 2)),
}

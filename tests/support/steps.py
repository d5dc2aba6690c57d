"""Random steps over a scattered pool, to hold a tuned attention to the plain one."""

import copy
import random

import numpy as np
import torch

from deployments.engine.attention.reference import Attention, AttentionOptions
from deployments.engine.kv_cache.storage import KVCache, KVSpec
from deployments.engine.sequence import Chunk, Sequence
from deployments.engine.step import Step, pack


def assert_attends_as_plain(tuned, seed, page_sizes, dtype=torch.float32, device="cpu", tolerance=2e-5):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    size, key_heads, width = rng.choice(page_sizes), rng.choice([1, 3]), rng.choice([8, 40, 64])
    heads, most = key_heads * rng.choice([1, 3, 8]), rng.choice([1, 70])

    def numbers(*shape):
        return torch.randn(*shape, generator=generator).to(device, dtype)

    pages = 5 * 2 * (400 // size + 1)
    pool = KVCache.allocate({0: KVSpec(key_heads, width, width, dtype, torch.device(device))}, pages, size)
    pool.keys[0].fill_(torch.nan)
    pool.values[0].fill_(torch.nan)
    free = rng.sample(range(pages), pages)

    def filled(length, known):
        own = [free.pop() for _ in range(-(-length // size))]
        slots = torch.from_numpy(pool.slots(own, np.arange(known)))
        pool.write(0, slots, numbers(known, key_heads, width), numbers(known, key_heads, width))
        return own

    chunks = []
    for _ in range(rng.randint(1, 5)):
        start, source = rng.choice([0, rng.randint(1, 300)]), rng.randint(1, 300)
        stop = start + rng.choice([1, rng.randint(1, most)])
        sequence = Sequence(tokens=[0] * stop, source=[0] * source)
        sequence.pages, sequence.source_pages = filled(stop, start), filled(source, source)
        chunks.append(Chunk(sequence, start, stop))
    step = Step({name: torch.from_numpy(array).to(device) for name, array in pack(chunks).items()}, chunks)
    tokens = sum(chunk.size for chunk in chunks)
    new = numbers(tokens, heads, width), numbers(tokens, key_heads, width), numbers(tokens, key_heads, width)

    extras = [{}, {}, {"softcap": 2.0}, {"sinks": numbers(heads)}, {"bias": numbers(heads, 20)}]
    scoring = AttentionOptions(width**-0.5, window=rng.choice([None, 1, 9, 100]), **rng.choice(extras))
    results = []
    for kind in (tuned, Attention):
        attention = kind(own := copy.deepcopy(pool), step)
        attended = (
            attention.self_attention(0, *new, scoring),
            attention.cross_attention(0, new[0], AttentionOptions(0.2)),
        )
        results.append([*attended, own.keys[0].nan_to_num(), own.values[0].nan_to_num()])
    torch.testing.assert_close(*results, atol=tolerance, rtol=0)

"""Random steps over scattered pages and slots, to hold an attention back end to the reference one."""

import copy
import random

import torch

from deployments.engine.attention.backend import AttentionOptions
from deployments.engine.attention.reference import ReferenceAttention
from deployments.engine.batch import Admission, Chunk
from deployments.engine.kv_cache.storage import CacheSpec, KVCache, KVSpec, StateSpec
from deployments.engine.sampling.params import SamplingParams
from deployments.engine.step_inputs import InputBuilder

SLOTS = 8
LONGEST = 400


class RandomStep:
    """Whatever the step has no reason to read holds NaN."""

    def __init__(self, seed, dtype=torch.float32, device="cpu"):
        self.rng, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.dtype, self.device = dtype, torch.device(device)

    def numbers(self, *shape):
        return torch.randn(*shape, generator=self.generator).to(self.device, self.dtype)

    def kv_spec(self, heads, key_width, value_width):
        return KVSpec(heads, key_width, value_width, self.dtype, self.device)

    def build(self, spec, page_size):
        """Chooses the chunks, and returns their number of tokens."""
        rng, max_pages = self.rng, LONGEST // page_size + 1
        self.cache = KVCache.allocate(spec, pages := 5 * 2 * max_pages, page_size, SLOTS)
        for part in self.cache:
            for tensor in part.values():
                tensor.fill_(torch.nan)
        self.free = rng.sample(range(pages), pages)
        builder, chunks, most = InputBuilder(SLOTS, max_pages, page_size, self.device), [], rng.choice([1, 70])
        for slot in rng.sample(range(SLOTS), rng.randint(1, 5)):
            start, source = rng.choice([0, rng.randint(1, 300)]), [0] * rng.randint(1, 300)
            size = rng.choice([1, rng.randint(1, most)])
            own, known = self.filled_pages(start + size, start), -(-start // page_size)
            for states in (*self.cache.conv_states.values(), *self.cache.delta_states.values()):
                states[slot] = self.numbers(*states.shape[1:]) * bool(start)
            builder.admit(
                Admission(
                    slot=slot,
                    sequence_id=slot,
                    tokens=[],
                    prompt_length=0,
                    params=SamplingParams(max_new_tokens=1),
                    source=source,
                    cached_pages=own[:known],
                    source_pages=self.filled_pages(len(source), len(source)),
                )
            )
            chunks.append(Chunk(slot, start, [0] * size, own[known:]))
        self.inputs = builder.build(chunks)
        return self.inputs.num_tokens

    def filled_pages(self, length, known):
        cache = self.cache
        own = [self.free.pop() for _ in range(-(-length // cache.page_size))]
        keys, values = (self.numbers(known, *part[0].shape[2:]) if part else None for part in cache[:2])
        cache.write(0, torch.from_numpy(cache.slot_mapping(own, known)), keys, values)
        return own

    def assert_same(self, backend, run, tolerance):
        """The results of `run`, and what it leaves in the cache."""
        results = []
        for kind in (backend, ReferenceAttention):
            cache = copy.deepcopy(self.cache)
            returned = run(kind(cache, self.inputs))
            results.append([returned, [tensor.nan_to_num() for part in cache for tensor in part.values()]])
        torch.testing.assert_close(*results, atol=tolerance, rtol=0)


def assert_attends_as_plain(backend, seed, page_sizes, dtype=torch.float32, device="cpu", tolerance=2e-5):
    step = RandomStep(seed, dtype, device)
    rng, numbers = step.rng, step.numbers
    key_heads, width = rng.choice([1, 3]), rng.choice([8, 40, 64, 256])
    heads = key_heads * rng.choice([1, 3, 8])
    tokens = step.build(CacheSpec({0: step.kv_spec(key_heads, width, width)}), rng.choice(page_sizes))
    new = numbers(tokens, heads, width), numbers(tokens, key_heads, width), numbers(tokens, key_heads, width)
    extras = [{}, {}, {"softcap": 2.0}, {"sinks": numbers(heads)}, {"bias": numbers(heads, 20)}]
    options = AttentionOptions(width**-0.5, window=rng.choice([None, 1, 9, 100]), **rng.choice(extras))

    def run(each):
        return each.self_attention(0, *new, options), each.cross_attention(
            0, new[0], AttentionOptions(1.6 / width**0.5)
        )

    step.assert_same(backend, run, tolerance)


def assert_attends_to_latents_as_plain(backend, seed):
    step = RandomStep(seed)
    (rank, rotary), heads = step.rng.choice([(40, 8), (512, 64)]), step.rng.choice([1, 6, 16])
    tokens = step.build(CacheSpec({0: step.kv_spec(1, rank + rotary, 0)}), step.rng.choice([1, 5, 16]))
    new = step.numbers(tokens, heads, rank + rotary), step.numbers(tokens, 1, rank + rotary)
    step.assert_same(backend, lambda each: each.latent_attention(0, *new, rank, AttentionOptions(rank**-0.5)), 2e-5)


def assert_recurs_as_plain(backend, seed):
    step = RandomStep(seed)
    rng, numbers = step.rng, step.numbers
    key_heads, key_width, value_width = rng.choice([1, 3]), rng.choice([8, 20, 128]), rng.choice([16, 48, 128])
    heads, channels, taps = key_heads * rng.choice([1, 2]), rng.choice([5, 64, 700]), rng.choice([2, 4])
    spec = CacheSpec(
        {0: step.kv_spec(1, 8, 8)},
        {0: StateSpec((taps - 1, channels), step.dtype, step.device)},
        {0: StateSpec((heads, key_width, value_width), step.dtype, step.device)},
    )
    tokens = step.build(spec, 16)
    conv = numbers(tokens, channels), numbers(channels, 1, taps)
    delta = (
        *numbers(2, tokens, key_heads, key_width),
        numbers(tokens, heads, value_width),
        -numbers(tokens, heads).abs(),
        numbers(tokens, heads).sigmoid(),
    )
    step.assert_same(backend, lambda each: (each.causal_conv(0, *conv), each.gated_delta_rule(0, *delta)), 5e-5)

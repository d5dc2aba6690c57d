"""Drives the bare engine, with no worker, tokenizer or HTTP around it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import torch

from benchmarks.gpu.workload import DECODINGS
from deployments.architectures import architecture_class
from deployments.config import MEGABYTE, ModelSettings
from deployments.engine.architecture import Architecture
from deployments.engine.batched import BatchedEngine
from deployments.engine.cuda.device import Gpu
from deployments.engine.encoder_cache import EncoderCache
from deployments.engine.lora.adapter import Adapter
from deployments.engine.sampling.params import SamplingParams
from deployments.engine.sequence import Output, Sequence
from deployments.engine.startup import start_batched_engine
from deployments.engine.tasks import charge_for_layers
from deployments.families import FAMILIES
from deployments.loading.model import context_length
from deployments.protocol.parameters import Parameters

_WARM_STEPS = 1


def architecture_of(model: Any, family: str, cache_bytes: int = 0) -> Architecture:
    charge_for_layers(model)
    return architecture_class(model, FAMILIES[family])(model, EncoderCache(cache_bytes))


def start_engine(model: Any, family: str, gpu: Gpu, **stated: Any) -> BatchedEngine:
    """As a replica does, with these settings. The sampler sees all of the model's vocabulary."""
    settings = ModelSettings(family=family, source="random", speculation="off", **stated)
    architecture = architecture_of(model, family, int(settings.media_cache_mb * MEGABYTE))
    context = context_length(model, settings.max_context)
    return start_batched_engine(architecture, settings, context, architecture.config.vocab_size, gpu)


def sequence_of(model: Any, prompt: list[int], decoding: str, new_tokens: int, logprobs: int | None = None) -> Sequence:
    stated = DECODINGS[decoding]
    params = SamplingParams(
        max_new_tokens=new_tokens, stated=Parameters(**stated), sampled=bool(stated), seed=prompt[0], logprobs=logprobs
    )
    if model.config.is_encoder_decoder:
        return Sequence(tokens=[model.config.decoder_start_token_id], source=prompt, params=params)
    return Sequence(tokens=list(prompt), params=params)


@torch.inference_mode()  # as on the engine's thread
def step(engine: BatchedEngine) -> list[Output]:
    outputs = engine.step()
    for output in outputs:
        if output.error:
            raise output.error
    return outputs


@contextmanager
def decoding_batch(
    engine: BatchedEngine, prompts: list[list[int]], decoding: str, adapters: Iterable[Adapter] = ()
) -> Iterator[list[Sequence]]:
    """Inside it every prompt has been computed, and each step gives every row one more token.

    The rows take the adapters in turn.
    """
    model = engine.runner.architecture.model
    sequences = [sequence_of(model, prompt, decoding, engine.max_length - len(prompt)) for prompt in prompts]
    for sequence, adapter in zip(sequences, cycle(adapters), strict=False):
        sequence.adapter = adapter.id
    engine.add(sequences)
    generated: Counter[int] = Counter()
    while min(generated[each.id] for each in sequences) <= _WARM_STEPS:
        generated.update(output.sequence_id for output in step(engine) if output.samples)
    yield sequences
    engine.abort([each.id for each in sequences])
    step(engine)  # collects the step that was still in flight


def tokens_held(sequences: list[Sequence]) -> int:
    return sum(len(each.tokens) + len(each.source) for each in sequences)

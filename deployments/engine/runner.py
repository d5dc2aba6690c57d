"""Runs a transformers model on packed steps. As it stands it serves Llama and its kin; families extend it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, PreTrainedConfig

from deployments.engine.attention.reference import Attention, AttentionOptions, Group
from deployments.engine.encoder_cache import EncoderCache
from deployments.engine.kv_cache.storage import KVCache, KVSpec
from deployments.engine.sequence import Chunk, Sequence
from deployments.engine.step import Step, pack

_IMPLEMENTATION = "modelyard"


class Unbatchable(Exception):
    """The model cannot run on packed steps, for the reason given."""


def _packed_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """What the model's layers call. [1, heads, tokens, width] in; [1, tokens, heads, width] out."""
    if "attend" not in options or attention_mask is not None:
        raise Unbatchable("its layers build their own mask, or do not pass arguments on to the attention")
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return options["attend"](module, queries, keys, values, options)[None], None


AttentionInterface.register(_IMPLEMENTATION, _packed_attention)


class Runner:
    stateful = False  # has recurrent layers, whose state follows each sequence
    traceable = True  # `forward` depends on the step's tensors alone, so it can be compiled or captured
    latent = False  # the pool holds something other than keys and values, which only plain attention can read

    pool: KVCache

    def __init__(self, model: Any, encodings: EncoderCache) -> None:
        self.model = model
        self.encodings = encodings
        self.config = model.config.get_text_config(decoder=True)
        self.device: torch.device = model.get_input_embeddings().weight.device
        self.dtype: torch.dtype = model.dtype
        # Tuning replaces these two.
        self.attention: type[Attention] = Attention
        self.execute: Callable[[Step], torch.Tensor] = self.eager
        configs = (getattr(module, "config", None) for module in model.modules())
        self._configs = list({id(each): each for each in configs if isinstance(each, PreTrainedConfig)}.values())

    def run(self, chunks: list[Chunk]) -> torch.Tensor:
        """[the chunks' logit rows, vocabulary]. After a failure, the same chunks can be run again."""
        step = self.step(chunks)
        logits = self.execute(step).to(self.device)
        for chunk, state in zip(chunks, step.states, strict=False):
            chunk.sequence.state = state
        return logits

    def step(self, chunks: list[Chunk]) -> Step:
        return Step({name: self.tensor(array) for name, array in pack(chunks).items()}, chunks)

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def eager(self, step: Step) -> torch.Tensor:
        return self.run_model(step, self.attention(self.pool, step))

    def run_model(self, step: Step, attention: Attention) -> torch.Tensor:
        with self.packed(step):
            return self.forward(step.tensors, use_cache=False, attend=partial(self.attend, attention))

    def profile_kv_specs(self, sequence: Sequence) -> dict[int, KVSpec]:
        """Runs one token with no pool, to see what each layer stores, and where."""
        step = self.step([Chunk(sequence, 0, 1)])
        profile_kv_specs = _KVSpecProbe(KVCache({}, {}), step)
        self.run_model(step, profile_kv_specs)
        if not profile_kv_specs.shapes:
            raise Unbatchable("it does not use transformers' attention interface")
        return profile_kv_specs.shapes

    # What follows is for a family to override.

    def sequence(self, prompt: list[int]) -> Sequence:
        return Sequence(tokens=prompt)

    def prepare(self, sequence: Sequence) -> None:
        """Runs the encoders of a sequence that has a source or media, once it has its pages."""

    def unpacked_modules(self) -> list[torch.nn.Module]:
        """Linear layers whose weights `attend` reads directly, so that tuning leaves them alone."""
        return []

    @contextmanager
    def packed(self, step: Step) -> Iterator[None]:
        """Between steps the model is as transformers made it, so encoders and `generate` run on it too."""
        before = [config._attn_implementation_internal for config in self._configs]
        for config in self._configs:
            config._attn_implementation_internal = _IMPLEMENTATION
        try:
            yield
        finally:
            for config, implementation in zip(self._configs, before, strict=True):
                config._attn_implementation_internal = implementation

    def forward(self, tensors: dict[str, torch.Tensor], **options: Any) -> torch.Tensor:
        inputs = (
            {"inputs_embeds": tensors["embeddings"]} if "embeddings" in tensors else {"input_ids": tensors["tokens"]}
        )
        output = self.model(
            **inputs, position_ids=tensors["positions"], logits_to_keep=tensors["logit_rows"], **options
        )
        return output.logits[0]

    def attend(
        self,
        attention: Attention,
        module: Any,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor:
        scoring = AttentionOptions(
            scale=options.get("scaling") or queries.shape[-1] ** -0.5,
            window=self._window(module.layer_idx, options),
            softcap=options.get("softcap"),
            sinks=options.get("s_aux"),
        )
        return attention.self_attention(module.layer_idx, queries, keys, values, scoring)

    def reference(self, sequence: Sequence) -> torch.Tensor:
        """Every token's logits from transformers' own forward pass."""
        return self.model(input_ids=self.tensor(np.array([sequence.tokens])), use_cache=False).logits[0]

    def _window(self, layer: int, options: dict[str, Any]) -> int | None:
        """Some models state a window only in the mask, which is not built for a packed row."""
        window = getattr(self.config, "sliding_window", None) or None
        if layer_types := getattr(self.config, "layer_types", None):
            return options.get("sliding_window") or window if layer_types[layer] == "sliding_attention" else None
        if window and "sliding_window" not in options:
            raise Unbatchable("its configuration has a sliding window that its layers do not state")
        return options.get("sliding_window")


class _KVSpecProbe(Attention):
    def __init__(self, pool: KVCache, step: Step) -> None:
        super().__init__(pool, step)
        self.shapes: dict[int, KVSpec] = {}

    def self_attention(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: AttentionOptions
    ) -> torch.Tensor:
        self.store(layer, keys, values)
        return queries.new_zeros(*queries.shape[:2], values.shape[2])

    def store(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> list[Group]:
        if layer in self.shapes:
            raise Unbatchable("it attends more than once in a layer")
        self.shapes[layer] = KVSpec(keys.shape[1], keys.shape[2], values.shape[2], values.dtype, keys.device)
        return []

    def cross_attention(self, layer: int, queries: torch.Tensor, scoring: AttentionOptions) -> torch.Tensor:
        return torch.zeros_like(queries)

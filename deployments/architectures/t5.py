"""T5 and mT5: the source is encoded once, and its keys and values live in pages of their own."""

from typing import Any

import torch

from deployments.engine.architecture import Architecture
from deployments.engine.attention.backend import AttentionBackend, AttentionOptions
from deployments.engine.batch import Admission
from deployments.engine.kv_cache.storage import KVCache
from deployments.engine.step_inputs import StepInputs
from deployments.engine.transfer import upload


class T5(Architecture):
    model_types = ("t5", "mt5")

    def encode(self, admission: Admission, cache: KVCache) -> None:
        def run_encoder() -> torch.Tensor:
            return self.model.encoder(input_ids=upload([admission.source], self.device)).last_hidden_state[0]

        encoded = self.encoder_cache.get(tuple(admission.source), run_encoder)
        slot_mapping = upload(cache.slot_mapping(admission.source_pages, len(admission.source)), self.device)
        for block in self.model.decoder.block:
            cross = block.layer[1].EncDecAttention
            layer = block.layer[0].SelfAttention.layer_idx
            states = encoded.to(cache.keys[layer].device)
            keys, values = (project(states).unflatten(1, (cross.n_heads, -1)) for project in (cross.k, cross.v))
            cache.write(layer, slot_mapping, keys, values)

    def is_encoded(self, admission: Admission) -> bool:
        return tuple(admission.source) in self.encoder_cache

    def call_model(self, inputs: StepInputs, **kwargs: Any) -> torch.Tensor:
        # Without an encoder state the layers would skip cross-attention. `attend` never reads this one.
        placeholder = inputs.positions.new_zeros(1, 1, self.config.d_model, dtype=self.dtype)
        output = self.model(
            decoder_input_ids=inputs.input_ids, encoder_outputs=(placeholder,), distance_bias=self._bias(), **kwargs
        )
        return output.logits[0, inputs.logit_rows.to(output.logits.device)]

    def attend(
        self,
        backend: AttentionBackend,
        module: Any,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        kwargs: dict[str, Any],
    ) -> torch.Tensor:
        if not module.is_causal:
            return backend.cross_attention(module.layer_idx, queries, AttentionOptions(1.0))
        options = AttentionOptions(1.0, bias=kwargs["distance_bias"])
        return backend.self_attention(module.layer_idx, queries, keys, values, options)

    def reference_logits(self, tokens: list[int], source: list[int]) -> torch.Tensor:
        encoder_ids, decoder_ids = (upload([ids], self.device) for ids in (source, tokens))
        return self.model(input_ids=encoder_ids, decoder_input_ids=decoder_ids, use_cache=False).logits[0]

    def _bias(self) -> torch.Tensor:
        """[heads, distances]. The layers' own bias would treat the whole packed row as one sequence."""
        first = self.model.decoder.block[0].layer[0].SelfAttention
        farthest = first.relative_attention_max_distance  # all beyond it share its bucket
        return first.compute_bias(1, farthest + 1, past_seen_tokens=farthest)[0, :, 0].flip(1).contiguous()

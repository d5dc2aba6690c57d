"""T5 and mT5: the source is encoded once, and its keys and values live in pages of their own."""

from typing import Any

import numpy as np
import torch

from deployments.engine.attention.reference import Attention, AttentionOptions
from deployments.engine.runner import Runner
from deployments.engine.sequence import Sequence


class T5Runner(Runner):
    def sequence(self, prompt: list[int]) -> Sequence:
        return Sequence(tokens=[self.model.generation_config.decoder_start_token_id], source=prompt)

    def prepare(self, sequence: Sequence) -> None:
        def encode() -> torch.Tensor:
            return self.model.encoder(input_ids=self.tensor(np.array([sequence.source]))).last_hidden_state[0]

        encoded = self.encodings.get(tuple(sequence.source), encode)
        slots = self.tensor(self.pool.slots(sequence.source_pages, np.arange(len(sequence.source))))
        for block in self.model.decoder.block:
            cross = block.layer[1].EncDecAttention
            layer = block.layer[0].SelfAttention.layer_idx
            states = encoded.to(self.pool.keys[layer].device)
            keys, values = (project(states).unflatten(1, (cross.n_heads, -1)) for project in (cross.k, cross.v))
            self.pool.write(layer, slots, keys, values)

    def forward(self, tensors: dict[str, torch.Tensor], **options: Any) -> torch.Tensor:
        # Without an encoder state the layers would skip cross-attention. `attend` never reads this one.
        placeholder = tensors["tokens"].new_zeros(1, 1, self.config.d_model, dtype=self.dtype)
        output = self.model(
            decoder_input_ids=tensors["tokens"], encoder_outputs=(placeholder,), distance_bias=self._bias(), **options
        )
        return output.logits[0, tensors["logit_rows"].to(output.logits.device)]

    def attend(
        self,
        attention: Attention,
        module: Any,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor:
        if module.is_causal:
            return attention.self_attention(
                module.layer_idx, queries, keys, values, AttentionOptions(1.0, bias=options["distance_bias"])
            )
        return attention.cross_attention(module.layer_idx, queries, AttentionOptions(1.0))

    def reference(self, sequence: Sequence) -> torch.Tensor:
        source, tokens = (self.tensor(np.array([ids])) for ids in (sequence.source, sequence.tokens))
        return self.model(input_ids=source, decoder_input_ids=tokens, use_cache=False).logits[0]

    def _bias(self) -> torch.Tensor:
        """[heads, distances]. The layers' own bias takes the packed row for one sequence."""
        first = self.model.decoder.block[0].layer[0].SelfAttention
        farthest = first.relative_attention_max_distance  # all beyond it share its bucket
        return first.compute_bias(1, farthest + 1, past_seen_tokens=farthest)[0, :, 0].flip(1).contiguous()

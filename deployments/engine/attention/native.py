"""Attention through our CPU kernels (cpu/attention.h and cpu/recurrent.h). It can be traced, and copies no history."""

import torch

from deployments.engine.attention.backend import AttentionBackend, AttentionOptions
from deployments.engine.kv_cache.storage import CacheSpec

_WIDEST_HEAD = 1024  # WIDEST_HEAD in attention.h
_STATE_MULTIPLE = 16  # the widest vector


def has_form_for(head_width: int) -> bool:
    return head_width % 8 == 0 and head_width <= _WIDEST_HEAD


class NativeAttention(AttentionBackend):
    description = "the attention kernel"

    @classmethod
    def unsupported(cls, spec: CacheSpec) -> str | None:
        for each in spec.attention.values():
            for width in (each.key_width, each.value_width):
                if not has_form_for(width):
                    return f"it has no form for heads of width {width}"
        for state in spec.delta_states.values():
            if state.shape[-1] % _STATE_MULTIPLE:
                return f"it has no form for linear attention with values of width {state.shape[-1]}"
        return None

    def self_attention(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        return self._attend(layer, queries, keys, values, values.shape[2], options)

    def cross_attention(self, layer: int, queries: torch.Tensor, options: AttentionOptions) -> torch.Tensor:
        return self._attend(layer, queries, None, None, self.cache.values[layer].shape[3], options)

    def latent_attention(
        self, layer: int, queries: torch.Tensor, latents: torch.Tensor, value_width: int, options: AttentionOptions
    ) -> torch.Tensor:
        return self._attend(layer, queries, latents, None, value_width, options)

    def causal_conv(self, layer: int, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        taps = weight[:, 0].T.contiguous()
        return torch.ops.modelyard.causal_conv.default(
            inputs, taps, self.cache.conv_states[layer], self.inputs.query_starts, self.inputs.slots
        )

    def gated_delta_rule(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        log_decay: torch.Tensor,
        beta: torch.Tensor,
    ) -> torch.Tensor:
        return torch.ops.modelyard.gated_delta_rule.default(
            _normalized(queries) * queries.shape[2] ** -0.5,
            _normalized(keys),
            values,
            log_decay.exp(),
            beta,
            self.cache.delta_states[layer],
            self.inputs.query_starts,
            self.inputs.slots,
        )

    def _attend(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor | None,
        values: torch.Tensor | None,
        value_width: int,
        options: AttentionOptions,
    ) -> torch.Tensor:
        value_pages = self.cache.values.get(layer)
        return torch.ops.modelyard.attend.default(
            queries,
            keys,
            values,
            self.cache.keys[layer].transpose(1, 2),
            None if value_pages is None else value_pages.transpose(1, 2),
            value_width,
            self.inputs.query_starts,
            *self.inputs.history(source=keys is None),
            options.scale,
            options.window or 0,
            options.softcap or 0.0,
            options.sinks,
            options.bias,
        )


def _normalized(heads: torch.Tensor) -> torch.Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

"""DeepSeek V2 and V3: the pool holds each token's latent, about a ninth of the size of its expanded heads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from deployments.architectures.patching import replaced
from deployments.engine.attention.reference import Attention, AttentionOptions, Group, attend
from deployments.engine.encoder_cache import EncoderCache
from deployments.engine.runner import Runner
from deployments.engine.step import Step


class DeepseekRunner(Runner):
    traceable = False
    latent = True

    def __init__(self, model: Any, encodings: EncoderCache) -> None:
        super().__init__(model, encodings)
        self._layers = [layer.self_attn for layer in model.model.layers]

    def unpacked_modules(self) -> list[torch.nn.Module]:
        return [layer.kv_b_proj for layer in self._layers]

    @contextmanager
    def packed(self, step: Step) -> Iterator[None]:
        """Left unexpanded, the latent arrives in `attend` as its keys, and the rotary part as its values."""
        with super().packed(step), replaced(self._layers, "expand_kv", lambda _: lambda *parts: parts):
            yield

    def attend(
        self,
        attention: Attention,
        module: Any,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor:
        stored = torch.cat([keys, values], dim=-1)  # [tokens, 1, latent + rotary]
        groups = attention.store(module.layer_idx, stored, stored[..., :0])
        results = [queries.new_zeros(0 if groups else len(queries), module.num_heads, module.v_head_dim)]
        for group in groups:
            history = group.gather(attention.pool.keys[module.layer_idx])
            selected = group.select(queries)
            way = _folded if selected.shape[2] == 1 else _expanded
            results.append(way(module, selected, history, group, AttentionOptions(options["scaling"])))
        return torch.cat(results)


def _folded(
    module: Any, queries: torch.Tensor, history: torch.Tensor, group: Group, scoring: AttentionOptions
) -> torch.Tensor:
    """For decoding: moves the expansion from the whole history to the one query and its result."""
    widths = [module.qk_nope_head_dim, module.v_head_dim]
    to_keys, to_values = module.kv_b_proj.weight.unflatten(0, (module.num_heads, -1)).split(widths, dim=1)
    plain, rotary = queries.split([module.qk_nope_head_dim, module.qk_rope_head_dim], dim=-1)
    queries = torch.cat([torch.einsum("chqd,hdl->chql", plain, to_keys), rotary], dim=-1)
    # The fused kernel needs values as wide as the keys, so the rotary part comes along and is dropped afterwards.
    latents = attend(queries, history, history, group, scoring)[..., : module.kv_lora_rank]
    return torch.einsum("thl,hdl->thd", latents, to_values)


def _expanded(
    module: Any, queries: torch.Tensor, history: torch.Tensor, group: Group, scoring: AttentionOptions
) -> torch.Tensor:
    """For a prompt, whose many queries repay the expansion."""
    latents, rotary = history.split([module.kv_lora_rank, module.qk_rope_head_dim], dim=-1)
    keys, values = type(module).expand_kv(module, latents, rotary)
    widened = torch.nn.functional.pad(values, (0, max(keys.shape[-1] - values.shape[-1], 0)))
    return attend(queries, keys, widened, group, scoring)[..., : module.v_head_dim]

"""Loading, and what each architecture adds to the engine."""

from typing import Any

from deployments.architectures.deepseek import DeepseekRunner
from deployments.architectures.qwen3_5 import Qwen3_5Runner, Qwen3_5TextRunner
from deployments.architectures.t5 import T5Runner
from deployments.architectures.vision import QwenVisionRunner, VisionRunner
from deployments.engine.runner import Runner, Unbatchable
from deployments.families import Family

# The start-up check cannot see how a model treats media or its encoder, so those are batched only if listed here.
_RUNNERS: dict[str, type[Runner]] = {
    **dict.fromkeys(("t5", "mt5"), T5Runner),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), DeepseekRunner),
    **dict.fromkeys(("idefics3", "smolvlm", "llava"), VisionRunner),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), QwenVisionRunner),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), Qwen3_5Runner),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), Qwen3_5TextRunner),
}
_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention"}


def runner_class(model: Any, family: type[Family]) -> type[Runner]:
    """Raises Unbatchable for an architecture that only `generate` can run."""
    if not type(model).__module__.startswith("transformers.models."):
        raise Unbatchable("it runs its own code")
    runner = _RUNNERS.get(model.config.model_type, Runner)
    if runner is Runner and (family.encoder_decoder or family.reads_media):
        raise Unbatchable(f"there is no batched form of {model.config.model_type}")
    # A class may build other kinds of layer that accept a packed row and silently mix its sequences.
    config = model.config.get_text_config(decoder=True)
    known = _ATTENTION_LAYERS | ({"linear_attention"} if runner.stateful else set())
    if others := set(getattr(config, "layer_types", None) or ()) - known:
        raise Unbatchable(f"it has layers of type {', '.join(sorted(others))}")
    for setting in ("attention_chunk_size", "use_bidirectional_attention", "index_topk", "blocksparse_block_size"):
        if getattr(config, setting, None):
            raise Unbatchable(f"its attention depends on {setting}")
    return runner

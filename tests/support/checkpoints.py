"""Small checkpoints with the architectures and folder layouts of models too large to test with.

The weights are random, so the text is nonsense; what they show is parity with transformers' `generate`.
"""

import json
from pathlib import Path

import torch
import transformers as hf

BASE_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# With the default range of 0.02 a small model ignores its context, and a broken cache goes unseen.
SMALL = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.2, "max_position_embeddings": 4096}
SINHALA = ["ශ්\u200dරී", "ලංකාව", "ආයුබෝවන්", "සිංහල", "භාෂාව"]
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def edit_json(path: Path, **changes: object) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=2))


def deepseek(root: Path) -> None:
    """Latent attention and experts. Like the real one, it names remote code that no longer imports."""
    tokenizer = hf.AutoTokenizer.from_pretrained(BASE_TOKENIZER)
    config = hf.DeepseekV2Config(
        **SMALL, vocab_size=len(tokenizer), num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=4,
        kv_lora_rank=40, q_lora_rank=None, qk_nope_head_dim=16, qk_rope_head_dim=8, v_head_dim=16,
        first_k_dense_replace=1, n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=2,
        moe_intermediate_size=32,
    )  # fmt: skip
    folder = root / "deepseek"
    hf.DeepseekV2ForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    remote = {"AutoConfig": "stale.DeepseekV2Config", "AutoModelForCausalLM": "stale.DeepseekV2ForCausalLM"}
    edit_json(folder / "config.json", auto_map=remote)
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "stale.DeepseekTokenizerFast"]})
    (folder / "stale.py").write_text('raise ImportError("written for an older transformers")\n')


def extended_llama(root: Path) -> None:
    """Sharded weights with added tokens, a stale `vocab_size`, and the tokenizer kept elsewhere."""
    tokenizer = hf.AutoTokenizer.from_pretrained(BASE_TOKENIZER)
    original_size = len(tokenizer)
    tokenizer.add_tokens(SINHALA)
    tokenizer.pad_token = None
    tokenizer.save_pretrained(root / "extended-tokenizer")
    config = hf.LlamaConfig(
        **SMALL, vocab_size=len(tokenizer), num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2
    )
    hf.LlamaForCausalLM(config).save_pretrained(root / "extended-llama", max_shard_size="13MB")
    edit_json(root / "extended-llama/config.json", vocab_size=original_size)


def qwen3_5(root: Path) -> None:
    """Linear-attention layers, three-axis positions, images and video."""
    tokenizer = hf.AutoTokenizer.from_pretrained(BASE_TOKENIZER)
    tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = Path(__file__).with_name("qwen3_5.jinja").read_text()
    start, end, image, video = tokenizer.convert_tokens_to_ids(QWEN_TOKENS)
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    config = hf.Qwen3_5Config(
        text_config=dict(
            **SMALL, vocab_size=len(tokenizer), num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2,
            head_dim=32, linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2,
            linear_num_value_heads=4, rope_parameters=rope, eos_token_id=tokenizer.eos_token_id,
        ),
        vision_config={"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64,
                       "initializer_range": 0.2},
        image_token_id=image, video_token_id=video, vision_start_token_id=start, vision_end_token_id=end,
    )  # fmt: skip
    model = hf.Qwen3_5ForConditionalGeneration(config)
    for layer in model.modules():
        if hasattr(layer, "A_log"):  # a random state fades too fast for a stale slot to show
            layer.A_log.data = torch.tensor([0.01, 0.03, 0.1, 1.0]).log()
            layer.dt_bias.data.fill_(-3)
    model.save_pretrained(root / "qwen3_5")
    size = {"shortest_edge": 64 * 64, "longest_edge": 256 * 256}
    hf.Qwen3VLProcessor(
        image_processor=hf.Qwen2VLImageProcessor(patch_size=16, size=size),
        video_processor=hf.Qwen3VLVideoProcessor(patch_size=16, size=size),
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
    ).save_pretrained(root / "qwen3_5")


def write_standins(root: Path) -> None:
    for build in (deepseek, extended_llama, qwen3_5):
        torch.manual_seed(0)
        build(root)

"""Qwen3.5 and DeepSeek checkpoints for timing: real head sizes, random weights, and as much work as SmolLM2-135M."""

from pathlib import Path

import torch
import transformers as hf

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIGS = {
    "Qwen3.5": {
        "model_type": "qwen3_5_text", "hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 24,
        "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256,
        "linear_num_key_heads": 8, "linear_num_value_heads": 8, "tie_word_embeddings": True,
    },
    "DeepSeek": {
        "model_type": "deepseek_v2", "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 14,
        "num_attention_heads": 6, "num_key_value_heads": 6, "kv_lora_rank": 512, "q_lora_rank": 384,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 1,
        "n_routed_experts": 32, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 256,
    },
}  # fmt: skip


def write_checkpoint(name: str, folder: Path) -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(_TOKENIZER)
    config = hf.AutoConfig.for_model(
        **CONFIGS[name], vocab_size=len(tokenizer), max_position_embeddings=8192, bos_token_id=1, eos_token_id=2
    )
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)

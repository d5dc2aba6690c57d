"""Small random models of many architectures, each with the path that it must take."""

import torch
import transformers as hf

from tests.support.checkpoints import BASE_TOKENIZER, QWEN_TOKENS, SMALL
from tests.support.oracle import chat_case, picture

LENGTHS = (33, 1, 15, 16, 17, 50)  # of prompts, around the edges of a page
LAYERS = SMALL | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
LATENTS = LAYERS | {
    "num_key_value_heads": 4, "kv_lora_rank": 40, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16,
    "first_k_dense_replace": 1, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
}  # fmt: skip
T5 = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
LONGROPE = {
    "original_max_position_embeddings": 40,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WIDE_LATENTS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "q_lora_rank": None, "rope_interleave": False}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "shared_expert_intermediate_size": 32,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2,
}  # fmt: skip
BART = {
    "d_model": 64, "encoder_layers": 2, "decoder_layers": 2, "encoder_attention_heads": 4, "init_std": 0.2,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "forced_eos_token_id": None,
}  # fmt: skip
MAMBA = {
    "layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16,
    "num_local_experts": 0, "shared_intermediate_size": 64,
}  # fmt: skip
ARCHITECTURES = {
    "gpt2": ("gpt2", "batched", {"n_embd": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}),
    "llama": ("llama", "batched", LAYERS),
    "mistral": ("mistral", "batched", LAYERS | {"sliding_window": 8}),
    "qwen2": ("qwen2", "batched", LAYERS),
    "qwen3": ("qwen3", "batched", LAYERS | {"head_dim": 32}),
    "qwen3-moe": ("qwen3_moe", "batched", LAYERS | EXPERTS),
    "gemma2": ("gemma2", "batched", LAYERS | WINDOWS | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16}),
    "gemma3": ("gemma3_text", "batched", LAYERS | WINDOWS),
    "phi3": ("phi3", "batched", LAYERS),
    "phi3-longrope": ("phi3", "batched", LAYERS | LONGROPE),
    "gpt-oss": ("gpt_oss", "batched", LAYERS | WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "deepseek-v3": ("deepseek_v3", "batched", LATENTS | {"q_lora_rank": 24, "n_group": 2, "topk_group": 1}),
    "deepseek-v3-wide": ("deepseek_v3", "batched", LATENTS | WIDE_LATENTS | {"n_group": 2, "topk_group": 1}),
    "qwen3.5-moe": ("qwen3_5_moe_text", "batched", LAYERS | EXPERTS | DELTA_NET),
    "mt5": ("mt5", "batched", T5 | {"relative_attention_max_distance": 10, "relative_attention_num_buckets": 8}),
    "bart": ("bart", "generate", BART),
    "granite-mamba": ("granitemoehybrid", "generate", LAYERS | MAMBA),
    "bloom": ("bloom", "generate", {"hidden_size": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}),
}  # fmt: skip
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{% endfor %}"
)


def write_text_model(name, folder):
    model_type, _, options = ARCHITECTURES[name]
    tokenizer = hf.AutoTokenizer.from_pretrained(BASE_TOKENIZER)
    config = hf.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **options)
    torch.manual_seed(0)
    loader = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    loader.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return "seq2seq" if config.is_encoder_decoder else "causal"


def qwen2_5_vl(tokenizer):
    tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
    start, end, image, video = tokenizer.convert_tokens_to_ids(QWEN_TOKENS)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = hf.Qwen2_5_VLConfig(
        text_config=LAYERS | {"vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config={"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64,
                       "fullatt_block_indexes": [1], "initializer_range": 0.2},
        image_token_id=image, video_token_id=video, vision_start_token_id=start, vision_end_token_id=end,
    )  # fmt: skip
    template = TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    return config, hf.Qwen2_5_VLProcessor(
        hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=template
    )


def vision_tower(model_type):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return sizes | {"model_type": model_type, "image_size": 32, "patch_size": 8}


def llava(tokenizer):
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    config = hf.LlavaConfig(
        text_config=LAYERS | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=vision_tower("clip_vision_model"),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return config, hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}), tokenizer,
        patch_size=8, vision_feature_select_strategy="default", num_additional_image_tokens=1,
        chat_template=TEMPLATE.replace("IMAGE", "<image>"),
    )  # fmt: skip


def gemma3(_):
    special = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = hf.AutoTokenizer.from_pretrained(BASE_TOKENIZER, extra_special_tokens=special)
    start, end, image = tokenizer.convert_tokens_to_ids(list(special.values()))
    config = hf.Gemma3Config(
        text_config=LAYERS | WINDOWS | {"vocab_size": len(tokenizer)},
        vision_config=vision_tower("siglip_vision_model"),
        mm_tokens_per_image=4, boi_token_index=start, eoi_token_index=end, image_token_index=image,
    )  # fmt: skip
    return config, hf.Gemma3Processor(
        hf.Gemma3ImageProcessor(size={"height": 32, "width": 32}), tokenizer, image_seq_length=4,
        chat_template=TEMPLATE.replace("IMAGE", "<start_of_image>"),
    )  # fmt: skip


async def write_vision_model(build, folder):
    """Returns prompts for it, with and without pictures."""
    config, processor = build(hf.AutoTokenizer.from_pretrained(BASE_TOKENIZER))
    torch.manual_seed(0)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return [
        await chat_case(folder, processor, "What is this?", [picture(1)]),
        await chat_case(folder, processor, "No picture here."),
        await chat_case(folder, processor, "And these two?", [picture(2, (60, 150)), picture(1)]),
        await chat_case(folder, processor, "What is this?", [picture(3)]),
    ]

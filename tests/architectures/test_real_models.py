"""Published checkpoints on the batched engine, against transformers' `generate`."""

import pytest
from transformers import AutoProcessor

from tests.support.oracle import assert_parity, chat_case, picture, reference_model, story_cases

TEXT_MODELS = [
    ("seq2seq", "google/flan-t5-small"),
    ("causal", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    pytest.param("causal", "ibm-granite/granite-4.0-350m", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("family", "source"), TEXT_MODELS)
async def test_text_models_match_generate(family, source, on_path):
    model = reference_model(family, source)
    config = model.config
    width = getattr(config, "d_kv", None) or config.hidden_size // config.num_attention_heads
    token_bytes = (
        config.num_hidden_layers * getattr(config, "num_key_value_heads", config.num_attention_heads) * width * 8
    )
    few_pages = 12 * 16 * token_bytes / 2**20  # so that pages are reused
    async with on_path(family, source, step_tokens=32, cache_mb=few_pages) as worker:
        assert worker.info().engine == "batched"
        assert worker.load().pages == 12
        await assert_parity(worker, model, story_cases(source))


@pytest.mark.slow
async def test_smolvlm_matches_generate(on_path):
    source, size = "HuggingFaceTB/SmolVLM-256M-Instruct", {"size": {"longest_edge": 512}}
    processor = AutoProcessor.from_pretrained(source, **size)
    cases = [
        await chat_case(source, processor, "Which colours are there?", [picture(1)], processor=size),
        await chat_case(source, processor, "What is the capital of France?"),
        await chat_case(source, processor, "Which colours are there?", [picture(2)], processor=size),
        await chat_case(source, processor, "Compare them.", [picture(2), picture(1)], processor=size),
    ]
    async with on_path("vision", source, processor=size, step_tokens=32) as worker:
        assert worker.info().engine == "batched"
        await assert_parity(worker, reference_model("vision", source), cases)
        assert worker.load().media_misses == 2

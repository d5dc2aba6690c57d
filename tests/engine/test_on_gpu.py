"""The engine on a real card. These need no download but a tokenizer, and no Ray."""

import pytest
import torch

from deployments.engine.attention.flash import FlashAttention
from tests.support.architectures import ARCHITECTURES, qwen2_5_vl, write_text_model, write_vision_model
from tests.support.oracle import assert_parity, reference_model, token_cases, tokens_of, tuned, working
from tests.support.steps import assert_attends_as_plain

pytestmark = pytest.mark.gpu
LENGTHS = (33, 1, 255, 256, 300)


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("seed", range(30))
def test_the_kernel_matches_plain_attention(seed):
    assert_attends_as_plain(FlashAttention, seed, (256,), torch.float16, "cuda", tolerance=2e-2)


@pytest.mark.parametrize("name", ARCHITECTURES)
async def test_float32_matches_generate(name, tmp_path):
    family = write_text_model(name, tmp_path)
    with working(family, tmp_path, "cuda", dtype="float32", compile=True, cache_mb=64) as worker:
        await tuned(worker)
        await assert_parity(worker, reference_model(family, tmp_path), token_cases(LENGTHS))


async def test_vision_models_match_generate(tmp_path, standins):
    pictures = await write_vision_model(qwen2_5_vl, tmp_path)
    for source, cases in ((tmp_path, pictures), (standins / "qwen3_5", token_cases(LENGTHS))):
        with working("vision", source, "cuda", dtype="float32", compile=True, cache_mb=64) as worker:
            await tuned(worker)
            await assert_parity(worker, reference_model("vision", source), cases)


@pytest.mark.parametrize("name", ["llama", "mt5"])
async def test_the_default_settings_use_the_kernel_and_graphs(name, tmp_path):
    with working(write_text_model(name, tmp_path), tmp_path, "cuda", compile=True) as worker:
        runner = await tuned(worker)
        drawn = [await tokens_of(worker, [5, 6], max_new_tokens=300, top_p=0.9, seed=1, ignore_eos=True) for _ in "ab"]
        assert (worker.info().compiled, runner.executor.backend, runner.executor.failed) == (
            "ready",
            FlashAttention,
            False,
        )
    assert drawn[0][:8] == drawn[1][:8]

"""Which path each architecture takes, and that it matches `generate`."""

import pytest

from tests.support.architectures import (
    ARCHITECTURES,
    LENGTHS,
    gemma3,
    llava,
    qwen2_5_vl,
    write_text_model,
    write_vision_model,
)
from tests.support.oracle import assert_parity, reference_model, token_cases


@pytest.mark.parametrize("name", ARCHITECTURES)
async def test_text_architecture(name, tmp_path, on_path):
    family = write_text_model(name, tmp_path)
    async with on_path(family, tmp_path, step_tokens=20) as worker:
        assert worker.info().engine == ARCHITECTURES[name][1]
        await assert_parity(worker, reference_model(family, tmp_path), token_cases(LENGTHS))


@pytest.mark.parametrize(("build", "engine"), [(qwen2_5_vl, "batched"), (llava, "batched"), (gemma3, "generate")])
async def test_vision_architecture(build, engine, tmp_path, on_path):
    cases = await write_vision_model(build, tmp_path)
    async with on_path("vision", tmp_path, step_tokens=10, page_size=4) as worker:
        assert worker.info().engine == engine
        await assert_parity(worker, reference_model("vision", tmp_path), cases)


@pytest.mark.parametrize("name", ["llama", "mt5"])
async def test_pages_of_the_size_that_gpus_need(name, tmp_path, on_path):
    family = write_text_model(name, tmp_path)
    async with on_path(family, tmp_path, page_size=256, step_tokens=200) as worker:
        await assert_parity(worker, reference_model(family, tmp_path), token_cases((250, 256, 257, 5, 520)))

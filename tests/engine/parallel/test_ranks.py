"""A model on real gloo ranks gives what `generate` gives for the whole of it."""

import asyncio
from dataclasses import replace
from unittest.mock import patch

import pytest
import transformers as hf

from deployments.engine.scheduler import Scheduler
from tests.support.architectures import LENGTHS, write_text_model
from tests.support.oracle import (
    assert_parity,
    chat_case,
    picture,
    reference_model,
    token_cases,
)
from tests.support.ranks import RankPool, without_compiler

KERNELS = {"compile": True, "within": [without_compiler]}


@pytest.fixture(scope="module")
def pool():
    yield (pool := RankPool(4))
    pool.close()


async def tuned(worker):
    while worker.info().compiled == "pending":
        await asyncio.sleep(0.05)


def cache_for(worker_tokens, pool, family, source, ranks):
    """The `cache_mb` that holds this many tokens."""
    config = hf.AutoConfig.from_pretrained(source).get_text_config()
    layers = sum(kind != "linear_attention" for kind in getattr(config, "layer_types", None) or "xx")
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return worker_tokens * layers * max(config.num_key_value_heads // ranks, 1) * 2 * width * 4 / 2**20


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3-moe", "gemma3", "qwen3_5"])
async def test_ranks_match_generate_with_staggered_arrivals_and_preemption(name, ranks, pool, standins, tmp_path):
    cases = [replace(case, new_tokens=case.new_tokens + 8) for case in token_cases(LENGTHS)]
    if name == "qwen3_5":
        family, source = "vision", standins / name
        cases.append(await chat_case(source, hf.AutoProcessor.from_pretrained(source), "What?", [picture(1)]))
    else:
        family, source = write_text_model(name, tmp_path), tmp_path
    settings = {"step_tokens": 20, "page_size": 4, "cache_mb": cache_for(84, pool, family, source, ranks)}
    with (
        patch.object(Scheduler, "_preempt", autospec=True, side_effect=Scheduler._preempt) as preempt,
        pool.working(family, source, ranks, **settings, **KERNELS if ranks == 2 else {}) as worker,
    ):
        await tuned(worker)
        assert worker.info().fast_paths == (("cpu_kernels",) if ranks == 2 else ())
        assert worker.load().pages == 21  # so each rank has stored its own heads only
        await assert_parity(worker, reference_model(family, source), cases)
    assert preempt.called

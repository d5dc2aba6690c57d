"""Whole models on the tuned CPU path."""

import asyncio
import threading

import pytest
import torch

from deployments.engine.attention.native import NativeAttention
from deployments.engine.cpu import setup
from deployments.engine.cpu.builds import Builder, BuildFailed
from deployments.engine.cpu.linear import PackedLinear
from deployments.engine.runner import Runner
from deployments.loading.quantization import Int8Linear
from tests.support.architectures import LENGTHS, qwen2_5_vl, write_text_model, write_vision_model
from tests.support.oracle import assert_parity, reference_model, story_cases, token_cases, tokens_of, tuned, working


@pytest.fixture
def kernels_only(monkeypatch):
    """Compiling a step takes a minute or more, so the slow tests do that."""
    monkeypatch.setattr(Runner, "traceable", False)


def stored(worker, kind):
    return {module.stored.dtype for module in worker.engine.batching.runner.model.modules() if type(module) is kind}


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "gpt-oss", "mt5", "deepseek-v3"])
async def test_the_kernels_match_generate(name, tmp_path, kernels_only):
    family = write_text_model(name, tmp_path)
    with working(family, tmp_path, step_tokens=20, compile=True) as worker:
        runner = await tuned(worker)
        assert stored(worker, PackedLinear) == {torch.float32}
        assert runner.latent or runner.attention is NativeAttention
        await assert_parity(worker, reference_model(family, tmp_path), token_cases(LENGTHS))


async def test_linear_attention_on_the_kernels(standins):
    source = standins / "qwen3_5"
    with working("vision", source, step_tokens=20, compile=True) as worker:
        assert (await tuned(worker)).attention is NativeAttention
        await assert_parity(worker, reference_model("vision", source), token_cases(LENGTHS))


async def test_requests_do_not_wait_for_the_compiler(llama, reference, monkeypatch, caplog):
    finished = threading.Event()

    def compile_slowly(*_):
        finished.wait()
        raise BuildFailed("out of ink")

    monkeypatch.setattr(setup, "build_step", compile_slowly)
    with working("causal", llama, compile=True) as worker:
        await assert_parity(worker, reference, token_cases(LENGTHS))
        assert worker.info().compiled == "pending"
        finished.set()
        await tuned(worker)
        assert worker.info().compiled == "off"
    assert "out of ink" in caplog.text


async def test_without_a_compiler_the_model_serves_as_it_is(llama, reference, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path), raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))
    with working("causal", llama, compile=True) as worker:
        await tuned(worker)
        assert worker.info().compiled == "off"
        await assert_parity(worker, reference, token_cases((5, 20)))
    assert "no C++ compiler" in caplog.text


async def test_a_wrong_kernel_is_noticed_and_not_used(llama, reference, monkeypatch, caplog):
    monkeypatch.setattr(NativeAttention, "self_attention", lambda self, layer, queries, *_: queries)
    with working("causal", llama, compile=True) as worker:
        assert (await tuned(worker)).attention is not NativeAttention
        await assert_parity(worker, reference, token_cases((5, 20)))
    assert "without the attention kernel" in caplog.text


async def test_int8_gives_the_same_tokens_before_and_after_tuning(llama, reference, kernels_only):
    (case,), replies = token_cases((20,)), []
    for compile, kind in ((False, Int8Linear), (True, PackedLinear)):
        with working("causal", llama, quantize="int8", compile=compile) as worker:
            runner = await tuned(worker)
            assert torch.int8 in stored(worker, kind)
            replies.append(await tokens_of(worker, case.prompt, max_new_tokens=12))
            logits, exact = runner.model(**case.inputs).logits, reference(**case.inputs).logits
            assert 0 < (logits - exact).norm() < 0.1 * exact.norm()
    assert replies[0] == replies[1]


async def test_closing_a_replica_ends_its_compiler():
    stopped = threading.Event()
    building = asyncio.create_task(asyncio.to_thread(Builder(stopped).run, ["sleep", "600"]))
    stopped.set()
    with pytest.raises(BuildFailed, match="closing"):
        await building


@pytest.mark.slow
async def test_a_compiled_real_model_matches_generate_and_is_cached(monkeypatch):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with working("causal", source, compile=True) as worker:
        await tuned(worker)
        assert worker.info().compiled == "ready"
        assert stored(worker, PackedLinear) == {torch.bfloat16}
        await assert_parity(worker, reference_model("causal", source), story_cases(source))
    monkeypatch.delattr(Builder, "run")
    with working("causal", source, compile=True, cache_mb=50) as worker:
        await tuned(worker)
        assert worker.info().compiled == "ready"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["seq2seq", "vision"])
async def test_the_other_families_compile(family, tmp_path):
    if family == "vision":
        cases = await write_vision_model(qwen2_5_vl, tmp_path)
    else:
        cases = token_cases(LENGTHS)
        write_text_model("mt5", tmp_path)
    with working(family, tmp_path, compile=True, step_tokens=20) as worker:
        await tuned(worker)
        assert worker.info().compiled == "ready"
        await assert_parity(worker, reference_model(family, tmp_path), cases)

"""Whole models on the tuned CPU path."""

import asyncio
import os
import sys
import threading
from unittest.mock import Mock

import psutil
import pytest
import torch

from deployments.engine.attention.native import NativeAttention
from deployments.engine.cpu import disk_cache, setup
from deployments.engine.cpu.builds import Builder, BuildFailed
from deployments.engine.cpu.linear import PackedGroupedLinear, PackedLinear
from deployments.loading.quantized.layers import Int8Linear
from deployments.worker import loader
from tests.support.architectures import LENGTHS, qwen2_5_vl, write_text_model, write_vision_model
from tests.support.oracle import assert_parity, reference_model, story_cases, token_cases, tokens_of, tuned, working
from tests.support.paths import worker_on

pytestmark = pytest.mark.usefixtures("two_threads")


def stored(worker, kind):
    return {module.stored.dtype for module in worker.loaded.model.modules() if type(module) is kind}


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss", "deepseek-v3", "qwen3.5-moe"])
async def test_experts_are_packed_and_their_plain_weights_dropped(name, tmp_path):
    async with worker_on("kernels", write_text_model(name, tmp_path), tmp_path) as worker:
        experts = [module for path, module in worker.loaded.model.named_modules() if path.endswith(".experts")]
        assert stored(worker, PackedLinear) == stored(worker, PackedGroupedLinear) == {torch.float32}
    assert {(type(each.down_projection), hasattr(each, "down_proj")) for each in experts} == {
        (PackedGroupedLinear, False)
    }


async def test_requests_do_not_wait_for_the_compiler(llama, reference, monkeypatch, caplog):
    finished = threading.Event()

    def compile_slowly(_):
        finished.wait()
        raise BuildFailed("out of ink")

    monkeypatch.setattr(setup, "build_step", lambda builder, *_: builder.cached("never.pt2", b"", compile_slowly))
    with working("causal", llama, compile=True) as worker:
        await assert_parity(worker, reference, token_cases(LENGTHS))
        assert worker.info().compiled == "pending"
        finished.set()
        await tuned(worker)
        assert worker.info().compiled == "off"
    assert "out of ink" in caplog.text


async def test_without_a_compiler_the_model_serves_as_it_is(llama, reference, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(disk_cache, "folder", lambda: tmp_path / "cache")
    with working("causal", llama, compile=True) as worker:
        await tuned(worker)
        assert worker.info().compiled == "off"
        await assert_parity(worker, reference, token_cases((5, 20)))
    assert "no C++ compiler" in caplog.text


async def test_a_wrong_kernel_is_noticed_and_not_used(llama, reference, monkeypatch, caplog):
    monkeypatch.setattr(NativeAttention, "self_attention", lambda self, layer, queries, *_: queries)
    monkeypatch.setattr(setup, "build_step", Mock(side_effect=BuildFailed))  # a cached step would not have the fault
    with working("causal", llama, compile=True) as worker:
        assert (await tuned(worker)).executor.backend is not NativeAttention
        await assert_parity(worker, reference, token_cases((5, 20)))
    assert "without the attention kernel" in caplog.text


async def test_int8_gives_the_same_tokens_before_and_after_tuning(llama, reference, on_path):
    (case,) = token_cases((20,))
    with working("causal", llama, quantize="int8") as worker:
        assert torch.int8 in stored(worker, Int8Linear)
        before = await tokens_of(worker, case.prompt, max_new_tokens=12)
    async with on_path("causal", llama, quantize="int8") as worker:
        assert torch.int8 in stored(worker, Int8Linear) | stored(worker, PackedLinear)
        assert await tokens_of(worker, case.prompt, max_new_tokens=12) == before
        logits, exact = worker.loaded.model(**case.inputs).logits, reference(**case.inputs).logits
        assert 0 < (logits - exact).norm() < 0.1 * exact.norm()


async def test_closing_a_replica_ends_its_compiler_and_what_that_started(llama, tmp_path, monkeypatch):
    compiler, started = tmp_path / "compiler", tmp_path / "started"
    compiler.write_text(f"#!/bin/sh\nsleep 600 &\necho $$ $! > {started}.new\nmv {started}.new {started}\nwait\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(disk_cache, "folder", lambda: tmp_path / "cache")
    with working("causal", llama, compile=True):
        async with asyncio.timeout(60):
            while not started.exists():
                await asyncio.sleep(0.01)
        processes = [psutil.Process(int(pid)) for pid in started.read_text().split()]
    survivors = [each for each in psutil.wait_procs(processes, timeout=3)[1] if each.status() != psutil.STATUS_ZOMBIE]
    for each in survivors:
        each.kill()
    assert not survivors


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_compiler_gives_way_but_is_not_left_to_idle_cores(tmp_path):
    script = f"sleep 0.2; echo $(nice) $(cut -d' ' -f41 /proc/self/stat) > {tmp_path}/priority"
    Builder(threading.Event()).run(["sh", "-c", script], nice=True)
    assert (tmp_path / "priority").read_text().split() == [str(min(os.nice(0) + 4, 19)), str(os.SCHED_OTHER)]


@pytest.mark.slow
async def test_a_compiled_real_model_matches_generate_and_is_cached(monkeypatch):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference = reference_model("causal", source)
    with working("causal", source, compile=True) as worker:
        await tuned(worker)
        assert worker.info().compiled == "ready"
        assert stored(worker, PackedLinear) == {torch.bfloat16}
        await assert_parity(worker, reference, story_cases(source))
    monkeypatch.delattr(Builder, "run")
    monkeypatch.delattr(loader, "load_model")
    with working("causal", source, compile=True, cache_mb=50) as worker:
        assert (worker.info().compiled, worker.info().fast_paths) == ("ready", ("cpu_kernels", "compiled_step"))
        await assert_parity(worker, reference, story_cases(source))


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
    with working(family, tmp_path, compile=True, step_tokens=20) as restarted:
        assert (restarted.loaded.unsaved, restarted.info().compiled) == (None, "ready")
        await assert_parity(restarted, reference_model(family, tmp_path), cases[:2])

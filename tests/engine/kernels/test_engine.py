"""The whole GPU path on the CPU: kernels in Triton's interpreter, and graphs that replay recorded operators."""

from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial, wraps
from unittest.mock import patch

import pytest
import torch

from deployments.engine.attention.reference import ReferenceAttention
from deployments.engine.cuda import setup
from deployments.engine.cuda.executor import Replacement
from deployments.engine.cuda.kernels import card
from tests.engine.kernels.test_attention_flash import documented
from tests.support import ranks
from tests.support.architectures import ARCHITECTURES, LAYERS, LONGROPE, write_text_model
from tests.support.cards import DEVICE
from tests.support.drafts import ScriptedDrafter, always_draft, assert_some_accepted_and_some_not, write_pair
from tests.support.oracle import (
    assert_parity,
    expected,
    recorded_logits,
    reference_model,
    token_cases,
    tokens_of,
    working,
)
from tests.support.pretend_gpu import PretendGpu, pretending

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="test_on_gpu.py runs the engine on the card itself")
KERNELS = {"overlap", "triton_attention", "triton_sampler", "cuda_graphs"}
CASES = token_cases((14, 1, 19))


@pytest.fixture(autouse=True)
def small_card(monkeypatch):
    """The interpreter runs one program after another, and the kernels launch some for each processor."""
    monkeypatch.setattr(card, "describe", lambda _: replace(card.H100, processors=1))


@contextmanager
def on_pretend_gpu(family, source, gpu=None, **settings):
    settings = {"max_batch": 4, "max_context": 48, "step_tokens": 16} | settings
    with pretending(gpu), working(family, source, compile=True, **settings) as worker:
        yield worker


@pytest.mark.parametrize(
    ("name", "experts"), [("llama", False), ("mt5", False), ("deepseek-v3", True), ("qwen3.5-moe", True)]
)
async def test_kernels_and_graphs_match_generate(name, experts, tmp_path, caplog):
    family = write_text_model(name, tmp_path)
    with on_pretend_gpu(family, tmp_path) as worker:
        info = worker.info()
        assert "Serving without" not in caplog.text
        assert (info.compiled, info.graph_sizes) == ("ready", (1, 2, 4))
        assert set(info.fast_paths) == KERNELS | ({"triton_experts"} if experts else set())
        await assert_parity(worker, reference := reference_model(family, tmp_path), CASES, alone=0)

        # A draft that is right, and then one that is right only in part. No step may run eagerly.
        before = worker.load()
        tokens, logits = expected(reference, case := replace(CASES[1], new_tokens=9), 10**6)
        always_draft(worker, drafter=ScriptedDrafter([*tokens[:5], tokens[5] + 1, *tokens[6:]]))
        with recorded_logits() as rows, patch.object(worker.loaded.batched.runner.executor, "eager", None):
            assert await tokens_of(worker, case.prompt, max_new_tokens=9, ignore_eos=True, seed=0) == tokens
        torch.testing.assert_close(torch.stack(rows[0]), logits, atol=1e-3, rtol=0)
        assert worker.load().accepted_tokens - before.accepted_tokens >= 4


async def test_two_ranks_overlap_their_steps_and_replay_graphs_that_hold_the_collectives(tmp_path):
    """One rank runs out of memory in the largest step and cannot capture the largest graph, so both do without."""
    family, settings = write_text_model("llama", tmp_path), {"max_batch": 4, "max_context": 48, "step_tokens": 512}
    within = [partial(ranks.on_pretend_gpu, short=True)]
    with (
        closing(ranks.RankPool(2)) as pool,
        pool.working(family, tmp_path, 2, within, compile=True, **settings) as worker,
    ):
        assert (set(worker.info().fast_paths), worker.info().graph_sizes) == (KERNELS, (1, 2))
        assert worker.loaded.engine.scheduler.step_tokens == 256
        await assert_parity(worker, reference_model(family, tmp_path), CASES, alone=0)


@pytest.mark.compiled
async def test_a_draft_model_runs_in_graphs_of_its_own(tmp_path):
    family, speculation = write_pair("qwen3.5-moe", tmp_path)
    with on_pretend_gpu(family, tmp_path / "model", speculation=speculation) as worker:
        always_draft(worker)
        worker.loaded.draft.batched.runner.executor.eager = None
        await assert_parity(worker, reference_model(family, tmp_path / "model"), [replace(CASES[1], new_tokens=12)], 0)
        assert_some_accepted_and_some_not(worker)


class FaultyGpu(PretendGpu):
    """Its first capture fails, and its second gives a graph that does nothing."""

    captures = 0

    def capture(self, run):
        self.captures += 1
        if self.captures == 1:
            raise RuntimeError("operation not permitted when stream is capturing")
        return (run() or (lambda: None)) if self.captures == 2 else super().capture(run)


async def test_only_the_size_that_fails_runs_eagerly(llama, reference, caplog):
    with on_pretend_gpu("causal", llama, gpu := FaultyGpu()) as worker:
        assert (worker.info().compiled, worker.info().graph_sizes) == ("ready", (1,))
        await assert_parity(worker, reference, CASES, alone=0)
    assert gpu.captures == 3, "traffic must capture nothing"
    assert "graph for 4 rows: RuntimeError: operation not permitted" in caplog.text
    assert "graph for 2 rows: ArithmeticError" in caplog.text


def test_a_wrong_kernel_is_left_out_and_info_says_so(llama, monkeypatch, caplog):
    from deployments.engine.attention.paged import TritonAttention

    monkeypatch.setattr(TritonAttention, "self_attention", lambda _, layer, queries, *others: queries)
    with on_pretend_gpu("causal", llama) as worker:
        info = worker.info()
    assert (info.compiled, info.graph_sizes, set(info.fast_paths)) == ("off", (), {"overlap", "triton_sampler"})
    assert "without the attention kernels: ArithmeticError" in caplog.text
    assert "without CUDA graphs" in caplog.text


@pytest.mark.parametrize("is_right", [True, False])
def test_flash_attention_serves_if_it_is_right_and_else_leaves_all_to_triton(is_right, llama, monkeypatch, caplog):
    from deployments.engine.attention import flash, paged

    monkeypatch.setattr(flash, "varlen_attn", documented if is_right else wraps(documented)(lambda q, *_, **__: q))
    with on_pretend_gpu("causal", llama, dtype="float16", max_batch=1) as worker:
        info, backend = worker.info(), worker.loaded.batched.runner.executor.backend
    assert (info.compiled, backend) == ("ready", flash.FlashAttention if is_right else paged.TritonAttention)
    assert ("flash_attention" in info.fast_paths) == is_right
    assert ("without FlashAttention: ArithmeticError" in caplog.text) != is_right


def test_a_kernel_that_is_wrong_only_over_a_long_history_is_left_out(llama, monkeypatch, caplog):
    from deployments.engine.attention.paged import TritonAttention

    def forgetful(backend, layer, queries, width, options, source):
        return ReferenceAttention.attend_to_cache(backend, layer, queries, width, replace(options, window=256), source)

    monkeypatch.setattr(TritonAttention, "attend_to_cache", forgetful)
    with on_pretend_gpu("causal", llama, max_context=1024) as worker:
        assert "triton_attention" not in worker.info().fast_paths
    assert "without the attention kernels: ArithmeticError" in caplog.text


@pytest.mark.parametrize(("name", "is_used"), [("llama", True), ("gemma2", False), ("mt5", False)])
def test_flash_attention_is_offered_only_to_a_model_that_can_use_it(name, is_used, tmp_path):
    from deployments.engine.attention.flash import FlashAttention

    with working(write_text_model(name, tmp_path), tmp_path, dtype="bfloat16") as worker:
        assert (FlashAttention.unsupported(worker.loaded.batched.runner.spec) is None) == is_used


def test_a_mixture_without_its_kernels_is_never_captured(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(setup, "expert_kernels", lambda _: ())
    with on_pretend_gpu(write_text_model("qwen3-moe", tmp_path), tmp_path) as worker:
        assert worker.info().graph_sizes == ()
    assert "without CUDA graphs: NotImplementedError: they need the experts' kernels" in caplog.text


def test_a_model_that_waits_for_the_device_is_never_captured(llama, monkeypatch, caplog):
    def waiting(model):
        norm = model.model.norm.forward
        return (Replacement(model.model.norm, "forward", lambda hidden: norm(hidden) * bool(hidden.any())),)

    monkeypatch.setattr(setup, "fixed_rotary", waiting)
    with on_pretend_gpu("causal", llama, gpu := FaultyGpu()) as worker:
        assert "triton_attention" in worker.info().fast_paths
    assert gpu.captures == 0
    assert "without CUDA graphs: RuntimeError: the step waits for the device" in caplog.text


@pytest.mark.parametrize("rope", [{"rope_type": "dynamic", "factor": 2.0}, LONGROPE["rope_parameters"]])
def test_rotary_embeddings_that_look_at_the_positions_are_captured(rope, tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "rope", ("llama", "batched", LAYERS | LONGROPE | {"rope_parameters": rope}))
    with on_pretend_gpu(write_text_model("rope", tmp_path), tmp_path, max_batch=1) as worker:
        assert worker.info().graph_sizes == (1,)


@pytest.mark.parametrize(
    "name",
    ["qwen3.5-moe", *(pytest.param(name, marks=pytest.mark.compiled) for name in ("llama", "mt5", "deepseek-v3"))],
)
async def test_fused_layers_match_generate_and_traffic_compiles_nothing(name, tmp_path, monkeypatch):
    family, set_stance = write_text_model(name, tmp_path), torch.compiler.set_stance
    with on_pretend_gpu(family, tmp_path, PretendGpu(fuse=True), max_batch=2) as worker:
        assert {"fused_layers", "cuda_graphs"} <= set(worker.info().fast_paths)
        monkeypatch.setattr(torch.compiler, "set_stance", lambda _: set_stance("fail_on_recompile"))
        await assert_parity(worker, reference_model(family, tmp_path), CASES, alone=0)

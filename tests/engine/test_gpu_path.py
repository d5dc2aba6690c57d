"""What can be shown of the GPU path without a GPU: its bookkeeping, and that no tensor is left on the CPU."""

from itertools import pairwise

import pytest
import torch
import transformers as hf
from torch._subclasses import FakeTensorMode

from deployments.architectures import architecture_class
from deployments.engine import self_check
from deployments.engine.attention import flash
from deployments.engine.attention.flash import FlashAttention
from deployments.engine.attention.reference import PaddedAttention, ReferenceAttention
from deployments.engine.cuda.graphs import GraphExecutor
from deployments.engine.cuda.setup import tune_for_gpu
from deployments.engine.encoder_cache import EncoderCache
from deployments.engine.executor import EagerExecutor
from deployments.engine.kv_cache import sizing
from deployments.engine.kv_cache.storage import KVCache, KVSpec
from deployments.engine.runner import ModelRunner
from deployments.families.causal import CausalModel
from deployments.worker import worker as worker_module
from tests.support.architectures import ARCHITECTURES, write_text_model
from tests.support.oracle import assert_parity, reference_model, token_cases, tuned, working
from tests.support.steps import assert_attends_as_plain

GIGABYTE = 2**30


def documented_kernel(queries, keys, values, starts, key_starts, most_queries, most_keys, **options):
    """`varlen_attn` as its documentation has it, with its demands on the arguments."""
    lengths, table, (left, right) = options["seqused_k"], options["block_table"], options["window_size"]
    assert {each.dtype for each in (starts, key_starts, lengths, table)} == {torch.int32}
    assert keys.shape[1] % 256 == 0
    assert torch.equal(key_starts.diff(), lengths)
    assert most_queries >= starts.diff().max()
    assert most_keys >= lengths.max()
    assert options["enable_gqa"] == (queries.shape[1] != keys.shape[2])
    results = []
    for (first, last), length, pages in zip(pairwise(starts), lengths, table, strict=True):
        own = [pool[pages].flatten(0, 1)[:length].transpose(0, 1) for pool in (keys, values)]
        back = torch.arange(length - (last - first), length)[:, None] - torch.arange(length)
        seen = ((back <= left) | (left < 0)) & ((-back <= right) | (right < 0))
        asking = queries[first:last].transpose(0, 1)
        attend = torch.nn.functional.scaled_dot_product_attention
        results.append(attend(asking, *own, seen, scale=options["scale"], enable_gqa=True).transpose(0, 1))
    return torch.cat(results)


@pytest.fixture
def simulated(monkeypatch):
    """The GPU's tuning on the CPU. A "graph" runs again on the tensors that it was captured with, and on no others."""
    monkeypatch.setattr(flash, "varlen_attn", documented_kernel)
    monkeypatch.setattr(flash, "_KERNEL_DTYPES", (torch.float32,))
    monkeypatch.setattr(GraphExecutor, "_capture", lambda self, run: run)
    monkeypatch.setattr(worker_module, "tune_for_cpu", tune_for_gpu)


@pytest.mark.parametrize("kind", [PaddedAttention, FlashAttention])
def test_the_metadata_gives_the_plain_attention(kind, simulated):
    for seed in range(30):
        assert_attends_as_plain(kind, seed, page_sizes=(256,))


@pytest.mark.parametrize("name", ["mistral", "mt5"])
async def test_padded_replays_match_generate(name, tmp_path, simulated):
    family = write_text_model(name, tmp_path)
    with working(family, tmp_path, page_size=256, compile=True) as worker:
        runner = await tuned(worker)
        await assert_parity(worker, reference_model(family, tmp_path), token_cases((250, 5, 520, 30, 9)))
        assert (worker.info().compiled, runner.executor.backend, runner.executor.failed) == (
            "ready",
            FlashAttention,
            False,
        )


async def test_each_part_falls_back_with_a_warning(llama, reference, simulated, monkeypatch, caplog):
    monkeypatch.setattr(flash, "varlen_attn", lambda queries, *_, **__: queries)
    monkeypatch.setattr(GraphExecutor, "_capture", lambda self, run: lambda: run().flip(1))
    with working("causal", llama, page_size=256, compile=True) as worker:
        await tuned(worker)
        assert worker.info().compiled == "off"
        await assert_parity(worker, reference, token_cases((5, 20)))
    assert "without the paged attention kernel" in caplog.text
    assert "without CUDA graphs" in caplog.text


@pytest.mark.parametrize("kind", [ReferenceAttention, FlashAttention])
@pytest.mark.parametrize("name", ["mistral", "gemma2", "mt5"])
def test_no_tensor_strays_from_the_device(name, kind):
    model_type, _, options = ARCHITECTURES[name]
    config = hf.AutoConfig.for_model(model_type, vocab_size=100, **options)
    loader = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    with FakeTensorMode(), torch.no_grad():
        with torch.device("cuda"):
            model = loader.from_config(config, dtype=torch.bfloat16).eval()
        architecture = architecture_class(model, CausalModel)(model, EncoderCache())
        cache = KVCache.allocate(spec := self_check.probe_cache_spec(architecture), 4, 256, 2)
        runner = ModelRunner(architecture, spec, cache, num_slots=2, max_pages=1, vocab_size=100, step_tokens=256)
        logits = self_check.packed_logits(runner, EagerExecutor(architecture, cache, kind))
    assert (logits.device.type, logits.shape) == ("cuda", (40, 100))


def test_the_cache_keeps_to_its_share_of_each_card(monkeypatch):
    class Card:
        total_memory = 40 * GIGABYTE

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (30 * GIGABYTE, Card.total_memory))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: (2, 20)[device.index] * GIGABYTE)
    first, second = (KVSpec(8, 128, 128, torch.bfloat16, torch.device("cuda", index)) for index in range(2))
    quarter = sizing.cache_tokens({0: first}, None, 0.25, reserve=0) * first.token_bytes
    assert 5 * GIGABYTE < quarter < 6 * GIGABYTE  # four fifths of 10, less the weights
    both = sizing.cache_tokens({0: first, 1: second}, None, 2, reserve=0) * second.token_bytes
    assert 11 * GIGABYTE < both < 12 * GIGABYTE  # the fuller card decides

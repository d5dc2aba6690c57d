"""What can be shown of the GPU's path with neither a GPU nor Triton. kernels/test_engine.py has the rest."""

import asyncio
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest.mock import patch
from weakref import WeakSet

import pytest
import torch
import transformers as hf
from torch._subclasses import FakeTensorMode

from deployments.architectures import architecture_class
from deployments.engine import transfer
from deployments.engine.cuda import adapter_setup, setup
from deployments.engine.cuda.device import Gpu, gpu_for
from deployments.engine.cuda.fusion import fused_functions
from deployments.engine.cuda.graphs import graph_sizes
from deployments.engine.cuda.waits import NoWaits
from deployments.engine.encoder_cache import EncoderCache
from deployments.engine.kv_cache import sizing
from deployments.engine.kv_cache.storage import CacheSpec, KVCache, KVSpec, StateSpec
from deployments.engine.runner import ModelRunner
from deployments.engine.self_check import RESERVED_SLOTS, SelfCheck
from deployments.families.causal import CausalModel
from deployments.protocol.errors import LoadFailed
from tests.support.architectures import ARCHITECTURES, LAYERS, qwen2_5_vl, write_text_model, write_vision_model
from tests.support.mixed_adapters import MixedAdapters
from tests.support.oracle import assert_parity, events_of, expected, reference_model, token_cases, tokens_of, working
from tests.support.pretend_gpu import PretendGpu, pretending

MEGABYTE, GIGABYTE = 2**20, 2**30
SMALL = {"max_batch": 4, "max_context": 256, "step_tokens": 32, "compile": True}


@contextmanager
def overlapping(family, source, gpu=None, **settings):
    without_triton = patch.object(setup, "find_spec", lambda _: None)
    with pretending(gpu), without_triton, working(family, source, **SMALL | settings) as worker:
        yield worker


@pytest.mark.parametrize("name", ["llama", "mt5", "qwen3.5-moe", "phi3-longrope"])
async def test_overlapped_steps_match_generate(name, tmp_path, caplog):
    family = write_text_model(name, tmp_path)
    with overlapping(family, tmp_path) as worker:
        assert (worker.info().compiled, worker.info().fast_paths) == ("off", ("overlap",))
        cases = token_cases((33, 1, 15, 16, 17, 50))
        await assert_parity(worker, reference_model(family, tmp_path, attn_implementation="eager"), cases)
    assert "Triton is not installed" in caplog.text


async def test_overlapped_steps_match_generate_with_images(tmp_path):
    cases = await write_vision_model(qwen2_5_vl, tmp_path)
    with overlapping("vision", tmp_path) as worker:
        await assert_parity(worker, reference_model("vision", tmp_path), cases)


async def test_overlapped_steps_match_generate_through_preemptions(llama, reference):
    with overlapping("causal", llama, cache_mb=96 * 512 / MEGABYTE) as worker:
        await assert_parity(worker, reference, token_cases((30, 14, 15, 31, 13)))


async def test_overlap_changes_no_reply_that_depends_on_the_token_before(llama, reference):
    """Such as a stop, a ban of repeats or a penalty. The next step is under way by the time that the token is known."""
    [case] = token_cases((9,))
    third = expected(reference, case, 10**6)[0][2]
    asked = [
        {"no_repeat_ngram_size": 1, "logit_bias": {7: 100}},
        {"eos_token_id": third},
        {"do_sample": True, "seed": 3, "top_p": 0.9, "repetition_penalty": 1.5, "frequency_penalty": 1},
        {"request": {"echo": True, "logprobs": 2}},
    ]

    async def replies(worker):
        events = await asyncio.gather(*(events_of(worker, case.prompt, max_new_tokens=12, **each) for each in asked))
        return [[event.token.id for event in each] for each in events]

    with working("causal", llama) as plain, overlapping("causal", llama) as overlapped:
        assert (found := await replies(overlapped)) == await replies(plain)
    assert (found[0].count(7), len(found[1])) == (1, 3)


async def test_a_step_is_queued_before_the_wait_for_the_one_before(llama, monkeypatch):
    calls = []
    with overlapping("causal", llama) as worker:
        worker.loaded.model.register_forward_pre_hook(lambda *_: calls.append("forward"))
        monkeypatch.setattr(transfer.Fence, "wait", lambda _: calls.append("wait"))
        await tokens_of(worker, [5, 6], max_new_tokens=4, ignore_eos=True)
    assert calls == ["forward", *["forward", "wait"] * 3, "wait"]


async def test_a_prompt_that_runs_out_of_memory_is_read_in_smaller_chunks(llama, reference):
    def exhaust(_, inputs):
        if inputs[0].numel() > 40:
            raise torch.OutOfMemoryError

    with overlapping("causal", llama, step_tokens=128) as worker:
        worker.loaded.model.get_input_embeddings().register_forward_pre_hook(exhaust)
        await assert_parity(worker, reference, token_cases((5, 200, 90)), alone=0)


def test_the_cache_takes_what_the_measured_step_leaves(llama):
    def cache_bytes(spare, peak):
        gpu = PretendGpu(spare=spare * MEGABYTE, peak=peak * MEGABYTE)
        with overlapping("causal", llama, gpu, max_batch=32, max_context=2048) as worker:
            return worker.load().pages * 16 * 512

    tight = cache_bytes(550, 0)
    assert 0 < tight < 550 * MEGABYTE
    assert cache_bytes(560, 0) - tight == 8 * MEGABYTE  # plain attention keeps a fifth for long histories
    assert tight - cache_bytes(550, 4) == 12 * MEGABYTE  # of three measured runs, and a quarter for fragmentation
    with pytest.raises(LoadFailed, match="no memory is left"):
        cache_bytes(550, 100)


def test_adapters_take_memory_from_the_cache_only_if_the_settings_name_some(llama):
    def megabytes(**settings):
        """Of the cache, and for adapters."""
        gpu = PretendGpu(spare=560 * MEGABYTE)
        with overlapping("causal", llama, gpu, max_batch=32, max_context=2048, **settings) as worker:
            return worker.load().pages * 16 * 512 / MEGABYTE, worker.loaded.batched.adapter_bytes / MEGABYTE

    named = {"adapters": {"tuned": "some/adapter"}}
    cache, unplanned = megabytes()
    spare = cache / 0.8  # plain attention keeps a fifth
    assert unplanned == pytest.approx(spare / 40, abs=0.01)
    assert megabytes(**named, adapter_cache_mb=5) == pytest.approx((cache - 4, 5), abs=0.01)
    assert megabytes(**named) == pytest.approx((0.75 * cache, spare / 4), abs=0.01)
    assert megabytes(cache_mb=1) == pytest.approx((1, unplanned + cache - 1), abs=0.01)


@pytest.mark.parametrize("compile", [True, False])
async def test_adapters_need_neither_triton_nor_compiling(llama, tmp_path, compile, monkeypatch, caplog):
    monkeypatch.setattr(adapter_setup, "find_spec", lambda _: None)
    mixed = MixedAdapters("causal", llama, tmp_path, token_cases((33, 1)))
    with overlapping("causal", llama, compile=compile) as worker:
        await assert_parity(worker, mixed.oracle, mixed.on_one_prompt, alone=0)
        assert worker.info().fast_paths == ("overlap",) * compile
    assert "one request at a time" not in caplog.text


def test_a_feed_forward_is_fused_only_if_its_layers_are_plain():
    class Codes(torch.nn.Parameter):
        pass

    def is_fused(change):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=10, **LAYERS))
        change((mlp := model.model.layers[0].mlp).up_proj)
        return any(each.owner is mlp for each in fused_functions(model))

    assert is_fused(lambda layer: None)
    assert not is_fused(lambda layer: setattr(layer, "forward", layer.forward))
    assert not is_fused(lambda layer: layer.register_buffer("weight_scale", torch.ones(1)))
    assert not is_fused(lambda layer: setattr(layer, "weight", Codes(layer.weight.data)))


def test_a_largest_step_that_does_not_fit_is_halved(llama, monkeypatch, caplog):
    inputs = ModelRunner.inputs

    def exhaust(runner, chunks, *others):
        if sum(len(chunk.tokens) for chunk in chunks) > 600:
            raise torch.OutOfMemoryError
        return inputs(runner, chunks, *others)

    monkeypatch.setattr(ModelRunner, "inputs", exhaust)
    with overlapping("causal", llama, step_tokens=None, max_context=1024) as worker:
        assert worker.loaded.batched.scheduler.step_tokens == 512
    assert "512 tokens of prompts and not 4096" in caplog.text


def test_recurrent_states_count_before_a_step_is_judged_too_large(tmp_path):
    class GrowingGpu(PretendGpu):
        peaks = iter(size * MEGABYTE for size in (64, 48, 16) for _ in range(3))

        def peak_bytes(self, run, devices):
            return dict.fromkeys(devices, next(self.peaks))

    family, gpu = write_text_model("qwen3.5-moe", tmp_path), GrowingGpu(spare=1000 * MEGABYTE)
    states = Counter({torch.device("cpu"): 64 * MEGABYTE})
    with patch.object(CacheSpec, "slot_bytes", states), overlapping(family, tmp_path, gpu, step_tokens=None) as worker:
        # The first step needs 240 MB. That is a quarter of the card, but most of what seven states leave of it.
        assert worker.loaded.batched.scheduler.step_tokens == 1024


def test_a_replica_keeps_to_its_share_of_a_card(monkeypatch):
    class Card:
        total_memory = 40 * GIGABYTE

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (30 * GIGABYTE, Card.total_memory))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 2 * GIGABYTE)
    card = torch.device("cuda", 0)
    assert Gpu(0.25).spare_bytes(card) == 8 * GIGABYTE - 500 * MEGABYTE  # less the weights and the CUDA context
    assert Gpu(1).spare_bytes(card) == 30 * GIGABYTE  # another process holds some of the card


def test_the_fuller_card_decides_the_pages_and_the_snapshots():
    cards = [torch.device("cuda", index) for index in range(2)]
    spec = CacheSpec(
        {index: KVSpec(8, 128, 128, torch.bfloat16, card) for index, card in enumerate(cards)},
        delta_states={2: StateSpec((MEGABYTE,), torch.float32, cards[1])},
    )
    spare = {cards[0]: 1024 * MEGABYTE, cards[1]: 1280 * MEGABYTE}
    assert [sizing.num_snapshots(spec, max_batch, spare) for max_batch in (8, 64)] == [16, 80]
    assert [sizing.cache_tokens(spec, None, slots, spare) * 4096 // MEGABYTE for slots in (10, 100)] == [1024, 880]


def test_cudnn_is_kept_out_of_attention():
    with torch.nn.attention.sdpa_kernel([*torch.nn.attention.SDPBackend.__members__.values()][1:]):
        assert torch.backends.cuda.cudnn_sdp_enabled()
        gpu_for("cuda", 1)
        assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_the_graphs_cover_every_batch():
    assert graph_sizes(1) == [1]
    assert graph_sizes(20) == [1, 2, 4, 8, 16, 20]
    assert graph_sizes(128)[-4:] == [56, 64, 96, 128]


@pytest.mark.parametrize("wait", [lambda x: x.sum().item(), lambda x: bool(x[0]), torch.nonzero, lambda x: x[x > 0]])
@torch.inference_mode()
def test_a_wait_for_the_device_is_found_on_its_own_thread_only(wait):
    numbers, elsewhere = torch.ones(3), []
    with NoWaits():
        assert numbers[torch.arange(2)].repeat_interleave(2).shape == (4,)
        with pytest.raises(RuntimeError, match="waits for the device"):
            wait(numbers)
        (thread := threading.Thread(target=lambda: elsewhere.append(wait(numbers)))).start()
        thread.join()
    assert elsewhere


@pytest.mark.parametrize(
    "copy", [lambda x: x[torch.arange(2)], lambda x: x.cpu(), lambda x: x.copy_(torch.tensor(1.0))]
)
def test_a_copy_between_the_host_and_the_device_counts_as_a_wait(copy):
    numbers = torch.ones(3, device="meta")
    with NoWaits(), pytest.raises(RuntimeError, match="waits for the device"):
        copy(numbers)


def test_no_graph_is_destroyed_while_another_may_be_replayed(monkeypatch):
    class Graph:
        def __init__(self):
            alive.add(self)

    alive, gpu = WeakSet(), Gpu(1)
    for name in ("Stream", "graph_pool_handle", "synchronize", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    kept = gpu.capture(lambda: None)
    gpu.capture(lambda: None)
    del gpu
    assert len(alive) == 2
    del kept
    assert not alive


@pytest.mark.parametrize("name", ["mistral", "gemma2", "mt5"])
def test_no_tensor_strays_from_the_device(name, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)  # fake tensors lack it
    model_type, _, options = ARCHITECTURES[name]
    config = hf.AutoConfig.for_model(model_type, vocab_size=100, **options)
    loader = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    with FakeTensorMode(), torch.no_grad():
        with torch.device("cuda"):
            model = loader.from_config(config, dtype=torch.bfloat16).eval()
        architecture = architecture_class(model, CausalModel)(model, EncoderCache())
        check = SelfCheck(architecture, 16)
        cache = KVCache.allocate(spec := check.probe_cache_spec(), check.reserved_pages, 16, RESERVED_SLOTS)
        runner = ModelRunner(architecture, spec, cache, num_slots=2, max_pages=2, vocab_size=100, step_tokens=256)
        logits = check.packed_logits(runner, runner.executor)
    assert (logits.device.type, logits.shape) == ("cuda", (28, 100))

"""The engine on a real card. These need no download but a tokenizer, and no Ray.

Without a card, and with TRITON_INTERPRET=1, they run in miniature on the CPU, as in the bundle's dry run.
"""

import os
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
import transformers as hf

from benchmarks.gpu.fast_paths import describe_fast_paths, missing_adapter_paths, missing_fast_paths
from deployments.engine.cuda.graphs import graph_sizes
from tests.support import checkpoints, pooling
from tests.support.architectures import ARCHITECTURES, qwen2_5_vl, write_text_model, write_vision_model
from tests.support.cards import DEVICE
from tests.support.checkpoints import BASE_TOKENIZER
from tests.support.mixed_adapters import MixedAdapters
from tests.support.oracle import assert_parity, chat_case, picture, reference_model, token_cases, tokens_of, working
from tests.support.pretend_gpu import PretendGpu, pretending
from tests.support.ranks import RankPool, on_pretend_gpu

ON_CARD = DEVICE.type == "cuda"
LENGTHS = (33, 1, 255, 256, 300) if ON_CARD else (17, 1)
SETTINGS = {"compile": True, "cache_mb": 64} | (
    {"max_batch": 8, "step_tokens": 256} if ON_CARD else {"max_batch": 2, "step_tokens": 32, "max_context": 64}
)
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (ON_CARD or os.environ.get("TRITON_INTERPRET")), reason="needs a GPU"),
]


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@contextmanager
def fast_worker(family, source, fuse=False, **settings):
    """Fails unless a batched model has all its fast paths. On the CPU fusing is slow, so it must be asked for."""
    with (
        nullcontext() if ON_CARD else pretending(PretendGpu(fuse)),
        working(family, source, DEVICE.type, **SETTINGS | settings) as worker,
    ):
        if engine := worker.loaded.batched:
            assert not missing_fast_paths(engine, SETTINGS["max_batch"], fused=ON_CARD or fuse)
        yield worker


async def write_small_model(name, root):
    """Returns its family, its folder and prompts for it."""
    torch.manual_seed(0)
    if name == "deepseek":
        checkpoints.deepseek(root)
        return "causal", root / name, token_cases(LENGTHS)
    if name == "qwen3_5":
        checkpoints.qwen3_5(root)
        processor = hf.AutoProcessor.from_pretrained(root / name)
        seen = await chat_case(root / name, processor, "What is this?", [picture(1)])
        return "vision", root / name, [*token_cases(LENGTHS), seen]
    return write_text_model("mt5" if name == "t5" else name, root), root, token_cases(LENGTHS)


async def assert_adapters_match_peft(worker, mixed):
    """They come after the start, as a release adds them. In miniature, the one of all layers runs beside the base."""
    cases = mixed.cases if ON_CARD else [replace(mixed.on_one_prompt[each], new_tokens=3) for each in (7, 0)]
    if ON_CARD:
        await mixed.load_all(worker)
    await assert_parity(worker, mixed.oracle, cases, alone=int(ON_CARD))
    assert not missing_adapter_paths(worker.loaded.batched)


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "deepseek", "t5"])
async def test_the_fast_paths_match_generate(name, tmp_path, record_property):
    family, source, cases = await write_small_model(name, tmp_path)
    with fast_worker(family, source, fuse=name == "llama", dtype="float32") as worker:
        await assert_parity(worker, reference_model(family, source), cases)
        await assert_adapters_match_peft(worker, MixedAdapters(family, source, tmp_path / "adapters", cases[::-1]))
        record_property("in float32 with", describe_fast_paths(worker.loaded.batched))


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name not in ("llama", "mt5")])
async def test_other_architectures_match_generate(name, tmp_path):
    family = write_text_model(name, tmp_path)
    with fast_worker(family, tmp_path, dtype="float32") as worker:
        assert worker.info().engine == ARCHITECTURES[name][1]
        await assert_parity(worker, reference_model(family, tmp_path), token_cases(LENGTHS))


async def test_a_vision_model_matches_generate(tmp_path):
    cases = await write_vision_model(qwen2_5_vl, tmp_path)
    with fast_worker("vision", tmp_path, dtype="float32") as worker:
        assert worker.info().engine == "batched"
        await assert_parity(worker, reference_model("vision", tmp_path), cases)


@pytest.mark.parametrize("model_type", ["bert", "llama"])
@pytest.mark.parametrize("family", ["embedding", "classifier"])
async def test_pooling_models_are_batched_and_match_the_cpu(family, model_type, tmp_path):
    head = "AutoModelForSequenceClassification" if family == "classifier" else None
    source = pooling.write_random(tmp_path, model_type, head=head, tokenizer=BASE_TOKENIZER, **pooling.LAYERS)
    with pooling.pooling_worker(family, source) as worker:
        expected = await pooling.pool(worker, pooling.TEXTS)
    with pooling.pooling_worker(family, source, DEVICE.type, dtype="float32") as worker:
        await pooling.check_in_any_company(worker, pooling.TEXTS, expected)
    with pooling.pooling_worker(family, source, DEVICE.type) as worker:
        assert type(worker.loaded.runner.layout).__name__ == ("Padded" if ON_CARD else "Packed")


@pytest.mark.parametrize("name", ["llama", "mt5"])
async def test_the_default_dtype_has_the_fast_paths_and_repeats_a_seed(name, tmp_path):
    length = max(LENGTHS)
    with fast_worker(write_text_model(name, tmp_path), tmp_path) as worker:
        assert worker.info().compiled == "ready"
        drawn = [
            await tokens_of(worker, [5, 6], max_new_tokens=length, top_p=0.9, seed=1, ignore_eos=True) for _ in "ab"
        ]
    assert len(drawn[0]) == length
    assert drawn[0][:8] == drawn[1][:8]


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two cards")
@pytest.mark.parametrize("name", ["llama", "qwen3_5", "deepseek"])
async def test_two_ranks_match_generate(name, tmp_path, record_property):
    family, source, cases = await write_small_model(name, tmp_path)
    within, mixed = [] if ON_CARD else [on_pretend_gpu], MixedAdapters(family, source, tmp_path / "lora", cases[::-1])
    with (
        closing(RankPool(2, cards=ON_CARD)) as pool,
        pool.working(family, source, 2, within, dtype="float32", **SETTINGS) as worker,
    ):
        assert {"overlap", "triton_attention", "triton_sampler"} <= set(worker.info().fast_paths)
        assert list(worker.info().graph_sizes) == graph_sizes(SETTINGS["max_batch"])
        await assert_parity(worker, reference_model(family, source), cases)
        await assert_parity(worker, mixed.oracle, [replace(mixed.on_one_prompt[each], new_tokens=3) for each in (7, 0)])
        worker.group.refresh()
        assert {"triton_adapters", "adapter_graphs"} <= set(worker.info().fast_paths)
        record_property("on two ranks, with", ", ".join(worker.info().fast_paths))

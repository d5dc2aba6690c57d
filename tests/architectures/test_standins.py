"""Qwen3.5 and DeepSeek, on small checkpoints of the same architecture."""

import numpy as np
import pytest
import torch
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from deployments.architectures.qwen3_5 import GatedDeltaNet
from deployments.architectures.qwen_vision import QwenVision
from deployments.engine.attention.reference import ReferenceAttention
from deployments.protocol import Chat, MediaSource
from tests.support.oracle import (
    Case,
    as_base64,
    assert_parity,
    chat_case,
    events_of,
    expected,
    picture,
    prepare_media,
    reference_model,
    token_cases,
    working,
)
from tests.support.paths import worker_on


async def video_case(source, processor):
    frames = [picture(seed) for seed in range(4)]
    parts = [{"type": "video"}, {"type": "image"}, {"type": "text", "text": "What moves?"}]
    messages = [{"role": "user", "content": parts}]
    inputs = processor(
        text=[processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)],
        images=[picture(7)],
        videos=[np.stack(frames)],
        video_metadata=[VideoMetadata(total_num_frames=4, fps=2, frames_indices=[0, 1, 2, 3])],
        do_sample_frames=False,
        return_tensors="pt",
    )
    sources = [MediaSource("video", tuple(map(as_base64, frames)), fps=2), MediaSource("image", as_base64(picture(7)))]
    return Case(Chat(messages, structured=False), dict(inputs), await prepare_media(source, sources))


@pytest.fixture
async def qwen(standins):
    source = standins / "qwen3_5"
    processor = AutoProcessor.from_pretrained(source)
    cases = [
        await chat_case(source, processor, "What is this?", [picture(1)]),
        *token_cases((1, 2, 17, 40)),
        await chat_case(source, processor, "Compare them.", [picture(2, (200, 120)), picture(1)]),
        await video_case(source, processor),
    ]
    return source, reference_model("vision", source), cases


@pytest.mark.parametrize("pool", [{}, {"cache_mb": 0.05}], ids=["ample", "so small that sequences are preempted"])
async def test_qwen3_5_matches_generate(qwen, pool, on_path):
    source, model, cases = qwen
    async with on_path("vision", source, step_tokens=16, page_size=4, **pool) as worker:
        assert worker.info().engine == "batched"
        await assert_parity(worker, model, cases)


async def test_parity_notices_a_state_that_is_not_kept(qwen, monkeypatch):
    source, model, cases = qwen
    with working("vision", source, step_tokens=16) as worker:
        rule = ReferenceAttention.gated_delta_rule

        def forgetting(backend, layer, *arguments, **options):
            backend.cache.delta_states[layer][backend.inputs.slots] = 0
            return rule(backend, layer, *arguments, **options)

        monkeypatch.setattr(ReferenceAttention, "gated_delta_rule", forgetting)
        with pytest.raises(AssertionError):
            await assert_parity(worker, model, cases[:1])


async def test_parity_notices_positions_that_ignore_the_image(qwen, monkeypatch):
    source, model, cases = qwen
    with working("vision", source) as worker:
        monkeypatch.setattr(
            QwenVision, "_positions", lambda _, chunk: np.tile(np.arange(chunk.start, chunk.stop), (3, 1))
        )
        with pytest.raises(AssertionError):
            await assert_parity(worker, model, cases[:1])


async def test_a_model_whose_state_leaks_is_not_batched(standins, monkeypatch):
    monkeypatch.setattr(GatedDeltaNet, "forward", lambda self, hidden_states, **_: self.layer(hidden_states))
    with working("vision", standins / "qwen3_5") as worker:
        assert worker.info().engine == "generate"


async def test_a_later_turn_resumes_from_a_snapshot(standins, on_path):
    source = standins / "qwen3_5"
    processor = AutoProcessor.from_pretrained(source)
    first = [{"role": "user", "content": "Tell me about the harbour and the ferry. " * 8}]
    second = [*first, {"role": "assistant", "content": "It leaves at dawn."}, {"role": "user", "content": "And then?"}]
    ids = processor.tokenizer.apply_chat_template(second, add_generation_prompt=True)["input_ids"]
    async with on_path("vision", source) as worker:
        opening = (await events_of(worker, Chat(first), max_new_tokens=4))[-1].finish
        events = await events_of(worker, Chat(second), max_new_tokens=12)
        tokens, _ = expected(reference_model("vision", source), Case(ids, {"input_ids": torch.tensor([ids])}), 10**6)
    assert opening.cached_tokens == 0
    assert opening.prompt_tokens - 24 <= events[-1].finish.cached_tokens <= opening.prompt_tokens
    assert [event.token.id for event in events] == tokens


async def test_beam_search_runs_with_media_on_the_batched_model(qwen, on_path):
    source, model, cases = qwen
    async with on_path("vision", source) as worker:
        events = await events_of(worker, cases[-1].prompt, cases[-1].media, num_beams=2, max_new_tokens=6)
    found = model.generate(**cases[-1].inputs, num_beams=2, max_new_tokens=6)
    assert [event.token.id for event in events] == found[0, -6:].tolist()


@pytest.mark.parametrize("trusted", [False, True])
async def test_deepseek_matches_generate_on_the_native_class(standins, trusted, on_path):
    source = standins / "deepseek"
    async with on_path("causal", source, step_tokens=20, trust_remote_code=trusted) as worker:
        assert worker.info().engine == "batched"
        cache = worker.loaded.batched.runner.cache
        assert (cache.keys[0][0, 0].numel(), cache.values) == (40 + 8, {})  # the latent and the rotary part
        model = reference_model("causal", source, trust_remote_code=False)
        await assert_parity(worker, model, token_cases((33, 1, 15, 16, 17, 50)))


@pytest.mark.slow
async def test_qwen3_5_compiles(qwen, two_threads):
    source, model, cases = qwen
    async with worker_on("compiled", "vision", source, step_tokens=16) as worker:
        await assert_parity(worker, model, cases)


@pytest.mark.slow
async def test_deepseek_compiles(standins, two_threads):
    source = standins / "deepseek"
    async with worker_on("compiled", "causal", source, step_tokens=20) as worker:
        await assert_parity(worker, reference_model("causal", source), token_cases((33, 1, 15, 16, 17, 50)))

"""Holds a Worker to transformers' own `generate` in float32: the same tokens, and the same logits within 1e-3."""

import asyncio
import base64
import io
import random
import threading
from contextlib import aclosing, contextmanager, nullcontext
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
import transformers as hf
from PIL import Image

from deployments.config import Limits, ModelSettings, Settings
from deployments.engine.sampling.sampler import Sampler
from deployments.families import FAMILIES
from deployments.media.pipeline import MediaPipeline
from deployments.protocol import AdapterSource, Chat, MediaSource, Request
from deployments.protocol.parameters import Parameters
from deployments.worker.worker import Worker

STORY = "The ferry left the harbour at dawn, and by noon the islands were only a grey line behind it. " * 6


@dataclass
class Case:
    """A prompt as we take it, and as `generate` does."""

    prompt: object
    inputs: dict
    media: list = field(default_factory=list)
    new_tokens: int = 12
    adapter: AdapterSource | None = None  # the oracle is then a PeftModel that has an adapter of this name


@contextmanager
def working(family, source, device="cpu", **settings):
    settings = ModelSettings(family=family, source=str(source), **{"compile": False} | settings)
    worker = Worker("model", settings, Limits(), device)
    try:
        yield worker
    finally:
        worker.close()


async def tuned(worker):
    """Waits until tuning is over, and returns the runner."""
    while worker.info().compiled == "pending":
        await asyncio.sleep(0.05)
    return worker.loaded.batched and worker.loaded.batched.runner


def reference_model(family, source, **options):
    loader = getattr(hf, FAMILIES[family].auto_class)
    return loader.from_pretrained(source, dtype=torch.float32, use_kernels=False, **options).eval()


def token_cases(lengths, seed=0):
    rng = random.Random(seed)
    prompts = [rng.choices(range(100, 900), k=length) for length in lengths]
    return [Case(ids, {"input_ids": torch.tensor([ids])}, new_tokens=8 + 3 * (i % 4)) for i, ids in enumerate(prompts)]


def story_cases(source):
    """Prompts that end before, on and after the edges of a page of 16 and a chunk of 32; some share a prefix."""
    ids = hf.AutoTokenizer.from_pretrained(source)(STORY).input_ids
    prompts = [ids[:33], ids[3:4], ids[1:16], ids[2:18], ids[5:22], ids[:32], ids[:70]]
    return [Case(prompt, {"input_ids": torch.tensor([prompt])}, new_tokens=6 + i) for i, prompt in enumerate(prompts)]


def picture(seed, size=(96, 64)):
    return Image.frombytes("RGB", (4, 3), random.Random(seed).randbytes(36)).resize(size, Image.Resampling.BICUBIC)


def as_base64(image):
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


async def prepare_media(source, sources, **settings):
    pipeline = MediaPipeline(Settings(models={"model": {"family": "vision", "source": str(source), **settings}}))
    try:
        return await pipeline.prepare("model", sources)
    finally:
        await pipeline.close()


async def chat_case(source, processor, /, text, images=(), **settings):
    """`processor` is transformers' own, loaded apart from ours."""
    messages = [{"role": "user", "content": [*({"type": "image"} for _ in images), {"type": "text", "text": text}]}]
    rendered = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    inputs = processor(text=[rendered], return_tensors="pt", **({"images": [list(images)]} if images else {}))
    sources = [MediaSource("image", as_base64(image)) for image in images]
    media = await prepare_media(source, sources, **settings) if images else []
    return Case(Chat(messages, structured=False), dict(inputs), media)


def expected(model, case, vocab_size, **options):
    """The tokens and their logits. Ids that the tokenizer lacks are never chosen, here as in the engine."""
    rows = model.config.get_text_config(decoder=True).vocab_size
    options = {
        "do_sample": False,
        "eos_token_id": None,
        "suppress_tokens": list(range(vocab_size, rows)) or None,
    } | options
    inputs = {"attention_mask": torch.ones_like(case.inputs["input_ids"])} | case.inputs
    with _using_adapter(model, case.adapter), torch.inference_mode():
        output = model.generate(
            **inputs, max_new_tokens=case.new_tokens, return_dict_in_generate=True, output_logits=True, **options
        )
    return output.sequences[0, -len(output.logits) :].tolist(), torch.cat(output.logits)


def _using_adapter(model, adapter):
    if adapter:
        model.set_adapter(adapter.name)
    return model.disable_adapter() if not adapter and hasattr(model, "disable_adapter") else nullcontext()


async def events_of(worker, prompt, media=(), request=None, **parameters):
    asked = Request(prompt, Parameters(**parameters), **request or {})
    return [event async for events in worker.generate(asked, media) for event in events]


async def tokens_of(worker, prompt, media=(), request=None, **parameters):
    return [event.token.id for event in await events_of(worker, prompt, media, request, **parameters)]


@contextmanager
def recorded_logits():
    """Every row of logits that reaches the sampler, by the seed that its request states.

    A sequence that is preempted with a step in flight samples that position again, and the later row counts.
    """
    rows, launch = {}, Sampler.launch

    def record(sampler, logits, plan, *arguments):
        drawn = launch(sampler, logits, plan, *arguments)
        for row, slot, position in zip(logits, plan.slots, plan.positions, strict=True):
            rows.setdefault(sampler._params[slot].stated.seed, [])[position:] = [row.float().cpu().clone()]
        return drawn

    with patch.object(Sampler, "launch", record):
        yield rows


async def assert_parity(worker, model, cases, alone=1, at_once=False):
    """The first cases alone; then all, each arriving once the one before has begun, beside one that is cancelled.

    With `at_once`, all arrive before the same step, so that which of them share a step does not depend on timing.
    """
    answers = [expected(model, case, worker.loaded.decoding.vocab_size) for case in cases]

    async def run(index, seed, begun):
        case = cases[index]
        parameters = Parameters(max_new_tokens=case.new_tokens, do_sample=False, ignore_eos=True, seed=seed)
        tokens = []
        try:
            request = Request(case.prompt, parameters, stream=True, adapter=case.adapter)
            async for events in worker.generate(request, case.media):
                tokens += [event.token.id for event in events]
                begun.set()
        finally:
            begun.set()
        assert tokens == answers[index][0], f"case {index}"
        torch.testing.assert_close(torch.stack(logits[seed]), answers[index][1], atol=1e-3, rtol=0)

    async def cancelled(after):
        parameters = Parameters(max_new_tokens=24, ignore_eos=True, seed=10**6)
        async with aclosing(worker.generate(Request(cases[0].prompt, parameters, stream=True), cases[0].media)) as it:
            await anext(it)
            await after.wait()

    with getattr(worker, "recorded_logits", recorded_logits)() as logits:  # ranks record in their own process
        for index in range(alone):
            await run(index, 1000 + index, asyncio.Event())
        begun = [asyncio.Event() for _ in cases]
        tasks = [asyncio.create_task(cancelled(begun[0]))]
        with _held_back(worker.core) if at_once else nullcontext() as arrivals:
            if at_once:
                await asyncio.wait_for(arrivals.acquire(), 60)
            for index in range(len(cases)):
                tasks.append(asyncio.create_task(run(index, index, begun[index])))
                if at_once:
                    await asyncio.wait_for(arrivals.acquire(), 60)
                elif index % 2:  # they come in pairs, so that prompts share a step with each other and with decoding
                    await begun[index - 1].wait()
        await asyncio.gather(*tasks)
    await assert_idle(worker)


@contextmanager
def _held_back(core):
    """The engine takes no step meanwhile. Yields a semaphore that counts the requests that have reached it."""
    arrivals, may_step, add = asyncio.Semaphore(0), threading.Event(), core.add

    def counted(*arguments):
        add(*arguments)
        arrivals.release()

    core.call(may_step.wait)
    try:
        with patch.object(core, "add", counted):
            yield arrivals
    finally:
        may_step.set()


async def assert_idle(worker):
    async with asyncio.timeout(30):
        while worker.core.num_unfinished:
            await asyncio.sleep(0.01)
    await asyncio.wrap_future(worker.core.call(lambda: None))
    assert worker.load().pages_used == 0

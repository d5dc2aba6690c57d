"""How texts are gathered, what a failure costs, and that the self-check notices a wrong path."""

import asyncio
import logging
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deployments.engine.failures import Unbatchable
from deployments.engine.pooling import attention, kernels, layouts, runner
from deployments.engine.pooling.scheduler import Job, PoolingScheduler
from deployments.protocol import TokenizedText
from deployments.protocol.errors import GenerationFailed, Overloaded, Unavailable
from tests.support.checkpoints import BASE_TOKENIZER
from tests.support.pooling import LAYERS, PAIRS, TEXTS, check_in_any_company, pool, pooling_worker, write_random


def texts(*lengths):
    return [TokenizedText([1] * length) for length in lengths]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_random(tmp_path_factory.mktemp("bert"), "bert", **LAYERS)


@pytest.fixture
def worker(bert):
    with pooling_worker("embedding", bert, step_tokens=64, max_batch=4, max_queue=8) as worker:
        yield worker


def before_each_call(worker, function):
    """Gives it the token ids of each call of the model."""

    def hook(_model, _args, kwargs):
        function(kwargs["input_ids"])

    worker.loaded.model.register_forward_pre_hook(hook, with_kwargs=True)


@given(st.lists(st.lists(st.integers(1, 150), min_size=1, max_size=8), max_size=8), st.integers(1, 4))
def test_every_text_is_scheduled_once_and_within_the_budget(requests, max_requests):
    scheduler, jobs = PoolingScheduler(100, max_requests), [Job(texts(*lengths)) for lengths in requests]
    for job in jobs:
        scheduler.add(job)
    seen = []
    while step := scheduler.schedule():
        assert len(step) == 1 or sum(len(job.texts[row]) for job, row in step) <= 100
        assert len({job for job, _ in step}) <= max_requests
        seen += [(jobs.index(job), row) for job, row in step]
    assert sorted(seen) == [(index, row) for index, lengths in enumerate(requests) for row in range(len(lengths))]


@pytest.mark.parametrize("length", [10, 500])
def test_a_newcomer_does_not_wait_for_a_long_list(length):
    scheduler = PoolingScheduler(100, 32)
    scheduler.add(Job(texts(*[30] * 1000)))
    scheduler.schedule()
    scheduler.add(newcomer := Job(texts(length)))
    assert (newcomer, 0) in scheduler.schedule() + scheduler.schedule()


@given(lengths=st.lists(st.integers(1, 200), min_size=1, max_size=30))
def test_padded_groups_add_little(lengths):
    layout = layouts.Padded.__new__(layouts.Padded)
    layout._most_padding = 48
    groups = layout.groups(texts(*lengths))
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for sizes in ([lengths[index] for index in group] for group in groups):
        assert max(sizes) * len(sizes) - sum(sizes) <= 48


async def test_concurrent_requests_share_a_step_without_padding(worker):
    calls, release = [], threading.Event()
    before_each_call(worker, lambda ids: (release.wait(60), calls.append(tuple(ids.shape))))
    requests = [asyncio.create_task(pool(worker, ["one two three"]))]
    while not worker.load().running:
        await asyncio.sleep(0.001)
    requests += [asyncio.create_task(pool(worker, ["word " * count])) for count in range(11)]
    while worker.load().waiting < 11:
        await asyncio.sleep(0.001)
    with pytest.raises(Overloaded, match="max_queue"):
        await pool(worker, ["one too many"])
    requests.pop().cancel()
    release.set()
    await asyncio.gather(*requests)
    assert calls == [(1, 5), (1, 2 + 3 + 4 + 5), (1, 6 + 7 + 8 + 9), (1, 10 + 11)]
    assert (worker.load().waiting, worker.load().running) == (0, 0)


async def test_a_text_that_fails_harms_no_other_request(worker):
    expected = await pool(worker, TEXTS)
    before_each_call(worker, lambda ids: 1 / 0 if (ids == 9947).any() else None)
    with torch.no_grad():
        worker.loaded.model.get_input_embeddings().weight[16660] = torch.nan
    asked = [TEXTS, ["fine", [101, 9947, 102]], [[101, 16660, 102]], TEXTS[:1]]
    first, failed, overflowed, last = await asyncio.gather(*(pool(worker, x) for x in asked), return_exceptions=True)
    np.testing.assert_allclose(np.concatenate([first, last]), [*expected, expected[0]], atol=1e-4)
    assert (type(failed), failed.param, type(overflowed)) == (GenerationFailed, "inputs.1", GenerationFailed)
    assert "not finite" in overflowed.message


async def test_a_spoilt_device_fails_the_health_check(worker, monkeypatch):
    before_each_call(worker, lambda _: 1 / 0)
    monkeypatch.setattr(runner, "check_devices", lambda _: 1 / 0)
    with pytest.raises(Unavailable):
        await pool(worker, ["a", "b"])
    with pytest.raises(Unavailable, match="has stopped"):
        worker.check_health()


@pytest.mark.parametrize(
    ("target", "name", "fault"),
    [
        (attention.PackedAttention, "__init__", lambda self, lengths: setattr(self, "_lengths", [lengths.sum()])),
        (layouts.Packed, "_positions", lambda _, text: np.arange(len(text)) + 1),
    ],
    ids=["texts see each other", "wrong positions"],
)
def test_the_self_check_refuses_a_wrong_packing(bert, monkeypatch, caplog, target, name, fault):
    monkeypatch.setattr(target, name, fault)
    with caplog.at_level(logging.INFO, "deployments"), pooling_worker("embedding", bert) as worker:
        assert type(worker.loaded.runner.layout) is layouts.Padded
    assert "serving without packing: its results differ from transformers'" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "options", "layout"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}, layouts.Padded),
        ("convbert", {"embedding_size": 32}, layouts.Alone),
    ],
)
def test_a_leak_that_is_smaller_than_the_rounding_is_found(model_type, options, layout, tmp_path):
    source = write_random(tmp_path, model_type, **LAYERS | {"initializer_range": 0.05} | options)
    with pooling_worker("embedding", source, dtype="bfloat16") as worker:
        assert type(worker.loaded.runner.layout) is layout


async def test_kernels_that_give_other_results_are_taken_out_again(worker, cpu_kernels, monkeypatch):
    expected, pack = await pool(worker, TEXTS), kernels.pack_module
    monkeypatch.setattr(
        kernels, "pack_module", lambda *args: (pack(*args), args[0].get_submodule(args[1]).stored.neg_())
    )
    with pytest.raises(Unbatchable, match="differ"):
        worker.loaded.runner.adopt_kernels()
    np.testing.assert_array_equal(await pool(worker, TEXTS), expected)
    assert worker.info().fast_paths == ("packed_texts",)


@pytest.mark.parametrize("family", ["embedding", "classifier"])
@pytest.mark.parametrize("options", [{"model_type": "bert"}, {"model_type": "llama", "tokenizer": BASE_TOKENIZER}])
async def test_the_padding_that_a_gpu_uses(family, options, tmp_path):
    head = "AutoModelForSequenceClassification" if family == "classifier" else None
    with pooling_worker(family, write_random(tmp_path, head=head, **options, **LAYERS)) as worker:
        inputs, model = [*TEXTS, *PAIRS] if head else TEXTS, worker.loaded.model
        worker.loaded.runner.layout = layouts.Alone(model)
        expected = await pool(worker, inputs)
        worker.loaded.runner.layout = layouts.Padded(model, runner._MOST_PADDING["cuda"])
        await check_in_any_company(worker, inputs, expected)

"""Starts from the cache of packed weights, and all that can happen to that cache."""

import asyncio
import errno
import functools
import os
import shutil
import threading
from contextlib import asynccontextmanager
from dataclasses import replace
from unittest.mock import patch

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from deployments.config import ModelSettings
from deployments.engine.cpu import disk_cache, setup
from deployments.engine.cpu.builds import Builder, BuildFailed
from deployments.engine.cpu.kernels import build_kernels
from deployments.engine.cpu.packing import named_tensors
from deployments.protocol import AdapterSource
from deployments.worker import loader, model_text
from tests.support.adapters import peft_model, write_adapter
from tests.support.architectures import write_text_model
from tests.support.checkpoints import BASE_TOKENIZER
from tests.support.oracle import assert_parity, reference_model, token_cases, tokens_of, tuned, working
from tests.support.paths import worker_on

pytestmark = pytest.mark.usefixtures("two_threads")
CASES = [replace(case, new_tokens=4) for case in token_cases((5, 20))]


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """One that holds only the kernels."""
    folder = tmp_path_factory.mktemp("cache")
    shutil.copy(build_kernels(Builder(threading.Event())), folder)
    monkeypatch.setattr(disk_cache, "folder", lambda: folder)
    return folder


@pytest.fixture(scope="module", autouse=True)
def one_tokenizer():
    """The text models all have the same one, and reading it would take most of each start."""
    tokenizer = model_text.load_tokenizer(ModelSettings(family="causal", source=BASE_TOKENIZER))
    with patch.multiple(
        model_text, load_tokenizer=lambda _: tokenizer, TextCodec=functools.cache(model_text.TextCodec)
    ):
        yield


@asynccontextmanager
async def start(source, family="causal", *, cached, **settings):
    with patch.object(loader, "load_model", wraps=loader.load_model) as read:
        async with worker_on("kernels", family, source, **settings) as worker:
            assert read.called != cached
            yield worker


async def fill(source, family="causal", **settings):
    async with start(source, family, cached=False, **settings):
        pass


def change_weights(folder, change):
    """Keeps the file's time, as `cp -p` or an archive would."""
    before = (file := folder / "model.safetensors").stat()
    save_file({name: change(each).clone() for name, each in load_file(file).items()}, file, {"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def files_holding(tensors):
    """The paths of the files that the tensors are mapped from."""
    maps = psutil.Process().memory_maps(grouped=False)
    spans = [(range(*(int(edge, 16) for edge in each.addr.split("-"))), each.path) for each in maps]
    return {next(path for span, path in spans if tensor.data_ptr() in span) for tensor in tensors}


@pytest.mark.parametrize("name", ["gpt2", "gemma3", "gpt-oss", "deepseek-v3", "qwen3.5-moe", "mt5"])
async def test_a_restart_reads_no_checkpoint_and_matches_generate(name, tmp_path):
    """test_cpu_tuning.py restarts a vision model."""
    family = write_text_model(name, tmp_path)
    async with start(tmp_path, family, cached=False) as worker:
        first = named_tensors(worker.loaded.model)
    async with start(tmp_path, family, cached=True) as worker:
        await assert_parity(worker, reference_model(family, tmp_path), CASES)
        again = named_tensors(worker.loaded.model)
    assert list(again) == list(first)  # a compiled step takes them in this order
    torch.testing.assert_close(again, first, rtol=0, atol=0)


async def test_adapters_and_beam_search_work_on_cached_weights(tmp_path):
    write_text_model("deepseek-v3", base := tmp_path / "base")
    layers = {"target_modules": ["embed_tokens", "kv_b_proj", "lm_head"]}
    bare = {"target_parameters": ["gate.weight", "experts.gate_up_proj"]}
    adapter = write_adapter("causal", base, tmp_path / "adapter", seed=0, **layers, **bare)
    case = replace(CASES[1], adapter=AdapterSource("default", str(adapter)))
    await fill(base)
    async with start(base, cached=True) as worker:
        await assert_parity(worker, peft_model("causal", base, adapter), [case])
        options = {"num_beams": 2, "max_new_tokens": 5, "min_new_tokens": 5}
        found = reference_model("causal", base).generate(**CASES[0].inputs, **options)
        assert await tokens_of(worker, CASES[0].prompt, **options) == found[0, -5:].tolist()


async def test_replicas_that_start_together_map_one_file_in_16_bits_and_outlive_it(llama, tmp_path, cache):
    shutil.copytree(llama, source := tmp_path / "model")
    change_weights(source, torch.Tensor.bfloat16)
    with (
        patch.object(setup, "build_step", side_effect=BuildFailed("left out of this test")),
        disk_cache.writers_lock("weights.pt") as lock,  # so that both have read the checkpoint before either saves
        working("causal", source, compile=True) as first,
        working("causal", source, compile=True) as second,
    ):
        lock.release()
        await asyncio.gather(tuned(first), tuned(second))
        [entry] = cache.glob("*-weights.pt")
        tensors = [each for worker in (first, second) for each in named_tensors(worker.loaded.model).values()]
        assert files_holding(tensors) == {str(entry)}
        assert {each.dtype for each in tensors if each.ndim > 1} == {torch.bfloat16}
        shutil.rmtree(cache)
        await assert_parity(second, reference_model("causal", source), CASES)


async def test_changed_weights_are_read_again(llama, tmp_path):
    shutil.copytree(llama, source := tmp_path / "model")
    await fill(source)
    change_weights(source, lambda weight: weight.flip(0))
    async with start(source, cached=False) as worker:
        await assert_parity(worker, reference_model("causal", source), CASES)


async def test_weights_that_change_during_the_start_are_not_cached(llama, tmp_path, cache, monkeypatch, caplog):
    shutil.copytree(llama, source := tmp_path / "model")
    monkeypatch.setattr(setup, "return_memory", (source / "model.safetensors").touch)
    await fill(source)
    assert "files have changed" in caplog.text
    assert not list(cache.glob("*-weights.pt"))


async def test_a_merged_adapter_and_int8_have_entries_of_their_own(llama, tmp_path):
    await fill(llama)
    await fill(write_adapter("causal", llama, tmp_path, seed=0))
    await fill(write_adapter("causal", llama, tmp_path, seed=1))
    async with start(tmp_path, cached=True) as worker:
        await assert_parity(worker, peft_model("causal", llama, tmp_path).merge_and_unload(), CASES)
    replies = []
    for cached in (False, True):
        async with start(llama, cached=cached, quantize="int8") as worker:
            replies.append(worker.loaded.model(**CASES[1].inputs).logits)
    assert torch.equal(*replies)
    with working("causal", llama, compile=True, dtype="bfloat16") as worker:
        assert worker.info().dtype == "bfloat16"


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: data[:50_000] + b"dent" + data[50_004:]])
async def test_a_damaged_entry_is_replaced(llama, reference, cache, damage, caplog):
    await fill(llama)
    [entry] = cache.glob("*-weights.pt")
    damaged = damage(entry.read_bytes())
    entry.unlink()
    entry.write_bytes(damaged)
    await fill(llama)
    assert "damaged" in caplog.text
    async with start(llama, cached=True) as worker:
        await assert_parity(worker, reference, CASES)


async def test_a_disk_that_fills_up_is_left_as_it_was(llama, reference, cache, monkeypatch, caplog):
    def write_part(_, target):
        target.write_bytes(b"part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(torch, "save", write_part)
    async with start(llama, cached=False) as worker:
        await assert_parity(worker, reference, CASES)
    assert "No space left" in caplog.text
    assert {path.suffix for path in cache.iterdir()} <= {".so", ".lock"}


async def test_a_read_only_cache_gives_what_it_has(llama, reference, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    await fill(llama)
    monkeypatch.setattr(disk_cache, "writers_lock", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    async with start(llama, cached=True) as worker:
        await assert_parity(worker, reference, CASES)
    await fill(llama, quantize="int8")
    assert "Read-only file system" in caplog.text


def test_the_least_recently_used_entries_make_room(tmp_path, monkeypatch):
    def use(content):
        return Builder(threading.Event()).cached("step.pt2", content, lambda target: target.write_bytes(content * 100))

    monkeypatch.setattr(disk_cache, "folder", lambda: tmp_path)
    monkeypatch.setattr(disk_cache, "limit_bytes", lambda: 350)
    (tmp_path / "step.pt2.work1").mkdir()
    for number, content in enumerate((b"a", b"b", b"c")):
        os.utime(use(content), (0, number))
    use(b"a")
    use(b"d")
    assert {path.read_bytes()[:1] for path in tmp_path.iterdir() if path.suffix != ".lock"} == {b"a", b"c", b"d"}
    with pytest.raises(OSError, match="MODELYARD_CACHE_GB allows"):
        disk_cache.make_room(400)
    assert len(list(tmp_path.glob("*.pt2"))) == 3


def test_a_large_entry_that_must_go_takes_no_older_small_one_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "folder", lambda: tmp_path)
    monkeypatch.setattr(disk_cache, "limit_bytes", lambda: 350)
    for number, (name, size) in enumerate({"kernels.so": 10, "weights.pt": 200}.items()):
        os.utime(disk_cache.add("a", name, lambda target, size=size: target.write_bytes(bytes(size))), (0, number))
    disk_cache.make_room(200)
    assert [path.name.rpartition("-")[2] for path in tmp_path.iterdir()] == ["kernels.so"]


@pytest.mark.parametrize("stated", ["ten", "0", "nan"])
def test_a_limit_that_is_no_size_is_refused(stated, monkeypatch):
    monkeypatch.setenv("MODELYARD_CACHE_GB", stated)
    with pytest.raises(ValueError, match="MODELYARD_CACHE_GB must be a number"):
        disk_cache.limit_bytes()

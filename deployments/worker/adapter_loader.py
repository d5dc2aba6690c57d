"""Brings an adapter from its files into a running engine, while the engine goes on stepping."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from deployments.config import MEGABYTE
from deployments.engine.core import EngineCore
from deployments.engine.lora.adapter import Adapter
from deployments.loading.failures import explaining
from deployments.loading.heap import return_memory
from deployments.loading.lora.layers import LayerRef, LoraUpdate, device_of
from deployments.loading.lora.reader import fetch_adapter, lora_bytes, read_adapter_text, read_lora
from deployments.protocol import AdapterInfo, AdapterSource
from deployments.text.codec import TextCodec
from deployments.worker.decoding import DecodingDefaults, checkpoint_parameters
from deployments.worker.loader import LoadedModel

Result = TypeVar("Result")


@dataclass(frozen=True)
class ReadAdapter:
    """In the host's memory."""

    updates: dict[LayerRef, LoraUpdate]
    codec: TextCodec
    decoding: DecodingDefaults

    @property
    def nbytes(self) -> int:
        return sum(update.nbytes for update in self.updates.values())


@dataclass(frozen=True)
class LoadedAdapter:
    adapter: Adapter
    model: LoadedModel  # as the adapter's requests see it
    info: AdapterInfo
    nbytes: int


class AdapterLoader:
    """Its steps raise LoadFailed if the adapter is at fault."""

    def __init__(self, base: LoadedModel, core: EngineCore) -> None:
        self._base = base
        self._core = core

    async def fetch(self, source: AdapterSource) -> tuple[Path, int]:
        """Its folder, and the least that it can take. A GPU may hold it in half the bits of its file."""
        folder = await on_own_thread(partial(fetch_adapter, source))
        size = await on_own_thread(partial(lora_bytes, folder))
        return folder, size // 2 if self._base.on_gpu else size

    async def read(self, folder: Path) -> ReadAdapter:
        return await on_own_thread(partial(self._read, folder))

    async def install(self, read: ReadAdapter) -> LoadedAdapter:
        base, codec = self._base, read.codec
        adapter, is_batched = await self._prepare(read.updates)
        await self._between_steps(partial(base.engine.add_adapter, adapter))
        info = AdapterInfo(
            "ready",
            engine="batched" if is_batched else "generate",
            megabytes=read.nbytes / MEGABYTE,
            defaults=read.decoding.effective_defaults,
            has_chat_template=codec.has_chat_template,
            calls_tools=codec.calls_tools,
            thinks=codec.thinks,
        )
        model = replace(base, codec=codec, decoding=read.decoding, adapter=adapter.id)
        return LoadedAdapter(adapter, model, info, read.nbytes)

    def uninstall(self, loaded: LoadedAdapter) -> None:
        """The engine handles its messages in order, so it has dropped the adapter's sequences by then."""
        self._core.call(partial(self._base.engine.remove_adapter, loaded.adapter))
        # Later, when the last reference to the weights is gone. Each loading thread may have had a heap of its own.
        loop = asyncio.get_running_loop()
        loop.call_later(1, loop.run_in_executor, None, return_memory)

    async def _prepare(self, updates: dict[LayerRef, LoraUpdate]) -> tuple[Adapter, bool]:
        """The adapter as the engine takes it, and whether its sequences can share steps with others."""
        batched = self._base.batched
        if batched:
            while await self._between_steps(batched.prepare_for_adapters):
                pass
        return Adapter(await on_own_thread(partial(on_devices, updates))), bool(batched and batched.adapter_check)

    def _read(self, folder: Path) -> ReadAdapter:
        base, decoding = self._base, self._base.decoding
        updates, text = read_lora(folder, base.lora_base), read_adapter_text(folder, base.lora_base)
        if base.on_gpu:  # the CPU's kernel reads the file's own dtype, which is often the smaller
            dtype = base.model.dtype
            updates = {ref: each.to(dtype) for ref, each in updates.items()}
            if not all(each.down.isfinite().all() and each.up.isfinite().all() for each in updates.values()):
                raise OverflowError(f"its weights are too large for {dtype}")
        if base.batched:
            updates |= base.batched.runner.architecture.derive_updates(updates)
        eos_ids = decoding.eos_ids | {token for token in text.eos_ids if 0 <= token < decoding.vocab_size}
        checkpoint = decoding.checkpoint if text.generation is None else checkpoint_parameters(text.generation)
        decoding = replace(decoding, eos_ids=eos_ids, checkpoint=checkpoint)
        return ReadAdapter(updates, base.codec.for_adapter(text, eos_ids), decoding)

    async def _between_steps(self, function: Callable[[], Result]) -> Result:
        self._core.check_alive()
        return await asyncio.wrap_future(self._core.call(function))


def on_devices(updates: dict[LayerRef, LoraUpdate]) -> dict[LayerRef, LoraUpdate]:
    return {ref: update.to(device_of(ref.layer)) for ref, update in updates.items()}


async def on_own_thread(work: Callable[[], Result]) -> Result:
    """In asyncio's pool, downloads would hold up the tokenizing of prompts.

    The thread then ends, because one that has run torch keeps OpenMP threads, which slow the engine's.
    """

    def run() -> Result:
        with torch.no_grad(), explaining("the adapter"):
            return work()

    thread = ThreadPoolExecutor(1, "adapter")
    future = thread.submit(run)
    thread.shutdown(wait=False)
    return await asyncio.wrap_future(future)

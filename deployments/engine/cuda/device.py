"""What the engine asks of CUDA besides tensors and kernels: memory figures, and graphs."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from deployments.loading.gpu_memory import card_bytes
from deployments.protocol.status import FastPath

Replay = Callable[[], None]


def gpu_for(device: str, share: float) -> "Gpu | None":
    """None on the CPU."""
    if device == "cpu":
        return None
    torch.backends.cuda.enable_cudnn_sdp(False)  # on Hopper it comes first, and plans anew for every shape
    return Gpu(share)


class Gpu:
    """A replica's share of its card, or its cards."""

    fuses = True  # whether torch.compile is worth its time here

    def __init__(self, share: float) -> None:
        self._share = share
        self._capturing: tuple[torch.cuda.Stream, Any] | None = None  # the stream and the memory pool of all graphs
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def spare_bytes(self, device: torch.device) -> int:
        """What the replica may still allocate there."""
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
        return min(card_bytes(device.index or 0, self._share) - torch.cuda.memory_reserved(device), free)

    def peak_bytes(self, run: Callable[[], object], devices: Iterable[torch.device]) -> dict[torch.device, int]:
        """The most that `run` holds at any moment, on each device."""
        before = {device: torch.cuda.memory_allocated(device) for device in devices}
        for device in before:
            torch.cuda.reset_peak_memory_stats(device)
        run()
        return {device: torch.cuda.max_memory_allocated(device) - held for device, held in before.items()}

    def begin_graphs(self, fast_paths: list[FastPath]) -> None:
        """Called once the kernels are chosen. Only the card of a rank has anything to do then."""

    def capture(self, run: Callable[[], None]) -> Replay:
        """Runs it once, and then records it as a CUDA graph. All graphs share their memory, so none may keep any."""
        # A capture that fails may leave its stream and its pool unusable, so they are kept only after a success.
        stream, pool = self._capturing or (torch.cuda.Stream(), torch.cuda.graph_pool_handle())
        self._capturing = None
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(stream):
                run()  # compiles kernels and sets up cuBLAS for this stream, neither of which a capture allows
                with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                    run()
        finally:
            torch.cuda.synchronize()
        self._capturing = stream, pool
        return partial(_replay, graph, self._graphs)


def _replay(graph: torch.cuda.CUDAGraph, kept_alive: list[torch.cuda.CUDAGraph]) -> None:
    """Destroying a graph, even one that failed, frees the cuBLAS workspace that the other graphs still point to."""
    graph.replay()

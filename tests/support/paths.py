"""Workers on each of the CPU's paths: plain PyTorch, our kernels called from Python, and the compiled step."""

from contextlib import asynccontextmanager, nullcontext
from unittest.mock import patch

from deployments.engine.attention.native import NativeAttention
from deployments.engine.cpu import setup
from deployments.engine.cpu.builds import BuildFailed
from deployments.engine.cpu.packing import packable_names
from tests.support.oracle import tuned, working


@asynccontextmanager
async def worker_on(path, family, source, **settings):
    """Fails unless a batched model really is on that path."""
    no_compiler = patch.object(setup, "build_step", side_effect=BuildFailed("left out of this test"))
    with (
        no_compiler if path == "kernels" else nullcontext(),
        working(family, source, compile=path != "plain", **settings) as worker,
    ):
        if (runner := await tuned(worker)) and path != "plain":
            assert runner.executor.backend is NativeAttention
            assert not packable_names(runner.architecture.model)
            assert worker.info().compiled == ("ready" if path == "compiled" else "off")
        yield worker

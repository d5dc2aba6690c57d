"""Brings in the attention kernel and then the graphs."""

from deployments.engine.attention.flash import FlashAttention
from deployments.engine.attention.reference import PaddedAttention
from deployments.engine.cuda.graphs import GraphExecutor
from deployments.engine.executor import EagerExecutor
from deployments.engine.tuner import Tuner


def tune_for_gpu(tuner: Tuner) -> bool:
    runner = tuner.runner
    backend = FlashAttention if tuner.adopt_backend(FlashAttention) else PaddedAttention
    eager = EagerExecutor(runner.architecture, runner.cache, backend)
    if reason := GraphExecutor.unsupported(eager):
        tuner.warn(f"serving without CUDA graphs: {reason}")
        return False
    graphs = GraphExecutor(eager)
    return tuner.adopt("CUDA graphs", graphs) and not graphs.failed

"""Brings in the attention kernel and then the graphs."""

from deployments.engine.attention.flash import DeviceAttention, FlashAttention
from deployments.engine.cuda.graphs import Graphs
from deployments.engine.tuner import Tuner


def tune_for_gpu(tuner: Tuner) -> bool:
    runner = tuner.runner
    if runner.latent:
        return False
    flash = tuner.adopt("the paged attention kernel", attention=FlashAttention)
    if not runner.traceable or len({parameter.device for parameter in runner.model.parameters()}) > 1:
        return False
    graphs = Graphs(runner)
    attention = FlashAttention if flash else DeviceAttention
    return tuner.adopt("CUDA graphs", attention=attention, execute=graphs) and not graphs.failed

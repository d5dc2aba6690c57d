"""The most tokens a second that this machine's arithmetic and memory would allow."""

import threading
import timeit
from dataclasses import dataclass

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.client import Run
from deployments.engine.cpu.builds import Builder
from deployments.engine.cpu.kernels import build_kernels, load_kernels
from deployments.engine.cpu.linear import pack


@dataclass(frozen=True)
class Ceiling:
    flops: float
    bytes_a_second: float

    @classmethod
    @torch.no_grad()
    def measure(cls) -> "Ceiling":
        """The best that either torch's matrix product or ours reaches."""
        load_kernels(build_kernels(Builder(threading.Event())))

        def seconds(rows: int, depth: int, features: int) -> float:
            layer, inputs = torch.nn.Linear(depth, features), torch.randn(rows, depth)
            timers = [timeit.Timer(lambda each=each: each(inputs)) for each in (layer, pack(layer))]
            return min(min(timer.repeat(20, 1)) for timer in timers)

        return cls(2 * 960 * 768 * 2048 / seconds(960, 768, 2048), 4 * 1024 * 2**17 / seconds(1, 1024, 2**17))

    def share(self, source: str, run: Run, clients: int) -> float:
        """For a causal model in 16 bits. It counts the linear layers alone, and lets the two costs overlap fully."""
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source))
        head = model.get_output_embeddings().weight.numel()
        body = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear)) - head
        new = sum(reply.tokens for reply in run.replies)
        prompts = sum(reply.prompt_tokens - reply.cached_tokens for reply in run.replies)
        arithmetic = 2 * (body * (prompts + new) + head * new) / self.flops
        memory = new / clients * 2 * (body + head) / self.bytes_a_second
        return max(arithmetic, memory) / run.seconds

"""The native kernels against plain PyTorch, on random shapes."""

import random
import threading

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from deployments.engine.attention.native import NativeAttention
from deployments.engine.cpu.builds import Builder
from deployments.engine.cpu.kernels import build_kernels, load_kernels
from deployments.engine.cpu.linear import pack
from deployments.loading.quantization import Int8Linear
from tests.support.steps import assert_attends_as_plain


@pytest.fixture(autouse=True)
def kernels():
    load_kernels(build_kernels(Builder(threading.Event())))
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8])
def test_linear_layers_keep_their_results_in_the_narrowest_exact_type(dtype):
    rng = random.Random(0)
    for _ in range(30):
        layer = torch.nn.Linear(rng.choice([7, 64, 333, 3000]), rng.choice([3, 16, 64, 97, 200]), rng.random() < 0.5)
        if dtype == torch.int8:
            layer = Int8Linear(layer)
        else:
            layer.weight.copy_(layer.weight.to(dtype))
        packed = pack(layer)
        inputs = torch.randn(rng.choice([0, 1, 2, 3, 7, 16, 130]), 2, layer.in_features)[:, 0]
        assert packed.stored.dtype == dtype
        torch.testing.assert_close(packed(inputs), layer(inputs), atol=2e-5, rtol=0)
        assert torch.equal(packed.weight + 0, layer.weight + 0)


def test_a_row_does_not_depend_on_its_neighbours():
    packed, inputs = pack(Conv1D(100, 300)), torch.randn(50, 300)
    assert torch.equal(packed(inputs), torch.stack([packed(row) for row in inputs]))


@pytest.mark.parametrize("seed", range(40))
def test_attention_matches_the_plain_one(seed):
    assert_attends_as_plain(NativeAttention, seed, page_sizes=(1, 5, 16, 256))

"""The native kernels against plain PyTorch, on random shapes."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from deployments.engine.attention.native import NativeAttention
from deployments.engine.cpu.linear import PackedLinearGelu, pack, pack_groups
from deployments.engine.sampling.truncation import weighted_quantile
from deployments.loading.quantized.layers import Int8Linear
from tests.support.attention import Layer, Step
from tests.support.steps import assert_attends_as_plain, assert_attends_to_latents_as_plain, assert_recurs_as_plain

LAYERS = [
    Layer(6, 2, 40, 40),
    Layer(2, 2, 64, 64, distances=20),
    Layer(4, 1, 64, 32, window=70, softcap=2.0, sinks=True),
    Layer(5, 1, 1024, 1024),
]

pytestmark = pytest.mark.usefixtures("cpu_kernels")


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
    packed, inputs = pack(Conv1D(100, 300)), torch.randn(401, 300)  # so many rows are divided among the threads
    alone = torch.stack([packed(row) for row in inputs])
    assert torch.equal(packed(inputs), alone)
    assert torch.equal(packed(inputs[:50]), alone[:50])


@pytest.mark.parametrize("rows", [1, 9, 500])
def test_a_layer_with_its_gelu(rows):
    packed, inputs = pack(torch.nn.Linear(40, 101)), torch.randn(rows, 40) * torch.logspace(1.5, -2, rows)[:, None]
    expected = torch.nn.functional.gelu(packed(inputs).double()).float()
    torch.testing.assert_close(PackedLinearGelu(packed)(inputs), expected, atol=5e-7, rtol=5e-7)


def test_the_gelu_that_tanh_defines():
    inputs = torch.randn(333, 2, 101)[:, 0] * torch.logspace(2, -2, 333)[:, None]
    expected = torch.nn.functional.gelu(inputs.double(), approximate="tanh").float()
    torch.testing.assert_close(torch.ops.modelyard.gelu_tanh(inputs), expected, atol=5e-7, rtol=5e-7)


@pytest.mark.parametrize("seed", range(40))
def test_attention_matches_the_plain_one(seed):
    assert_attends_as_plain(NativeAttention, seed, page_sizes=(1, 5, 16, 256))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_tokens_attention_does_not_depend_on_its_chunk(layer):
    """To the last bit, so that neither speculation nor preemption changes a text."""
    step = Step(layer, [(50, 150)])
    whole, inputs = step.run(NativeAttention), step.inputs
    step.assert_close(whole, step.by_definition())
    for start, stop in (0, 1), (13, 14), (12, 17), (14, 15), (70, 79), (149, 150), (31, 140):
        part = replace(
            inputs, query_starts=torch.tensor([0, stop - start]).int(), seq_lens=torch.tensor([50 + stop]).int()
        )
        new = (each[start:stop] for each in (step.queries, step.keys, step.values))
        assert torch.equal(NativeAttention(step.cache, part).self_attention(0, *new, step.options), whole[start:stop])


@pytest.mark.parametrize("page_size", [5, 16, 100])
@pytest.mark.parametrize("layer", LAYERS)
def test_sequences_that_share_a_prefix_get_what_each_would_alone(layer, page_size):
    shared = [300, 300, 300, 210, 0, 300, 70, 300, 130, 300, 300, 300]  # tokens, with the first sequence
    step = Step(layer, [(310 + 7 * index, 1 + index % 3 // 2) for index in range(len(shared))], page_size)
    inputs, tables = step.inputs, step.inputs.block_tables
    for table, tokens in zip(tables, shared, strict=True):
        table[: tokens // page_size] = tables[0, : tokens // page_size]
    together = step.run(NativeAttention)
    step.assert_close(together, step.by_definition())
    for index, (start, stop) in enumerate(pairwise(inputs.query_starts)):
        own = {"seq_lens": inputs.seq_lens[index, None], "block_tables": tables[index, None]}
        alone = NativeAttention(step.cache, replace(inputs, query_starts=torch.tensor([0, stop - start]).int(), **own))
        new = (each[start:stop] for each in (step.queries, step.keys, step.values))
        assert torch.equal(alone.self_attention(0, *new, step.options), together[start:stop])


@pytest.mark.parametrize("seed", range(15))
def test_latent_attention_matches_the_plain_one(seed):
    assert_attends_to_latents_as_plain(NativeAttention, seed)


@pytest.mark.parametrize("seed", range(30))
def test_the_convolution_and_the_delta_rule_match_those_of_transformers(seed):
    assert_recurs_as_plain(NativeAttention, seed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_token_goes_through_the_experts_that_it_names(dtype):
    rng = random.Random(0)
    for _ in range(30):
        experts, features, depth = rng.choice([1, 4, 32]), rng.choice([3, 64, 200]), rng.choice([7, 64, 333])
        matrices = (torch.randn(experts, features, depth) * depth**-0.5).to(dtype).float()
        bias = rng.choice([None, torch.randn(experts, features)])
        chosen = torch.randint(experts, (rng.choice([1, 2, 17, 130]), rng.choice([1, 6])))
        shared = rng.random() < 0.5  # one input for all of a token's experts
        inputs = torch.randn(len(chosen), 1 if shared else chosen.shape[1], depth)
        expected = (matrices[chosen] @ inputs[..., None])[..., 0] + (0 if bias is None else bias[chosen])
        packed = pack_groups(matrices, bias)
        assert packed.stored.dtype == dtype
        torch.testing.assert_close(packed(inputs[:, 0] if shared else inputs, chosen), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kernel", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_a_weighted_quantile_is_the_one_that_sorting_finds(seed, kernel):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    keys = (torch.randn(6, rng.choice([1, 7, 1000, 50001])) * rng.choice([0.01, 1, 30])).softmax(1)
    keys = rng.choice([keys, keys.bfloat16().float()])  # the second has many ties
    weights = rng.choice([keys, torch.ones_like(keys), keys.flip(1)])
    shares = torch.tensor([0.0, 0.001, 0.1, 0.53, 0.9, 0.99999], dtype=torch.float64)[:, None] * 0.9999999
    ordered, order = keys.sort(1)
    totals = weights.double().gather(1, order).cumsum(1)
    expected = ordered.gather(1, (totals <= shares * totals[:, -1:]).sum(1, keepdim=True))
    quantile = torch.ops.modelyard.weighted_quantile if kernel else weighted_quantile
    assert torch.equal(quantile(keys, weights, shares), expected)

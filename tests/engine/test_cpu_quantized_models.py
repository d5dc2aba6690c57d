"""Whole models with layers of codes, on each of the CPU's paths."""

import asyncio
import copy
from itertools import cycle

import pytest
import torch

from deployments.engine.cpu.quantized import PackedQuantizedLinear
from deployments.loading.quantized.layers import Int8Linear, QuantizedEmbedding, QuantizedLinear
from deployments.loading.quantized.rounding import InputRounding
from deployments.worker import loader
from tests.support.architectures import LENGTHS
from tests.support.oracle import assert_parity, token_cases

FORMS = [
    {"bits": 4, "size": 16},
    {"bits": 8, "size": 32, "offsets": True},
    {"bits": 4, "size": 8, "offsets": True, "order": True},
    {"bits": 4, "size": 16, "codebook": True},
    {"bits": 8},
    "int8",
    None,
]


def random_codes(layer, bits, size=None, offsets=False, order=False, codebook=False):
    """Another layer of the same shape, with weights of about the same size."""
    rows, columns = layer.weight.shape
    scales = (torch.rand(rows, columns // (size or columns)) + 0.5) * layer.weight.std() * 2 ** (2 - bits)
    return QuantizedLinear(
        torch.randint(2**bits, (rows, columns), dtype=torch.uint8),
        scales.half(),
        torch.randn_like(scales) * scales if offsets else None,
        layer.bias,
        bits=bits,
        dtype=torch.float32,
        codebook=4 * torch.randn(2**bits) if codebook else None,
        order=torch.randperm(columns) if order else None,
    )


@pytest.fixture
def dequantized(reference, monkeypatch):
    """Has the worker load a model with layers of every form, and returns the same model with plain weights."""
    plain, load_model = copy.deepcopy(reference), loader.load_model

    def load_quantized(*arguments):
        model = load_model(*arguments)
        torch.manual_seed(0)
        names = [name for name, module in model.model.named_modules(prefix="model") if type(module) is torch.nn.Linear]
        for name, form in zip(names, cycle(FORMS)):
            if form:
                layer = model.get_submodule(name)
                model.set_submodule(name, Int8Linear(layer) if form == "int8" else random_codes(layer, **form))
        model.lm_head = random_codes(model.lm_head, bits=4, size=16, offsets=True, order=True, codebook=True)
        model.model.embed_tokens = QuantizedEmbedding(model.lm_head)
        for name in (*names, "lm_head", "model.embed_tokens"):
            plain.get_submodule(name).weight = torch.nn.Parameter(model.get_submodule(name).weight + 0)
        return model

    monkeypatch.setattr(loader, "load_model", load_quantized)
    monkeypatch.setattr(loader, "is_cacheable", lambda *_: False)  # as for a checkpoint that has such layers
    return plain


async def assert_batches_adapters(worker):
    """The engine compares a packed step that has a made-up adapter with the model's own forward pass."""
    engine = worker.loaded.batched
    await asyncio.wrap_future(worker.core.call(lambda: list(engine.adapter_setup)))
    assert engine.adapter_check is not None


async def test_layers_of_every_form_give_the_logits_of_their_dequantized_weights(llama, dequantized, on_path):
    async with on_path("causal", llama) as worker:
        await assert_parity(worker, dequantized, token_cases(LENGTHS))
        await assert_batches_adapters(worker)
        model = worker.loaded.model
        assert isinstance(model.lm_head, PackedQuantizedLinear) == ("cpu_kernels" in worker.loaded.batched.fast_paths)
        assert model.lm_head.stored.data_ptr() == model.model.embed_tokens.stored.data_ptr()


async def test_a_layer_that_rounds_its_inputs_gives_an_adapter_the_exact_ones(llama, reference, on_path, monkeypatch):
    def rounding():  # so coarse that no last bit decides, and that leaving it out would show
        return InputRounding(2, True, None, torch.tensor([0.5]), None)

    plain, load_model, name = copy.deepcopy(reference), loader.load_model, "model.layers.0.self_attn.v_proj"

    def load_rounding(*arguments):
        model = load_model(*arguments)
        torch.manual_seed(0)
        model.set_submodule(name, layer := random_codes(model.get_submodule(name), bits=8))
        layer.rounding = rounding()
        plain.get_submodule(name).weight = torch.nn.Parameter(layer.weight + 0)
        plain.get_submodule(name).register_forward_pre_hook(lambda _, inputs: rounding()(*inputs))
        return model

    monkeypatch.setattr(loader, "load_model", load_rounding)
    monkeypatch.setattr(loader, "is_cacheable", lambda *_: False)  # as for a checkpoint that has such layers
    async with on_path("causal", llama) as worker:
        await assert_parity(worker, plain, token_cases((5, 20)))
        await assert_batches_adapters(worker)

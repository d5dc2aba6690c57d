"""Encoders on the CPU's kernels, against the same encoders as transformers made them."""

import pytest
import torch
import transformers as hf
from torch.profiler import profile

from deployments.architectures.t5 import T5
from deployments.architectures.vision import Vision
from deployments.engine.cpu import encoders
from deployments.engine.encoder_cache import EncoderCache
from tests.support.architectures import LAYERS, vision_tower

pytestmark = pytest.mark.usefixtures("cpu_kernels")


def smolvlm(**tower):
    config = hf.Idefics3Config(
        text_config=LAYERS | {"model_type": "llama", "vocab_size": 50, "pad_token_id": 0},
        vision_config=vision_tower("idefics3_vision") | {"initializer_range": 0.3} | tower,
    )
    return Vision(hf.AutoModelForImageTextToText.from_config(config).eval(), EncoderCache())


def kernels_used(architecture, encode):
    """Fails unless the encoder gives the same results once it is tuned."""
    expected = encode().last_hidden_state
    encoders.tune_encoder(architecture)
    with profile() as calls:
        results = encode().last_hidden_state
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)
    return {each.name.removeprefix("modelyard::") for each in calls.events() if each.name.startswith("modelyard::")}


@pytest.mark.parametrize(
    ("heads", "rows_of_patches", "expected"),
    [(2, 4, {"attend", "gelu_tanh"}), (2, 3, {"gelu_tanh"}), (8, 4, {"gelu_tanh"})],
    ids=["plain", "with padding to mask", "with heads too narrow"],
)
def test_an_image_encoder(heads, rows_of_patches, expected):
    architecture, pixels = smolvlm(num_attention_heads=heads), torch.randn(3, 3, 32, 32)
    mask = torch.ones(3, 4, 4, dtype=torch.bool)
    mask[1, rows_of_patches:] = False
    assert kernels_used(architecture, lambda: architecture.model.model.vision_model(pixels, mask)) == expected


def test_the_encoder_of_t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 2, "vocab_size": 50}
    model = hf.T5ForConditionalGeneration(hf.T5Config(**sizes, feed_forward_proj="gated-gelu")).eval()
    tokens = torch.randint(50, (1, 20))
    assert kernels_used(T5(model, EncoderCache()), lambda: model.encoder(tokens)) == {"gelu_tanh"}


def test_a_wrong_kernel_leaves_the_encoder_as_it_was(monkeypatch):
    monkeypatch.setattr(encoders.NativeGeluTanh, "forward", lambda _, inputs: torch.nn.functional.gelu(inputs))
    architecture = smolvlm()
    modules = list(architecture.model.modules())
    with pytest.raises(ArithmeticError):
        encoders.tune_encoder(architecture)
    assert list(architecture.model.modules()) == modules

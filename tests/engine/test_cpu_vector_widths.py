"""The kernels' forms for other processors, built from the compiler's generic vectors and held to the same tests."""

import threading
from pathlib import Path

import pytest
import torch

from deployments.engine.cpu.builds import Builder, compiler
from deployments.engine.cpu.kernels import OPERATORS
from tests.engine import test_cpu_kernels as kernels
from tests.engine import test_cpu_quantized as quantized
from tests.engine import test_lora_kernel as lora

TORCH = Path(torch.__file__).parent
FORMS = {"portable": (4, []), "16 lanes": (16, ["-DGENERIC_LANES=16"])}  # the lanes, and the flags that give them


def build(namespace, flags):
    """Under another name, since this process may hold the processor's own form too."""
    builder = Builder(threading.Event())

    def compile_to(target):
        source = target.with_name("operators.cpp")
        source.write_text(OPERATORS.read_text().replace("modelyard", namespace))
        options = ["-std=c++20", "-O0", "-fopenmp", "-shared", "-fPIC", "-fvisibility=hidden", *flags]
        paths = [f"-I{OPERATORS.parent}", f"-I{TORCH / 'include'}", f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
        builder.run([compiler(), *options, str(source), *paths, "-o", str(target)])

    sources = sorted([*OPERATORS.parent.glob("*.h"), OPERATORS, Path(__file__)])
    return builder.cached(f"{namespace}.so", b"".join(each.read_bytes() for each in sources), compile_to)


# Each takes a compilation, so AVX-512's form is left to `make test-compiled`.
@pytest.fixture(autouse=True, params=["portable", pytest.param("16 lanes", marks=pytest.mark.compiled)])
def form(request, two_threads, monkeypatch):
    lanes, flags = FORMS[request.param]
    torch.ops.load_library(build(namespace := f"lanes{lanes}", flags))
    monkeypatch.setattr(torch.ops, "modelyard", getattr(torch.ops, namespace))
    assert torch.ops.modelyard.panel_width() == 2 * lanes
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_linear_layers():
    for dtype in (torch.bfloat16, torch.float16, torch.int8):  # the next test has float32
        kernels.test_linear_layers_keep_their_results_in_the_narrowest_exact_type(dtype)
    kernels.test_a_row_does_not_depend_on_its_neighbours()


def test_experts():
    kernels.test_each_token_goes_through_the_experts_that_it_names(torch.bfloat16)


def test_activations():
    kernels.test_a_layer_with_its_gelu(9)
    kernels.test_the_gelu_that_tanh_defines()


def test_attention():
    for seed in range(8):
        kernels.test_attention_matches_the_plain_one(seed)
    for seed in range(3):
        kernels.test_latent_attention_matches_the_plain_one(seed)
    kernels.test_a_tokens_attention_does_not_depend_on_its_chunk(kernels.LAYERS[0])
    kernels.test_sequences_that_share_a_prefix_get_what_each_would_alone(kernels.LAYERS[0], 16)


def test_recurrent_layers():
    for seed in range(4):
        kernels.test_the_convolution_and_the_delta_rule_match_those_of_transformers(seed)


def test_quantized_layers():
    for kind in quantized.KINDS:
        quantized.test_the_kernel_matches_the_plain_layer_whatever_a_rows_neighbours(kind)
    quantized.test_every_float8_value_is_exact()


def test_adapters():
    for seed, kind in enumerate(["linear", "embedding", "headwise", "experts up", "experts down"]):
        lora.test_each_token_gets_its_own_update(kind, seed)


def test_the_weighted_quantile():
    for seed in range(4):
        kernels.test_a_weighted_quantile_is_the_one_that_sorting_finds(seed, kernel=True)

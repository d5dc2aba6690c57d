import openai
import pytest
import yaml

from tests.clients.common import KEY, MODELS
from tests.support.server import ROOT, running_server


@pytest.fixture(scope="package")
def padded(tmp_path_factory):
    """A model with a tenth more rows than its tokenizer has tokens, whose three files each name another EOS."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("padded")
    tokenizer = AutoTokenizer.from_pretrained(MODELS["chat"]["source"])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=len(tokenizer) * 11 // 10, eos_token_id=500))
    model.generation_config.eos_token_id = [600, 700]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return {"family": "causal", "source": str(folder)}


@pytest.fixture(scope="package")
def local_url(standins, padded):
    """The published models, and the entries of cluster/handlers.yaml with small checkpoints as their sources."""
    from tests.support.local import serve_locally

    args = yaml.safe_load((ROOT / "cluster/handlers.yaml").read_text())["applications"][0]["args"]
    handlers = args["models"]
    handlers["dsp"]["source"] = MODELS["t5"]["source"]
    handlers["coder"]["source"] = str(standins / "deepseek")
    handlers["sinhala"] |= {
        "source": str(standins / "extended-llama"),
        "tokenizer": str(standins / "extended-tokenizer"),
    }
    handlers["qwen"]["source"] = str(standins / "qwen3_5")
    with serve_locally(args | {"device": "cpu", "models": MODELS | handlers | {"padded": padded}}, KEY) as url:
        yield url


@pytest.fixture(scope="package")
def ray_server():
    """The published models under the real `serve run`."""
    with running_server({"device": "cpu", "models": MODELS}, {"MODELYARD_API_KEY": KEY}) as server:
        yield server


@pytest.fixture(scope="package")
def ray_url(ray_server):
    return ray_server.url


@pytest.fixture(params=["local_url", pytest.param("ray_url", marks=pytest.mark.slow)])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def sdk(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def local_sdk(local_url):
    with openai.OpenAI(base_url=f"{local_url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(autouse=True)
def quiet_clients(monkeypatch, tmp_path):
    """No telemetry, no look-up of prices, and no cache outside the test."""
    from huggingface_hub import constants

    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "true")
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path))
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGCHAIN_TRACING_V2", "false")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)  # offline, the hub's client refuses loopback too

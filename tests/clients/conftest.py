import openai
import pytest
import yaml

from tests.clients.common import KEY, MODELS
from tests.support.server import ROOT, running_server


@pytest.fixture(scope="package")
def local_url(standins):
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
    with serve_locally(args | {"device": "cpu", "models": MODELS | handlers}, KEY) as url:
        yield url


@pytest.fixture(scope="package")
def ray_url():
    """The published models under the real `serve run`."""
    with running_server({"device": "cpu", "models": MODELS}, {"MODELYARD_API_KEY": KEY}) as server:
        yield server.url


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
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGCHAIN_TRACING_V2", "false")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)  # offline, the hub's client refuses loopback too

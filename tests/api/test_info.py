import re

import jsonschema
import pytest

from deployments.protocol import ModelInfo, ModelStatus, ReleaseStatus
from deployments.protocol.parameters import Parameters
from tests.api.scripted import MODELS, connect

TGI_INFO = {"model_id", "max_concurrent_requests", "max_best_of", "max_stop_sequences", "max_input_tokens"}
TGI_INFO |= {"max_total_tokens", "validation_workers", "max_client_batch_size", "router", "version"}


@pytest.mark.parametrize(
    ("path", "model", "expected"),
    [
        ("/v1/completions", None, "llama"),
        ("/v1/completions", "tgi", "llama"),
        ("/v1/completions", "dummy", "llama"),
        ("/v1/completions", "eyes", "eyes"),
        ("/predict", "org/chat", "chat"),
        ("/predict?model=chat", None, "chat"),
        ("/models/chat/v1/completions", "unknown", "chat"),
    ],
)
async def test_which_model_answers(backend, path, model, expected):
    await connect(backend, default_model="llama").post(path, json={"prompt": "Hi", "model": model})
    assert backend.calls[0][0] == expected


@pytest.mark.parametrize("model", ["gpt-4", "", "org/t5", "/srv/private/llama"])
async def test_an_unknown_or_shared_name_lists_the_models(client, model):
    reply = await client.post("/v1/completions", json={"prompt": "Hi", "model": model})
    assert (reply.status_code, reply.json()["error"]["code"]) == (404, "model_not_found")
    assert ", ".join(MODELS) in reply.json()["error"]["message"]


async def test_models(client, backend):
    backend.statuses = {"eyes": ModelStatus("failed", reason="No weights.")}
    cards = (await client.get("/v1/models")).json()["data"]
    assert [card["id"] for card in cards] == list(MODELS)
    assert cards[1].items() >= {"family": "vision", "state": "failed", "reason": "No weights.", "replicas": 0}.items()
    assert (await client.get("/v1/models/org%2Feyes")).json() == cards[1]
    assert (await client.get("/models/eyes/v1/models")).json()["data"] == [cards[1]]
    assert (await client.get("/v1/models/org%2Fnone")).status_code == 404


async def test_info(client, backend):
    loaded = ModelInfo("generate", "pending", max_context=99, defaults=Parameters(top_k=5))
    backend.statuses = {"chat": ModelStatus("ready", 2, info=loaded), "llama": ModelStatus("asleep")}
    info = (await client.get("/info")).json()
    assert info.keys() >= TGI_INFO
    assert (info["state"], info["engine"], info["compiled"]) == ("ready", "generate", "pending")
    assert (info["model_id"], info["max_total_tokens"], info["defaults"]) == ("org/chat", 99, {"top_k": 5})
    asleep = await client.get("/models/llama/info")
    assert asleep.json()["state"] == "asleep"
    assert "engine" not in asleep.json() and "private" not in asleep.text
    assert not backend.calls


@pytest.mark.parametrize(
    ("model", "status", "images", "tools", "thinking"),
    [
        ("chat", ModelStatus("ready", 1, info=ModelInfo("batched", calls_tools=True)), False, True, False),
        ("eyes", ModelStatus("ready", 1, info=ModelInfo("batched", thinks=True)), True, False, True),
        ("chat", ModelStatus("asleep"), False, None, None),
        ("eyes", ModelStatus("loading"), True, None, None),
        ("custom", ModelStatus("asleep"), False, False, False),
    ],
)
async def test_capabilities_are_null_only_while_unknown(client, backend, model, status, images, tools, thinking):
    backend.statuses = {model: status}
    info = (await client.get(f"/models/{model}/info")).json()
    cards = {card["id"]: card for card in (await client.get("/v1/models")).json()["data"]}
    expected = {"images": images, "tools": tools, "thinking": thinking}
    assert info["capabilities"] == cards[model]["capabilities"] == expected
    assert not backend.calls


@pytest.mark.parametrize(("state", "status"), [("ready", 200), ("asleep", 200), ("loading", 503), ("failed", 503)])
async def test_health(client, backend, state, status):
    backend.statuses = {"chat": ModelStatus(state)}
    reply = await client.get("/models/chat/health")
    assert reply.status_code == status
    assert state in reply.text
    assert (await client.get("/health")).status_code == 200


async def test_info_shows_the_commit_and_why_a_release_failed(client, backend):
    backend.statuses = {"chat": ModelStatus("ready", 1, commit="abc", release=ReleaseStatus("failed", "No weights."))}
    info = (await client.get("/info")).json()
    assert (info["model_sha"], info["release"]) == ("abc", {"state": "failed", "reason": "No weights."})
    assert (await client.get("/models/chat/health")).status_code == 200


@pytest.mark.parametrize(("pool", "status"), [("ready", 200), ("asleep", 200), ("loading", 503), ("failed", 503)])
async def test_the_health_of_a_vision_model_includes_the_image_pool(client, backend, pool, status):
    backend.statuses = {"eyes": ModelStatus("ready", 1, images=ModelStatus(pool))}
    reply = await client.get("/models/eyes/health")
    assert (reply.status_code, "cannot serve images" in reply.text) == (status, status == 503)


async def test_every_example_in_the_docs_fits_its_schema_and_works(client):
    document = (await client.get("/openapi.json")).json()
    for path, operations in document["paths"].items():
        [(method, operation)] = operations.items()
        url = path.format(**{parameter["name"]: parameter["example"] for parameter in operation["parameters"]})
        example = None
        if method == "post":
            body = operation["requestBody"]["content"]["application/json"]
            jsonschema.validate(example := body["example"], body["schema"] | {"components": document["components"]})
        assert operation["summary"]
        assert (await client.request(method, url, json=example)).status_code == 200, path


async def test_the_docs_load_nothing_from_outside(client):
    page = (await client.get("/docs")).text
    assert not re.search(r"https?://", page)
    for link in re.findall(r'(?:src|href)="([^"]+)"', page):
        assert (await client.get(link)).status_code == 200

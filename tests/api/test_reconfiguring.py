"""A running API takes new settings, and drains."""

import asyncio

import httpx
import pytest

from deployments.api import configure, drain
from deployments.config import Settings
from deployments.protocol import ModelStatus, ReleaseStatus
from tests.api.scripted import MODELS, make_app


@pytest.fixture
def app(backend):
    return make_app(backend)


@pytest.fixture
def client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")


def release(app, **args):
    configure(app, Settings.model_validate({"models": MODELS} | args))


async def test_models_come_and_go(app, client):
    await client.get("/openapi.json")
    release(app, models={"newcomer": MODELS["chat"]})
    assert (await client.post("/models/newcomer", json={"inputs": "Hi"})).status_code == 200
    assert (await client.post("/models/chat", json={"inputs": "Hi"})).status_code == 404
    assert "newcomer" in (await client.get("/openapi.json")).text


async def test_the_gateways_limits_change(app, client):
    body = {"inputs": "x" * 5000}
    assert (await client.post("/", json=body)).status_code == 200
    release(app, limits={"body_bytes": 4096})
    assert (await client.post("/", json=body)).status_code == 413


async def test_cors_origins_come_and_go(app, client):
    async def allowed():
        reply = await client.get("/info", headers={"Origin": "https://app.example"})
        return reply.headers.get("access-control-allow-origin")

    assert await allowed() is None
    release(app, ingress={"cors_origins": ["https://app.example"]})
    assert await allowed() == "https://app.example"
    release(app)
    assert await allowed() is None


async def test_no_reply_of_an_old_version_stays_cached(app, client, backend):
    async def generations_in_two_requests():
        before = len(backend.calls)
        for _ in range(2):
            (await client.post("/models/dsp", json={"prompt": "Hi"})).raise_for_status()
        return len(backend.calls) - before

    assert await generations_in_two_requests() == 1
    release(app)
    backend.statuses = {"dsp": ModelStatus("ready", 1, release=ReleaseStatus("loading"))}
    assert await generations_in_two_requests() == 2
    backend.statuses = {}
    assert await generations_in_two_requests() == 1


async def test_draining_refuses_new_requests_and_waits_for_those_under_way(app, client, backend):
    backend.hang_after = 0
    request = asyncio.ensure_future(client.post("/", json={"inputs": "Hi"}))
    while not backend.running:
        await asyncio.sleep(0.01)
    draining = asyncio.ensure_future(drain(app))
    assert not (await asyncio.wait([draining], timeout=0.3))[0]
    refused = await client.post("/", json={"inputs": "Hi"})
    assert (refused.status_code, refused.json()["error"]) == (503, "The server is shutting down.")
    request.cancel()
    await asyncio.wait_for(draining, 60)

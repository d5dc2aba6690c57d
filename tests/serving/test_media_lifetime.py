"""A request's pixels leave Ray's object store when it ends, however it ends, with no help from Python's collector."""

import asyncio
import re

import httpx
import pytest
from transformers import AutoConfig

from tests.support.architectures import qwen2_5_vl, write_vision_model
from tests.support.oracle import as_base64, picture
from tests.support.server import running_server, wait_until

pytestmark = pytest.mark.slow
SIZE = (448, 448)
PIXEL_BYTES = 448 * 448 * 3 * 2 * 4  # as two frames of float32
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    source, startup = tmp_path_factory.mktemp("vision"), tmp_path_factory.mktemp("startup")
    asyncio.run(write_vision_model(qwen2_5_vl, source))
    config = AutoConfig.from_pretrained(source)
    config.text_config.max_position_embeddings = 32_768
    config.save_pretrained(source)
    (startup / "sitecustomize.py").write_text("import gc\ngc.set_threshold(0)\n")
    environment = {"PYTHONPATH": str(startup), "RAY_metrics_report_interval_ms": "500"}
    model = {"family": "vision", "source": str(source), "max_batch": 1}
    with running_server({"models": {"eyes": model}}, environment) as server:
        yield server


def stored_bytes(server):
    found = re.findall(r"^ray_object_store_used_memory\{.*\} (\S+)", server.metrics(), re.MULTILINE)
    return sum(map(float, found)) if found else None


def post(client, seed, **options):
    parts = [{"image_url": as_base64(picture(seed, SIZE))}, {"text": "What is this?"}]
    body = {"model": "eyes", "messages": [{"role": "user", "content": parts}], "max_tokens": 2} | options
    return client.post("/v1/chat/completions", json=body)


@pytest.mark.parametrize("stream", [False, True])
async def test_answered_refused_and_abandoned_requests_leave_no_pixels(server, stream):
    async def until_stored(condition):
        def check():
            return (stored := stored_bytes(server)) is not None and condition(stored)

        await asyncio.to_thread(wait_until, check, 60, lambda: f"{stored_bytes(server)} bytes are stored")

    async with httpx.AsyncClient(base_url=server.url, timeout=300) as client:
        assert (await post(client, 0, stream=stream)).status_code == 200
        assert (await post(client, 1, stream=stream, max_tokens=32_768)).status_code == 400  # beyond the context
        running_and_waiting = [asyncio.create_task(post(client, seed, stream=stream, **ENDLESS)) for seed in (2, 3)]
        await until_stored(lambda stored: stored > 1.9 * PIXEL_BYTES)
        assert [request.result().text for request in running_and_waiting if not request.cancel()] == []
        await asyncio.wait(running_and_waiting)
    await until_stored(lambda stored: stored < PIXEL_BYTES / 2)

import asyncio

import pytest
from ray._common.utils import import_attr

from deployments.cli.serve import OWN_RAY
from deployments.serving import proxy


@pytest.mark.parametrize(("quarters", "pauses"), [(4, 0), (13, 3)])
async def test_a_body_arrives_whole_with_a_pause_after_each_piece(monkeypatch, quarters, pauses):
    sent = [{"body": bytes([index]) * (proxy.PIECE_BYTES // 4)} for index in range(quarters)]
    waiting, received, slept = iter(sent), [], []

    async def receive():
        return next(waiting)

    async def sleep(seconds):
        slept.append(seconds)

    async def app(scope, receive, send):
        received.extend([await receive() for _ in sent])

    monkeypatch.setattr(asyncio, "sleep", sleep)
    [middleware] = import_attr(OWN_RAY["RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"])()
    await middleware.cls(app)({"type": "http"}, receive, None)
    assert (received, slept) == (sent, [proxy.PAUSE_SECONDS] * pauses)

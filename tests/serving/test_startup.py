import logging
from types import SimpleNamespace

import pytest

from deployments.config import parse_settings
from deployments.protocol import ModelStatus
from deployments.serving.controller import Application
from deployments.serving.monitor import Snapshot
from deployments.serving.startup import report_startup

SETTINGS = parse_settings({"models": {name: {"family": "causal", "source": "org/model"} for name in "ab"}})


class FixedMonitor:
    release = SimpleNamespace(settings=SETTINGS, models=SETTINGS.models)

    def __init__(self, host, prefix="/", **statuses):
        self._statuses = dict.fromkeys("ab", ModelStatus("ready")) | statuses
        self._snapshot = Snapshot(Application("modelyard", host, 8000, prefix, {}), [], asked=0, taken=0)

    async def snapshot(self):
        return self._snapshot

    async def status(self, name):
        return self._statuses[name]


@pytest.fixture(autouse=True)
def log_everything(caplog):
    caplog.set_level(logging.INFO, "deployments")


@pytest.mark.parametrize(
    ("host", "has_key", "warns", "url"),
    [
        ("127.0.0.1", False, False, "http://127.0.0.1:8000"),
        ("localhost", False, False, "http://localhost:8000"),
        ("::1", False, False, "http://[::1]:8000"),
        ("0.0.0.0", False, True, "http://127.0.0.1:8000"),
        ("::", False, True, "http://127.0.0.1:8000"),
        ("models.example", False, True, "http://models.example:8000"),
        ("0.0.0.0", True, False, "http://127.0.0.1:8000"),
    ],
)
async def test_listening_beyond_loopback_without_a_key_is_warned_of(caplog, host, has_key, warns, url):
    await report_startup(FixedMonitor(host), has_key)
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert ["Set MODELYARD_API_KEY" in warning for warning in warnings] == [True] * warns
    assert f"curl {url}/models/a" in caplog.text
    assert ("Bearer $MODELYARD_API_KEY" in caplog.text) == has_key


async def test_the_request_to_try_goes_to_a_model_that_loaded(caplog):
    await report_startup(FixedMonitor("127.0.0.1", "/llm", a=ModelStatus("failed", reason="no file")), False)
    assert "a: failed to load: no file" in caplog.text
    assert "curl http://127.0.0.1:8000/llm/models/b" in caplog.text

"""A release that arrives while `modelyard serve` is still waiting for a model."""

import httpx
import pytest

from tests.serving.operating import Operator
from tests.support.server import MODELYARD, running_server

pytestmark = pytest.mark.slow

HANDLER = """
class EndpointHandler:
    def __init__(self, path):
        pass

    def __call__(self, data):
        return "served"
"""


def test_the_server_goes_on_with_the_mended_config(tmp_path):
    (tmp_path / "handler.py").write_text(HANDLER)
    too_large = {"family": "handler", "source": str(tmp_path), "cpus": 10_000}
    with running_server({"models": {"own": too_large}}, wait=False, program=[*MODELYARD, "serve"]) as server:
        operator = Operator(server)
        del operator.models["own"]["cpus"]
        operator.apply()
        server.wait_for(lambda: "Another config has been deployed" in server.log, 60)
        assert httpx.post(f"{server.url}/models/own", json={"inputs": "x"}, timeout=60).json() == "served"

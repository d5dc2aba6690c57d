"""A troubled start of `modelyard serve`: its proxy is slow, and a release arrives while it waits for a model."""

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
SLOW_PROXY = """
import pathlib, time

def start():
    time.sleep(20)
    pathlib.Path(__file__).with_name("waited").touch()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("troubled-start")


@pytest.fixture(scope="module")
def server(folder):
    (folder / "handler.py").write_text(HANDLER)
    (folder / "slow_proxy.py").write_text(SLOW_PROXY)
    env = {"PYTHONPATH": str(folder), "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "slow_proxy.start"}
    too_large = {"family": "handler", "source": str(folder), "cpus": 10_000}
    with running_server({"models": {"own": too_large}}, env, wait=False, program=[*MODELYARD, "serve"]) as server:
        yield server


def test_a_proxy_that_is_slow_to_start_is_waited_for(server, folder):
    assert (folder / "waited").exists()
    assert httpx.get(f"{server.url}/health", timeout=60).status_code == 200


def test_the_server_goes_on_with_the_mended_config(server):
    operator = Operator(server)
    del operator.models["own"]["cpus"]
    operator.apply()
    server.wait_for(lambda: "Another config has been deployed" in server.log, 60)
    assert httpx.post(f"{server.url}/models/own", json={"inputs": "x"}, timeout=60).json() == "served"

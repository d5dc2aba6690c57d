"""Releases under traffic on one logical GPU, with and without room for a new replica beside the old one."""

import pytest

from tests.serving.cluster import local_cluster
from tests.serving.operating import Operator, steady_traffic
from tests.support.server import running_server

pytestmark = pytest.mark.slow


def test_releases_with_and_without_room(tiny_model):
    tiny = {"family": "causal", "source": str(tiny_model), "threads": 1, "compile": False, "gpus": 0.25}
    with (
        local_cluster(1) as cluster,
        running_server({"models": {"a": tiny, "b": tiny | {}}}, cluster.environment) as server,
    ):
        operator = Operator(server)
        untouched = [cluster.replicas(name) for name in ("a", "ingress")]

        def release(status=0):
            output = operator.apply(status=status).stdout
            assert [cluster.replicas(name) for name in ("a", "ingress")] == untouched
            return output

        with steady_traffic(server, "a", "b") as answers:
            first = cluster.replicas("b")
            operator.models["b"]["max_batch"] = 8
            assert "warning" not in release()
            operator.wait_until_released("b")
            second = cluster.replicas("b") - first
            operator.models["b"]["max_context"] = 10**6
            assert "the old version goes on answering" in release(status=1)
            del operator.models["b"]["max_context"]
            operator.models["c"] = tiny | {"gpus": 0.5}
            release()
            assert len(second) == 1 and cluster.replicas("b") == second
            assert not any(waited for _, waited in answers["b"])

            # Now the card is full.
            operator.models["b"]["max_batch"] = 4
            warning = "warning: b: no node has room for another replica with 0.1 CPU and 0.25 GPU"
            assert warning in operator.apply("--dry-run").stdout
            assert warning in release()
            assert server.info("b")["max_batch_size"] == 4 and cluster.replicas("b").isdisjoint(second)
            del operator.models["c"]
            release()
            server.wait_for(lambda: not cluster.replicas("c"), 60)
        assert not any(waited for _, waited in answers["a"])
        assert any(waited for _, waited in answers["b"])
        assert len({text for each in answers.values() for text, _ in each}) == 1

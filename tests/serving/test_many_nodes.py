"""cluster/local.py's head and GPU nodes, under `serve run`.

The tests of a class share a cluster, and may run in any order. A test outside a class harms its cluster, so it gets one
of its own.
"""

import io
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import yaml
from PIL import Image

from deployments.serving.affinity import REPORTED_WITHIN
from tests.serving.cluster import local_cluster
from tests.serving.traffic import GREEDY, Stream, complete, load, text_of
from tests.support.adapters import write_adapter
from tests.support.server import (
    ROOT,
    SERVE_RUN,
    START_SECONDS,
    kill_tree,
    process_tree,
    running_server,
    scrape,
    still_running,
    wait_until,
)

pytestmark = pytest.mark.slow

TARGET = 4  # requests for each replica of `tiny`
ADAPTERS = [f"tuned{number}" for number in range(8)]
QUICK = {"look_back_period_s": 2, "upscale_delay_s": 0, "downscale_delay_s": 5}


@pytest.fixture(scope="class")
def cluster(request):
    with local_cluster(getattr(request.cls, "NODES", 2)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    return write_adapter("causal", tiny_model, tmp_path_factory.mktemp("adapter"), 0, strength=1)


@pytest.fixture(scope="module")
def photos():
    """Serves a picture, but only while its `open` is set."""
    picture = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(picture, "PNG")

    class Photo(BaseHTTPRequestHandler):
        def do_GET(self):
            host.open.wait()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(picture.getvalue())

    with ThreadingHTTPServer(("127.0.0.1", 0), Photo) as host:
        host.open = threading.Event()
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield host
        host.open.set()
        host.shutdown()


@pytest.fixture(scope="class")
def server(cluster, photos, tiny_model, standins, adapter):
    tiny = {"family": "causal", "source": str(tiny_model), "threads": 1}
    asleep = {"min_replicas": 0, "max_replicas": 1}
    growing = QUICK | {"min_replicas": 0, "max_replicas": 2, "target_ongoing_requests": TARGET}
    eyes = {"family": "vision", "source": str(standins / "qwen3_5"), "threads": 1}
    main = {
        "limits": {"download_seconds": START_SECONDS},
        "images": {"allowed_hosts": f"127.0.0.1:{photos.server_port}", "autoscaling": QUICK | {"max_replicas": 2}},
        "models": {
            "tiny": tiny | {"gpus": 1, "autoscaling": growing, "adapters": dict.fromkeys(ADAPTERS, str(adapter))},
            "half": tiny | {"gpus": 0.5, "autoscaling": asleep, "adapters": {"tuned": str(adapter)}},
            "eyes": eyes | {"gpus": 0.5, "autoscaling": growing | {"downscale_to_zero_delay_s": START_SECONDS}},
        },
    }
    unplaceable = tiny | {"gpus": 8, "autoscaling": asleep}
    strict = {
        "device": "cuda",
        "limits": {"wait_seconds": 3},
        "models": {"huge": unplaceable, "vast": unplaceable, "cuda": tiny | {"autoscaling": asleep}},
    }
    overrides = [{"name": "half", "autoscaling_config": asleep | {"upscale_delay_s": 0}}]
    applications = [
        {"name": "modelyard", "import_path": "tests.serving.paced:build", "args": main, "deployments": overrides},
        {"name": "strict", "route_prefix": "/strict", "import_path": "deployments.app:build", "args": strict},
    ]
    (cluster.folder / "config.yaml").write_text(yaml.safe_dump({"applications": applications}, sort_keys=False))
    with running_server(cluster.folder / "config.yaml", cluster.environment) as server:
        server.wait_for(lambda: server.log.count("modelyard is serving at") == 2)
        yield server


def wait_for_replicas(server, model, count):
    server.wait_for(lambda: server.info(model)["replicas"] == count, 300)


def wait_until_asleep(server, cluster):
    server.wait_for(lambda: server.info("tiny")["state"] == "asleep" and not cluster.replicas("tiny"), 120)


def wait_for_more(server, results, count):
    enough = len(results) + count
    server.wait_for(lambda: len(results) >= enough, 120)


@contextmanager
def on_both_nodes(server, cluster):
    """`tiny` under more load than one replica should take. Every reply must be that of a request on its own."""
    with cluster.slowed(), load(lambda: text_of(complete(server, "tiny")), 2 * TARGET) as texts:
        wait_for_replicas(server, "tiny", 2)
        wait_for_more(server, texts, 4 * TARGET)
        yield texts
    assert set(texts) == {text_of(complete(server, "tiny"))}


def describe(server, url):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    body = {"model": "eyes", "messages": [{"role": "user", "content": content}], "max_tokens": 4, "temperature": 0}
    reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=START_SECONDS)
    return str(reply.raise_for_status().json()["choices"])


class TestOneModelOnTwoNodes:
    def test_the_ingress_and_the_image_pool_stay_off_gpu_nodes(self, server, cluster):
        [head] = server.wait_for(lambda: cluster.nodes_of("images"))
        assert cluster.nodes_of("ingress") == {head}
        assert len(cluster.gpu_nodes - {head}) == 2

    @pytest.mark.skipif(sys.platform != "linux", reason="only Linux has SCHED_BATCH")
    def test_a_cluster_that_was_joined_keeps_its_scheduling_policy(self, server, cluster):
        raylets = cluster.gpu_nodes | cluster.nodes_of("ingress")
        assert set(map(os.sched_getscheduler, raylets)) == {os.sched_getscheduler(0)}

    def test_looking_at_a_sleeping_model_leaves_it_asleep(self, server, cluster):
        def look():
            for path in ("/health", "/v1/models", "/models/tiny/health", "/info", "/models/tiny/info"):
                reply = httpx.get(server.url + path, timeout=60).raise_for_status()
            return reply.json()["state"]

        wait_until_asleep(server, cluster)
        earlier = len(server.log)
        with load(look, 1) as states:
            # Long enough for Serve to notice demand, since it notices this one.
            httpx.post(f"{server.url}/strict/models/vast", json={"inputs": "x"}, timeout=60)
            server.wait_for(lambda: "Adding 1 replica to Deployment(name='vast'" in server.log)
            wait_for_more(server, states, 10)
        assert set(states) == {"asleep"}
        assert "Adding 1 replica to Deployment(name='tiny'" not in server.log[earlier:]

    def test_a_wait_for_what_no_node_has_is_explained_and_ends(self, server):
        assert "huge: no node has 0.1 CPU and 8 GPU, so it cannot start until one joins" in server.log
        reason = "waiting for a node with 0.1 CPU and 8 GPU, and the cluster has none"
        reply = httpx.post(f"{server.url}/strict/models/huge", json={"inputs": "x"}, timeout=60)
        assert (reply.status_code, "retry-after" in reply.headers) == (503, True)
        assert (
            reply.json()["error"]
            == f"model 'huge' was not ready within 3 seconds (limits.wait_seconds): it is {reason}"
        )
        server.wait_for(lambda: f"huge: a replica is {reason}" in server.log)

    def test_device_cuda_fails_without_cuda(self, server):
        def refusal():
            return httpx.post(f"{server.url}/strict/models/cuda", json={"inputs": "x"}, timeout=60).json()["error"]

        server.wait_for(
            lambda: "failed to load: Ray gave this replica a GPU, but torch finds no usable CUDA" in refusal()
        )

    def test_a_request_wakes_a_model(self, server, cluster):
        wait_until_asleep(server, cluster)
        assert complete(server, "tiny")["usage"]["completion_tokens"] == GREEDY["max_tokens"]
        assert cluster.nodes_of("tiny") < cluster.gpu_nodes
        server.wait_for(lambda: "no usable CUDA device, so it runs on the CPU" in server.log)

    def test_load_spreads_a_model_over_both_gpus_and_conversations_keep_to_their_replica(self, server, cluster):
        def say(messages):
            body = {"model": "tiny", "messages": messages, "max_tokens": 4}
            return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120).raise_for_status().json()

        with on_both_nodes(server, cluster), ThreadPoolExecutor(4) as pool:
            assert cluster.nodes_of("tiny") == cluster.gpu_nodes
            openings = [[{"role": "user", "content": f"{number} is my number. " * 40}] for number in range(16)]
            first = list(pool.map(say, openings))
            more = [{"role": "assistant", "content": "Noted."}, {"role": "user", "content": "Which is it?"}]
            second = [say(opening + more) for opening in reversed(openings)]
        # By chance, each would find its prefix half of the time.
        for before, after in zip(first, reversed(second), strict=True):
            assert after["usage"]["prompt_tokens_details"]["cached_tokens"] > 0.9 * before["usage"]["prompt_tokens"]

    def test_requests_for_an_adapter_keep_to_the_replica_that_has_it(self, server, cluster):
        def ask(name):
            """The prompts share no prefix."""
            for number in range(4):
                complete(server, name, prompt=str(number), max_tokens=1)

        def holders():
            cards = httpx.get(f"{server.url}/v1/models").json()["data"]
            return [card["adapter"]["replicas"] for card in cards if card["parent"] == "tiny"]

        with on_both_nodes(server, cluster), ThreadPoolExecutor(2) as pool:
            list(pool.map(ask, ADAPTERS))
            time.sleep(REPORTED_WITHIN)  # from now on, the router knows only what the replicas have reported
            list(pool.map(ask, ADAPTERS))
            time.sleep(2)  # for the replicas' posts
            assert holders() == [1] * len(ADAPTERS)

    def test_a_busy_engine_is_kept(self, server, cluster):
        earlier = len(server.log)
        with on_both_nodes(server, cluster):
            before = cluster.replicas("tiny")
            (cluster.folder / "long step").touch()
            server.wait_for(lambda: not (cluster.folder / "long step").exists())
        assert cluster.replicas("tiny") & before
        assert "failed its health check" not in server.log[earlier:]

    @pytest.mark.parametrize(
        ("fault", "logged"),
        [
            ("kill", "tiny: a replica was lost during this request"),
            ("die", "failed its health check and exits: the model's engine has stopped"),
            ("hang", "failed its health check and exits: the model's engine has made no progress"),
        ],
        ids=["killed", "dead engine", "stuck engine"],
    )
    def test_a_lost_replica_is_replaced_and_no_plain_request_fails(self, server, cluster, fault, logged):
        with on_both_nodes(server, cluster) as texts:
            before, earlier = cluster.replicas("tiny"), len(server.log)
            if fault == "kill":
                next(iter(before)).kill()
            else:
                (cluster.folder / fault).touch()
            server.wait_for(lambda: logged in server.log[earlier:], 120)
            server.wait_for(lambda: cluster.replicas("tiny") - before, 120)
            assert len(cluster.replicas("tiny") & before) == 1
            wait_for_more(server, texts, 4 * TARGET)
            counted = r'^ray_modelyard_retries_total\{.*model="tiny"'
            wait_until(lambda: re.search(counted, scrape(cluster.metrics_url, cluster.folder), re.MULTILINE))

    def test_scaling_down_drains_streams_and_silence_leads_to_zero(self, server, cluster):
        tokens = 3000
        with on_both_nodes(server, cluster):
            both = cluster.replicas("tiny")
        with cluster.slowed():
            streams = [Stream(server, "tiny", tokens) for _ in range(TARGET - 1)]
            wait_for_replicas(server, "tiny", 1)
            for stream in streams:
                wait_for_more(server, stream.events, 20)
            assert (
                cluster.replicas("tiny") == both
            )  # the one that Serve is stopping holds a stream, or it would be gone
        for *chunks, usage, last in (stream.reading.result() for stream in streams):
            assert (chunks[-1]["choices"][0]["finish_reason"], last) == ("length", "[DONE]")
            assert usage["usage"]["completion_tokens"] == tokens
        with pytest.raises(httpx.ReadTimeout), cluster.slowed():  # a client that gives up must not keep the model awake
            httpx.post(f"{server.url}/v1/completions", json=GREEDY | {"max_tokens": 30_000}, timeout=2)
        wait_until_asleep(server, cluster)


class TestTwoModelsOnOneNode:
    NODES = 1

    def test_two_models_share_the_gpu(self, server, cluster):
        with ThreadPoolExecutor() as pool:
            replies = list(pool.map(lambda model: complete(server, model), ("half", "eyes")))
        assert [reply["usage"]["completion_tokens"] for reply in replies] == [GREEDY["max_tokens"]] * 2
        [node] = cluster.nodes_of("half") | cluster.nodes_of("eyes")
        assert node in cluster.gpu_nodes

    def test_the_image_pool_grows_without_the_model_and_survives_a_lost_replica(self, server, cluster, photos):
        complete(server, "eyes")
        [first] = cluster.replicas("images")
        urls = [f"http://127.0.0.1:{photos.server_port}/{number}.png" for number in range(12)]
        with ThreadPoolExecutor(len(urls)) as pool:
            try:
                replies = pool.map(lambda url: describe(server, url), urls)
                server.wait_for(lambda: len(cluster.replicas("images")) == 2, 300)
                assert cluster.nodes_of("images").isdisjoint(cluster.gpu_nodes)
                assert server.log.count("Adding 1 replica to Deployment(name='eyes'") == 1
                first.kill()
                server.wait_for(lambda: "eyes: a replica was lost" in server.log, 120)
            finally:
                photos.open.set()
            assert len(set(replies)) == 1  # the pixels crossed from the head to the model's node

    def test_streams_that_are_killed_twice_equal_the_uninterrupted_ones(self, server, cluster, photos):
        photos.open.set()
        hello = [{"role": "user", "content": "Hello"}]
        photo = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{photos.server_port}/0.png"}}
        seeded = {"temperature": 1, "seed": 7}
        digits = {"type": "regex", "value": "([0-9]+[a-z]){600}"}
        long = {"max_tokens": 300, "ignore_eos": True}
        requests = [
            ("/v1/completions", GREEDY | long),
            ("/v1/completions", GREEDY | long | {"model": "tuned"}),
            ("/v1/completions", GREEDY | long | seeded | {"n": 2, "frequency_penalty": 1}),
            ("/v1/chat/completions", {"messages": hello} | long | seeded),
            ("/v1/responses", {"input": hello, "max_output_tokens": 300, "temperature": 0}),
            ("/generate_stream", {"inputs": "Hi", "parameters": {"max_new_tokens": 300, "grammar": digits} | seeded}),
            (
                "/v1/chat/completions",
                {"model": "eyes", "messages": [{"role": "user", "content": [photo]}]} | long | seeded,
            ),
        ]
        with ThreadPoolExecutor(len(requests)) as pool:

            def begin():
                return list(pool.map(lambda each: Stream.of(server, each[0], {"model": "half"} | each[1]), requests))

            expected = [stream.texts() for stream in begin()]
            with cluster.slowed():
                streams = begin()
                for _ in range(2):
                    for stream in streams:
                        wait_for_more(server, stream.events, 5)
                    assert not any(stream.reading.done() for stream in streams)
                    killed = cluster.replicas("half") | cluster.replicas("eyes") | cluster.replicas("images")
                    for replica in killed:
                        replica.kill()
                    server.wait_for(lambda: all(server.info(name)["state"] != "ready" for name in ("half", "eyes")))
                    server.wait_for(lambda: all(server.info(name)["state"] == "ready" for name in ("half", "eyes")))
        assert all(len(text) > 100 for texts in expected for text in texts.values())
        assert [stream.texts() for stream in streams] == expected
        assert expected[0] != expected[1]


def test_a_node_dies_and_no_request_fails(server, cluster):
    with on_both_nodes(server, cluster) as texts:
        streams = [Stream(server, "tiny", 200, prompt=f"Story {number}") for number in range(6)]
        lost = server.log.count("a replica was lost")
        doomed, survivor = cluster.gpu_nodes
        kill_tree(doomed)
        wait_for_replicas(server, "tiny", 1)
        wait_for_more(server, texts, 4 * TARGET)
        assert cluster.nodes_of("tiny") == {survivor}
    assert server.log.count("a replica was lost") > lost
    for number, stream in enumerate(streams):
        assert stream.texts() == {0: text_of(complete(server, "tiny", prompt=f"Story {number}", max_tokens=200))}


def test_scaling_under_deployments_restarts_nothing_and_the_new_replica_knows_a_new_adapter(server, cluster, adapter):
    complete(server, "half")
    before, earlier = [cluster.replicas(name) for name in ("half", "ingress")], len(server.log)
    config = yaml.safe_load(server.log_path.with_name("config.yaml").read_text())
    config["applications"][0]["deployments"][0]["autoscaling_config"] = {"min_replicas": 2, "max_replicas": 2}
    config["applications"][0]["args"]["models"]["half"]["adapters"]["later"] = str(adapter)
    (cluster.folder / "scaled.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    command = [sys.executable, *SERVE_RUN, str(cluster.folder / "scaled.yaml"), "--non-blocking"]
    subprocess.run(command, env=cluster.environment, cwd=ROOT, check=True, timeout=START_SECONDS)
    server.wait_for(lambda: "Adding 1 replica to Deployment(name='half'" in server.log[earlier:], 120)
    wait_for_replicas(server, "half", 2)
    complete(server, "half")
    assert before[0] < cluster.replicas("half"), server.log[earlier:]
    assert cluster.replicas("ingress") == before[1]
    server.wait_for(lambda: "half has started with the adapters ['tuned', 'later']" in server.log[earlier:], 30)


def test_ctrl_c_ends_the_cluster(server, cluster):
    script, *started_by_it = process_tree(cluster.pid)
    script.send_signal(signal.SIGINT)
    wait_until(lambda: not still_running(started_by_it), explain=lambda: str(still_running(started_by_it)))

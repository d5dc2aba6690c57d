"""serve_config.yaml, under the real `serve run`."""

import base64
import io
import json
import os
import re
import subprocess
import sys

import av
import httpx
import pytest
from PIL import Image

from tests.support.server import ROOT, has_traceback, wait_until

# These appear once a replica is lost or an adapter is loaded. test_many_nodes.py and test_releases.py scrape them.
LATER = {"ray_modelyard_retries_total", "ray_modelyard_adapter_loads_total"}
ANSWERED_IMAGES = ("ray_modelyard_requests_total", 'model="vision".*outcome="ok"')


def ask(server, model, content, **options):
    body = {"model": model, "messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 24}
    return httpx.post(f"{server.url}/v1/chat/completions", json=body | options, timeout=300)


def answer(reply):
    assert reply.status_code == 200, reply.text
    if reply.text.startswith("data:"):
        chunks = [json.loads(data) for data in re.findall(r"^data: (\{.*)", reply.text, re.MULTILINE)]
        return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    return reply.json()["choices"][0]["message"]["content"]


def question_about(kind, data, text):
    url = f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
    return [{"type": f"{kind}_url", f"{kind}_url": {"url": url}}, {"type": "text", "text": text}]


def picture(colour):
    file = io.BytesIO()
    Image.new("RGB", (640, 480), colour).save(file, "JPEG")
    return question_about("image", file.getvalue(), "What colour is this image? Answer in one word.")


def video(colour):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=4, width=160, height=120)
        for _ in range(8):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (160, 120), colour))))
        container.mux(stream.encode())
    return question_about("video", file.getvalue(), "What colour is the screen in this video?")


def test_every_model_is_ready_on_the_batching_engine(shipped):
    infos = [shipped.info(name) for name in ("t5", "chat", "vision")]
    assert {(info["state"], info["engine"], info["replicas"]) for info in infos} == {("ready", "batched", 1)}


def test_the_log_shows_each_model_loading_and_then_the_url(shipped):
    before, _ = shipped.log.split(f"modelyard is serving at {shipped.url} (t5: ready, chat: ready, vision: ready)")
    assert "models run on: " in before
    assert all(f"{name}: starting" in before and f"Loaded {name} in" in before for name in ("t5", "chat", "vision"))
    assert "without a key" not in shipped.log


def test_the_request_in_the_log_works(shipped):
    command = re.findall(r"curl http.*", shipped.log)[-1]
    reply = json.loads(subprocess.check_output(f"{command} --silent", shell=True, timeout=300))
    assert reply["model"] == "chat"
    assert "Paris" in reply["choices"][0]["message"]["content"]


def test_t5_translates(shipped):
    body = {"inputs": "Translate English to German: The house is big."}
    reply = httpx.post(f"{shipped.url}/models/t5", json=body, timeout=300)
    assert reply.json() == [{"generated_text": "Das Haus ist groß."}]


def test_chat_streams_its_plain_answer(shipped):
    plain, streamed = (answer(ask(shipped, "chat", "What is the capital of Italy?", stream=s)) for s in (False, True))
    assert "Rome" in plain
    assert streamed == plain


@pytest.mark.parametrize(("colour", "stream"), [("red", False), ("blue", True)])
def test_vision_sees_a_colour(shipped, colour, stream):
    assert colour in answer(ask(shipped, "vision", picture(colour), stream=stream)).lower()


def test_vision_sees_a_video(shipped):
    assert "green" in answer(ask(shipped, "vision", video("green"))).lower()


def test_the_pools_refusal_reaches_the_caller(shipped):
    reply = ask(shipped, "vision", question_about("image", b"no picture at all", "What is this?"))
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith("image 1:")
    shipped.wait_for(lambda: "vision: invalid" in shipped.log)
    assert not has_traceback(shipped.log), shipped.log


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has SCHED_BATCH")
def test_a_ray_that_the_command_started_runs_in_the_background(shipped):
    command, *started = shipped.processes()
    daemons = [process for process in started if process.name() in ("raylet", "gcs_server")]
    assert len(daemons) == 2
    for process in (*daemons, *shipped.replicas("ingress")):
        assert {os.sched_getscheduler(thread.id) for thread in process.threads()} == {os.SCHED_BATCH}
    assert os.sched_getscheduler(command.pid) == os.sched_getscheduler(0)


def test_the_ingress_has_not_loaded_torch(shipped):
    def has_torch(deployment):
        [process] = shipped.replicas(deployment)
        return any("libtorch" in region.path for region in process.memory_maps())

    assert has_torch("chat")
    assert not has_torch("ingress")


def test_every_metric_in_the_dashboard_and_the_docs_is_scraped(shipped):
    dashboard = json.loads((ROOT / "cluster/grafana.json").read_text())
    named = set(re.findall(r"\bray_\w+", json.dumps(dashboard)))
    documented = set(re.findall(r"`(ray_\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    ours = {name for name in documented if "modelyard" in name}
    assert {re.sub("_bucket$", "", name) for name in named if "modelyard" in name} == ours
    named |= documented - ours
    for _ in range(2):
        answer(ask(shipped, "vision", picture("white"), max_tokens=2))
        answer(ask(shipped, "chat", "Count to ten. " * 8, max_tokens=2))
    answer(ask(shipped, "chat", "Repeat this exactly: The ferry left the harbour at dawn.", max_tokens=10))  # drafts
    named -= LATER

    def missing():
        """Each process reports in its own time, so one scrape may lack what the next has."""
        exported = shipped.metrics()
        wanted = {(metric, "") for metric in named} | {ANSWERED_IMAGES}
        for query in (target["expr"] for panel in dashboard["panels"] for target in panel["targets"]):
            metric = re.search(r"ray_\w+", query)[0]
            grouped = re.search(r"by \((.*?)\)", query)[1].split(", ")
            labels = [f'{label}="' for label in grouped] + re.findall(r'\w+="\w+"', query)
            wanted |= {(metric, label) for label in labels if metric not in LATER}
        return [each for each in wanted if not re.search(r"^{}\{{.*{}".format(*each), exported, re.MULTILINE)]

    wait_until(lambda: not missing(), explain=lambda: f"not scraped: {missing()}")


def test_the_readmes_requests_give_the_replies_that_it_shows(shipped):
    readme = (ROOT / "README.md").read_text().replace("http://127.0.0.1:8000", shipped.url)
    command, shown = re.search(r"```sh\n(curl .*?)\n```\s+```json\n(.*?)\n```", readme, re.DOTALL).groups()
    assert subprocess.check_output(f"{command} --silent", shell=True, timeout=300).decode() == shown
    script = re.search(r"```python\n(.*?)\n```", readme, re.DOTALL)[1]
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=300)
    assert printed.strip() == script.rpartition("# ")[2]

"""One `serve run` with a small model, handlers, models that cannot load, and a key."""

import asyncio
import site
import textwrap
import time
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from tests.support.server import has_traceback, running_server, wait_until

KEY = {"Authorization": "Bearer sesame"}
CAPACITY = 4
WHEEL = "./greeting-1.0-py3-none-any.whl"
SHORT = {"model": "tiny", "prompt": "a secret prompt", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 30_000}
HANDLER = """
    import os, pathlib, time
    import greeting

    class EndpointHandler:
        def __init__(self, path):
            while not pathlib.Path(path, "go").exists():
                time.sleep(0.1)

        def __call__(self, data):
            return {"text": greeting.WORD + data["inputs"], "threads": os.environ["OMP_NUM_THREADS"]}
"""


def write_handler(folder, requirement):
    folder.mkdir()
    (folder / "handler.py").write_text(textwrap.dedent(HANDLER))
    (folder / "requirements.txt").write_text(f"--no-index\n{requirement}\n")
    with zipfile.ZipFile(folder / "greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "WORD = 'hello '")
        wheel.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greeting-1.0.dist-info/RECORD", "")
    return {"family": "handler", "source": str(folder)}


def thin_python(folder):
    """Ray copies the whole virtual environment for a requirements.txt, so give it one that only points at ours."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(
        "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    )
    return str(folder / "bin/python")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("one-node")


@pytest.fixture(scope="module")
def server(folder, tiny_model):
    models = {
        "tiny": {"family": "causal", "source": str(tiny_model), "max_batch": 2, "max_queue": 2, "threads": 1},
        "absent": {"family": "causal", "source": str(folder / "absent")},
        "own.code": write_handler(folder / "good", WHEEL),
        # Only one test wakes it, so it is still to load whenever that test runs.
        "held": write_handler(folder / "held", WHEEL) | {"threads": 3, "autoscaling": {"min_replicas": 0}},
        "uninstallable": write_handler(folder / "bad", "no-such-package"),
    }
    (folder / "good/go").touch()
    python = thin_python(folder / "venv")
    with running_server({"models": models}, {"MODELYARD_API_KEY": "sesame"}, python=python) as server:
        server.wait_for(lambda: "uninstallable: failed)" in server.log and "absent: failed," in server.log)
        yield server


@pytest.fixture(scope="module")
def client(server):
    with httpx.Client(base_url=server.url, headers=KEY, timeout=300) as client:
        yield client


def test_an_early_request_waits_for_a_handler_and_its_requirements(server, client, folder):
    with ThreadPoolExecutor() as pool:
        early = pool.submit(client.post, "/models/held", json={"inputs": "you"})
        server.wait_for(lambda: "held: starting" in server.log)
        assert server.info("held", headers=KEY)["state"] == "loading"
        assert not early.done()
        (folder / "held/go").touch()
        assert early.result().json() == {"text": "hello you", "threads": "3"}
    assert server.info("held", headers=KEY)["engine"] == "handler"


@pytest.mark.parametrize(
    ("name", "reason"),
    [("absent", "the folder 'absent' does not exist"), ("uninstallable", "its requirements could not be installed")],
)
def test_a_model_that_cannot_load_says_why_and_the_others_serve(server, client, name, reason):
    reply = client.post(f"/models/{name}", json={"inputs": "x"})
    assert (reply.status_code, "retry-after" in reply.headers) == (503, True)
    assert reason in reply.json()["error"]
    assert "Traceback" not in reply.text and "/tmp" not in reply.text
    assert reason in server.info(name, headers=KEY)["reason"]
    server.wait_for(lambda: f"{name}: failed to load: {reason}" in server.log)
    assert client.post("/v1/completions", json=SHORT).json()["usage"]["completion_tokens"] == 8


def test_the_key_comes_from_the_environment(server):
    assert httpx.post(f"{server.url}/v1/completions", json=SHORT).status_code == 401
    assert httpx.get(f"{server.url}/health").status_code == 200
    assert "sesame" not in server.log


def test_refusals_cross_ray_intact_and_leave_no_traceback(server, client):
    before = len(server.log)
    for stream in (False, True):
        reply = client.post("/v1/completions", json=SHORT | {"prompt": "word " * 40_000, "stream": stream})
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
    reply = client.post("/models/own.code", json={"inputs": 1})
    assert (reply.status_code, reply.json()["error"]) == (400, 'can only concatenate str (not "int") to str')
    server.wait_for(lambda: "own.code: invalid" in server.log[before:])
    assert not has_traceback(server.log[before:])


def test_a_stall_of_rays_gcs_fails_no_request(server, client):
    before = len(server.log)
    [gcs] = [process for process in server.processes() if "gcs_server" in " ".join(process.cmdline()[:1])]
    gcs.suspend()
    try:
        time.sleep(4)
        assert client.post("/models/own.code", json={"inputs": "you"}, timeout=20).json()["text"] == "hello you"
    finally:
        gcs.resume()
    assert client.post("/v1/completions", json=SHORT).status_code == 200
    server.wait_for(lambda: "Deadline Exceeded" in server.log[before:], 30)
    log = server.log[before:]
    assert not has_traceback(log), log
    assert has_traceback(log.replace("Deadline Exceeded", "Another cause"))


def test_the_log_has_the_request_id_and_not_the_prompt(server, client):
    reply = client.post("/v1/completions", json=SHORT)
    [request_id] = reply.headers.get_list("x-request-id")
    server.wait_for(lambda: f"{request_id} -- tiny: ok" in server.log)
    assert "a secret prompt" not in server.log


def test_a_list_of_prompts_and_tokenizing_go_through_the_router(client):
    choices = client.post("/v1/completions", json=SHORT | {"prompt": ["a", "b", "a"]}).json()["choices"]
    assert choices[0]["text"] == choices[2]["text"] != choices[1]["text"]
    tokens = client.post("/models/tiny/tokenize", json={"inputs": "Hello world"}).json()
    assert [token["text"] for token in tokens] == ["Hello", " world"]


async def test_lists_that_were_admitted_are_answered_whole_although_the_queue_is_short(server):
    async with httpx.AsyncClient(base_url=server.url, headers=KEY, timeout=300) as crowd:
        body = SHORT | {"prompt": [f"prompt {index}" for index in range(40)], "max_tokens": 2}
        replies = await asyncio.gather(*(crowd.post("/v1/completions", json=body) for _ in range(CAPACITY)))
    assert [(reply.status_code, len(reply.json()["choices"])) for reply in replies] == [(200, 40)] * CAPACITY


def fills_the_batch(client):
    """Whether two streams get a first token, which they cannot while abandoned requests hold the batch."""
    with ExitStack() as stack:
        body = ENDLESS | {"stream": True}
        streams = [stack.enter_context(client.stream("POST", "/v1/completions", json=body, timeout=20)) for _ in "12"]
        return all(stream.status_code == 200 for stream in streams)


@pytest.mark.parametrize("stream", [False, True])
async def test_overload_is_refused_and_disconnects_free_every_place(server, client, stream):
    expected = client.post("/v1/completions", json=SHORT).json()["choices"]
    before = len(server.log)
    async with httpx.AsyncClient(base_url=server.url, headers=KEY, timeout=300) as crowd:
        body = ENDLESS | {"stream": stream}
        requests = [asyncio.create_task(crowd.post("/v1/completions", json=body)) for _ in range(10 * CAPACITY)]
        finishing = asyncio.as_completed(requests)
        for _ in range(9 * CAPACITY):
            refusal = await next(finishing)
            assert (refusal.status_code, "retry-after" in refusal.headers) == (429, True)
        assert "max_queue" in refusal.text
        assert (await crowd.get("/health")).status_code == 200
        assert (await crowd.get("/models/tiny/info")).json()["state"] == "ready"
        assert (await crowd.post("/models/own.code", json={"inputs": "x"})).status_code == 200
        assert sum(request.cancel() for request in requests) == CAPACITY  # two running and two queued
        await asyncio.gather(*requests, return_exceptions=True)
    wait_until(lambda: fills_the_batch(client), 20)
    assert wait_until(lambda: client.post("/v1/completions", json=SHORT).json().get("choices")) == expected
    assert not has_traceback(server.log[before:])

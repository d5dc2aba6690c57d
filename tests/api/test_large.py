"""Heavy requests: which are offloaded, that they get the same replies, and that the ingress never reads their bulk."""

import asyncio
import gc
import json
import pickle
import re
import weakref
from contextlib import asynccontextmanager, closing
from dataclasses import replace

import httpx
import pytest

from deployments.api import body as body_module
from deployments.api import configure, weight, wire
from deployments.api.app import MODEL_ROUTES
from deployments.config import Settings
from deployments.offload.relay import OffloadProcess, offload_heavy_requests
from deployments.protocol import AdapterSource, Event, Finish, MediaSource, Token
from deployments.protocol.errors import Overloaded
from deployments.protocol.events import PACKED_TOKENS, outline_of, to_batch
from deployments.protocol.packed import Packed, pack, unpack
from deployments.serving import memory
from deployments.serving.affinity import prefix_hashes
from tests.api.scripted import MODELS, PROMPT, TOOLS, USER, ScriptedBackend, events, make_app, word

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PADDING = b" " * weight.BODY_BYTES  # makes any JSON body heavy, and changes nothing in it
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
LOOKING = [{"role": "user", "content": ["Look. " * 100, PICTURE, "What is it?"]}]
SCORED = {"logprobs": True, "top_logprobs": 2}
STREAM = {"stream": True}
REQUESTS = [
    (CHAT, {"messages": USER, "tools": TOOLS, "n": 2, "max_tokens": 9} | SCORED),
    (CHAT, {"messages": LOOKING, "model": "eyes"} | STREAM),
    (CHAT, {"messages": USER, "top_p": 2}),
    (CHAT, {"messages": USER, "model": "absent"}),
    (COMPLETIONS, {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 1}),
    (COMPLETIONS, {"prompt": "Hi", "echo": True} | STREAM),
    ("/v1/responses", {"input": "Hi", "instructions": "Be kind."}),
    ("/v1/responses", {"input": "Hi"} | STREAM),
    ("/v1/messages", {"messages": USER, "max_tokens": 9}),
    ("/v1/messages", {"messages": USER, "max_tokens": 9} | STREAM),
    ("/v1/messages/count_tokens", {"messages": USER}),
    ("/generate", {"inputs": "Hi", "details": True, "decoder_input_details": True}),
    ("/generate_stream", {"inputs": "Hi", "top_n_tokens": 2}),
    ("/tokenize", {"inputs": "Hi"}),
    ("/", {"inputs": ["a", "b"]}),
    ("/models/summary?max_new_tokens=5", {"inputs": "Hi"}),
    ("/models/custom?threshold=1", {"inputs": [1, {"a": None}]}),
    ("/v1/embeddings", {"model": "vectors", "input": ["a", [1, 2]], "encoding_format": "base64"}),
    ("/embed", {"model": "vectors", "inputs": "a"}),
    ("/v1/rerank", {"model": "judge", "query": "a", "documents": ["b", "c"]}),
    ("/v2/rerank", {"model": "judge", "query": "a", "documents": []}),
    ("/rerank", {"model": "judge", "query": "a", "texts": ["b", "c"]}),
    ("/predict", {"model": "judge", "inputs": ["a", "b"]}),
]


class CountingProcess(OffloadProcess):
    links = 0

    async def connect(self):
        self.links += 1
        return await super().connect()


@pytest.fixture(scope="module")
def shared_process():
    with closing(CountingProcess()) as process:
        yield process


@pytest.fixture
def process(shared_process):
    shared_process.links = 0
    return shared_process


def offloading(backend, process, **settings):
    app = make_app(backend, **settings)
    offload_heavy_requests(app, process)
    return app


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")


@pytest.fixture
def client(backend, process):
    return client_of(offloading(backend, process))


def padded(body):
    return json.dumps(body).encode() + PADDING


def comparable(reply):
    text = re.sub(r'(?<=[-_])[0-9a-f]{24}"|"created(_at)?":\d+', "", reply.text)
    return reply.status_code, reply.headers["content-type"], text


def opened(call):
    """A call to the backend as a replica would read it, less its random ids."""
    model, request, media = call
    if hasattr(request, "body"):
        return model, replace(request, body=unpack(request.body))
    if hasattr(request, "inputs"):
        return model, replace(request, inputs=unpack(request.inputs))
    sources = [replace(source, reference=unpack(source.reference)) for source in media]
    return model, replace(request, prompt=unpack(request.prompt), id="", list_id=None), sources


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def test_the_requests_here_cover_every_route():
    assert {path or "/" for method, path, _ in MODEL_ROUTES if method == "POST"} <= {path for path, _ in REQUESTS}


@pytest.mark.parametrize(("path", "body"), REQUESTS)
async def test_a_heavy_body_is_parsed_elsewhere_and_answered_alike(client, backend, process, monkeypatch, path, body):
    light = await client.post(path, json=body)
    asked, backend.calls = backend.calls, []
    assert process.links == 0
    monkeypatch.delattr(body_module, "decode")
    heavy = await client.post(path, content=padded(body))
    assert process.links == 1
    assert comparable(heavy) == comparable(light)
    assert list(map(opened, backend.calls)) == list(map(opened, asked))
    for _, request, media in backend.calls:
        bulk = next(getattr(request, name) for name in ("body", "inputs", "prompt") if hasattr(request, name))
        assert all(isinstance(each, Packed) for each in (bulk, *(source.reference for source in media)))


@pytest.mark.parametrize(
    ("path", "body", "is_heavy"),
    [
        (CHAT, {"messages": USER}, False),
        (CHAT, {"messages": USER, "max_tokens": 32768}, False),
        (CHAT, {"messages": USER, "n": 32} | STREAM, False),
        (CHAT, {"messages": USER, "n": 32, "max_tokens": 100}, False),
        (CHAT, {"messages": USER, "n": 32, "max_tokens": 1000}, True),
        (CHAT, {"messages": USER, "max_tokens": 400, "logprobs": True, "top_logprobs": 20}, False),
        (CHAT, {"messages": USER, "max_tokens": 800, "logprobs": True, "top_logprobs": 20}, True),
        (CHAT, {"messages": USER} | SCORED | STREAM, True),
        (CHAT, {"messages": USER, "metadata": [{}] * 6000}, True),
        (CHAT, {"messages": [{"role": "user", "content": "word " * 100_000}]}, False),
        (COMPLETIONS, {"prompt": [7] * 20_000}, True),
        (COMPLETIONS, {"prompt": "word " * 200, "echo": True, "logprobs": 20, "max_tokens": 0}, True),
        (COMPLETIONS, {"prompt": ["a"] * 20, "max_tokens": 1000}, True),
        ("/", {"inputs": "word " * 100_000, "n": 8, "max_new_tokens": 1, "return_full_text": True}, True),
        ("/", {"inputs": ["a"] * 8, "max_new_tokens": 1, "chat_template_kwargs": {"a": "word " * 100_000}}, True),
        ("/generate", {"inputs": "Hi", "details": True}, False),
        ("/tokenize", {"inputs": "a" * 4000}, False),
        ("/tokenize", {"inputs": "世" * 4000}, True),
    ],
)
async def test_what_is_offloaded(client, backend, process, path, body, is_heavy):
    assert (await client.post(path, json=body)).status_code == 200
    assert process.links == is_heavy
    prompts = body.get("prompt", body.get("inputs"))
    listed = isinstance(prompts, list) and isinstance(prompts[0], str)
    assert len(backend.calls) == (len(prompts) if listed else path != "/tokenize")  # nothing ran twice


async def test_a_raw_image_is_offloaded(client, backend):
    image = b"\x89PNG\r\n\x1a\n" + bytes(weight.BODY_BYTES)
    assert (await client.post("/models/eyes", content=image)).status_code == 200
    assert isinstance(backend.media[0].reference, Packed)
    assert opened(backend.calls[0])[2] == [MediaSource("image", image)]


async def test_the_router_sees_the_same_prefix_in_a_packed_prompt(client, backend):
    body = {"messages": LOOKING, "model": "eyes"}
    await client.post(CHAT, json=body)
    await client.post(CHAT, content=padded(body))
    light, heavy = (request.prompt for _, request, _ in backend.calls)
    unreadable = replace(heavy, data=b"")
    assert prefix_hashes(unreadable, [b"cat"]) == prefix_hashes(light, [b"cat"]) != prefix_hashes(light, [b"dog"])


class PackingBackend(ScriptedBackend):
    """Sends events as a replica does."""

    async def generate(self, model, request, media):
        async for batch in super().generate(model, request, media):
            self.sent = to_batch(batch)
            yield self.sent


async def test_a_large_reply_crosses_the_ingress_packed_and_in_pieces(process, monkeypatch):
    backend, sizes = PackingBackend(), []
    backend.script = [word("many")] * 1000
    body = {"messages": USER, "logprobs": True, "top_logprobs": 20}
    expected = await client_of(make_app(backend)).post(CHAT, json=body)
    app = offloading(backend, process)

    async def watched(scope, receive, send):
        await app(scope, receive, lambda message: sizes.append(len(message.get("body", b""))) or send(message))

    monkeypatch.delattr("deployments.api.call.unpack")
    monkeypatch.delattr(wire, "encode")
    reply = await client_of(watched).post(CHAT, json=body)
    assert isinstance(backend.sent, Packed)
    assert comparable(reply) == comparable(expected)
    assert max(sizes) == wire.PIECE_BYTES < sum(sizes)


def test_a_batch_is_packed_only_if_large_and_its_outline_can_resume_a_stream():
    token = Token(7, b"a", False, -1.0, alternatives=(Token(8, b"b", False, -2.0),) * PACKED_TOKENS)
    finish = Finish("length", 3, 3)
    batch = [Event(0, token, prompt=PROMPT, queue_seconds=1), Event(0, token), Event(1, token)]
    batch.append(Event(0, token, finish=finish))
    small = [word("a")]
    assert to_batch(small) is small
    packed = pickle.loads(pickle.dumps(to_batch(batch)))
    assert unpack(packed) == batch
    bare = Token(7, b"a", False, -1.0)
    assert outline_of(packed) == [Event(0, bare), Event(1, bare), Event(0, bare, finish=finish)]
    assert outline_of(packed)[0].queue_seconds == unpack(packed)[0].queue_seconds == 1


async def test_errors_of_the_backend_keep_their_meaning(client, backend, caplog):
    backend.fail_after = (0, Overloaded("Full."))
    refused = await client.post(CHAT, content=padded({"messages": USER}))
    assert (refused.status_code, refused.json()["error"]["message"]) == (429, "Full.")
    backend.fail_after = (1, KeyError("secret"))
    broken = await client.post(CHAT, content=padded({"messages": USER} | STREAM))
    assert events(broken)[-1]["error"]["message"].startswith("Internal error")
    assert "secret" not in broken.text and "KeyError: 'secret'" in caplog.text


async def test_a_list_holds_its_place_until_its_client_leaves(client, backend):
    places = []

    @asynccontextmanager
    async def admit_list(model, name):
        places.append(model)
        try:
            yield
        finally:
            places.remove(model)

    backend.admit_list, backend.hang_after = admit_list, 0
    posting = asyncio.create_task(client.post(COMPLETIONS, content=padded({"prompt": ["a", "b"]})))
    await until(lambda: backend.running == 2)
    assert places == ["chat"]
    posting.cancel()
    await asyncio.wait([posting])
    assert (backend.running, places) == (0, [])


async def test_the_deadline_ends_an_offloaded_request(backend, process):
    backend.hang_after = 0
    client = client_of(offloading(backend, process, limits={"request_seconds": 0.2}))
    assert (await client.post(CHAT, content=padded({"messages": USER}))).status_code == 504
    assert (process.links, backend.running) == (1, 0)


async def test_the_reply_cache_and_the_settings_last_until_a_release(backend, process):
    app = offloading(backend, process)
    client, body = client_of(app), padded({"prompt": "Hi", "n": 2})
    for _ in range(2):
        assert (await client.post("/models/dsp", content=body)).status_code == 200
    assert len(backend.calls) == 1
    configure(app, Settings.model_validate({"models": MODELS, "limits": {"n": 1}}))
    assert "limits.n" in (await client.post("/models/dsp", content=body)).text


async def test_the_death_of_the_process_fails_its_requests_and_no_later_one(client, backend, process):
    backend.hang_after = 0
    posting = asyncio.create_task(client.post(CHAT, content=padded({"messages": USER})))
    await until(lambda: backend.running)
    process.process.kill()
    reply = await posting
    assert (reply.status_code, backend.running) == (503, 0)
    process.process.wait()
    backend.hang_after = None
    assert (await client.post(CHAT, content=padded({"messages": USER}))).status_code == 200


async def test_the_process_ends_with_the_ingress(client, process):
    await client.post(CHAT, content=padded({"messages": USER}))
    process._control.close()  # as the operating system does when the ingress dies
    assert process.process.wait(60) == 0


class Cycle:
    def __init__(self, size):
        self.itself, self.data = self, b"x" * size


@pytest.mark.parametrize("size", [0, 16 * memory.GROWTH_BYTES])
async def test_memory_is_given_back_only_after_a_request_that_took_some(monkeypatch, size):
    trims = []
    monkeypatch.setattr(memory, "DELAY_SECONDS", 0)
    monkeypatch.setattr(memory, "_trim", lambda: trims.append(garbage()))
    gc.disable()
    try:
        with pytest.raises(KeyError), memory.MemoryReturn().after_request():
            garbage = weakref.ref(Cycle(size))
            raise KeyError
        await asyncio.sleep(0.01)
        await asyncio.get_running_loop().shutdown_default_executor()
        assert trims == ([None] if size else [])  # None: the cycle had been collected
    finally:
        gc.enable()


@pytest.mark.parametrize(("prompt", "expected"), [("Hi", []), (pack("Hi"), ["trimmed"])])
async def test_a_model_gives_memory_back_only_after_a_heavy_request(monkeypatch, prompt, expected):
    trims = []
    monkeypatch.setattr(memory, "DELAY_SECONDS", 0)
    monkeypatch.setattr(memory, "_trim", lambda: trims.append("trimmed"))
    with memory.ModelMemoryReturn().after_heavy_request(prompt):
        cache = Cycle(16 * memory.GROWTH_BYTES)
    await asyncio.sleep(0.01)
    await asyncio.get_running_loop().shutdown_default_executor()
    assert cache.data and trims == expected


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_packed_value_can_be_passed_on_again_and_again(protocol):
    packed = pack(["é" * 100_000], outline=3)
    for _ in range(2):
        beside = []
        data = pickle.dumps(packed, protocol, **({"buffer_callback": beside.append} if protocol == 5 else {}))
        assert (len(data) < 1000) == (protocol == 5)
        packed = pickle.loads(data, buffers=beside)
    assert (unpack(packed), packed.outline) == (["é" * 100_000], 3)


async def test_an_offloaded_request_gets_the_released_version_of_its_adapter(backend, process):
    app = offloading(backend, process)
    settings = Settings.model_validate({"models": {"chat": MODELS["chat"] | {"adapters": {"legal": "/legal"}}}})
    for stamp in "12":
        configure(app, settings, {"legal": (adapter := AdapterSource("legal", "/legal", stamp=stamp))})
        reply = await client_of(app).post(COMPLETIONS, content=padded({"model": "legal", "prompt": ["a", "b"]}))
        assert (reply.json()["model"], backend.calls[-1][0], backend.request.adapter) == ("legal", "chat", adapter)
    assert process.links == 2

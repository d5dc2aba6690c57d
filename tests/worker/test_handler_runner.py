import asyncio
import base64
import io
import json
import sys
import textwrap
import threading

import pytest
from PIL import Image

from deployments.config import Limits, ModelSettings
from deployments.loading.requirements import read_requirements
from deployments.protocol import HandlerCall
from deployments.protocol.errors import HandlerFailed, InvalidRequest, LoadFailed
from deployments.worker.handler_runner import Handler
from tests.support.server import wait_until


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Makes a repository whose handler's __call__ has this body."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(body, file="handler.py", name="EndpointHandler"):
        head = f"class {name}:\n def __init__(self, path):\n  self.path = path\n def __call__(self, data):\n"
        (tmp_path / file).write_text(head + textwrap.indent(textwrap.dedent(body), "  "))
        return Handler(tmp_path)

    yield load
    for module in ("handler", "pipeline", "neighbour"):
        sys.modules.pop(module, None)


async def ask(handler, body=None, kind="json"):
    return json.loads(await handler.call(HandlerCall(kind, body), Limits()))


async def test_it_gets_its_folder_its_neighbours_and_the_whole_body(load, tmp_path):
    (tmp_path / "neighbour.py").write_text("VALUE = 7")
    handler = load("import neighbour; return [self.path, neighbour.VALUE, data]")
    assert await ask(handler, {"inputs": "x", "extra": 1}) == [str(tmp_path), 7, {"inputs": "x", "extra": 1}]


async def test_pipeline_py_serves_too(load):
    assert await ask(load("return 'old'", "pipeline.py", "PreTrainedPipeline")) == "old"


async def test_raw_bodies(load):
    handler = load("x = data['inputs']; return x.hex() if isinstance(x, bytes) else [x.size, x.getpixel((0, 0))]")
    png = io.BytesIO()
    Image.new("RGB", (3, 2), "red").save(png, "PNG")
    assert await ask(handler, png.getvalue(), "image") == [[3, 2], [255, 0, 0]]
    assert await ask(handler, b"\x01\x02", "audio") == "0102"
    with pytest.raises(InvalidRequest):
        await ask(handler, b"not a picture", "image")


async def test_arrays_become_lists_and_images_base64_png(load):
    handler = load("""
        import numpy as np; from PIL import Image
        return {"a": np.eye(2), "n": np.float32(0.5), "nan": np.array([np.nan]), "i": Image.new("RGB", (1, 1), "blue")}
    """)
    reply = await ask(handler)
    image = Image.open(io.BytesIO(base64.b64decode(reply.pop("i"))))
    assert (image.format, image.getpixel((0, 0))) == ("PNG", (0, 0, 255))
    assert reply == {"a": [[1, 0], [0, 1]], "n": 0.5, "nan": [None]}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "raise ValueError('see /v1/users or https://example.org/tmp/a')",
            "see /v1/users or https://example.org/tmp/a",
        ),
        ("open(self.path + '/weights/a.bin')", "[Errno 2] No such file or directory: 'weights/a.bin'"),
        ("open('/usr/absent/b.bin')", "[Errno 2] No such file or directory: 'b.bin'"),
        ("raise SystemExit", "the handler called sys.exit()"),
        ("import sys; sys.exit(3)", "the handler called sys.exit(3)"),
        ("import sys; sys.exit('no card')", "the handler called sys.exit('no card')"),
        ("return object()", "the handler's result cannot be sent as JSON: it holds a value of type object"),
    ],
)
async def test_a_failure_has_the_handlers_message_and_no_local_path(load, body, message):
    with pytest.raises(HandlerFailed) as caught:
        await ask(load(body))
    assert str(caught.value) == message


async def test_calls_run_one_at_a_time_and_a_cancelled_one_never_does(load):
    handler = load("""
        import time
        log = self.__dict__.setdefault("log", [])
        log.append(data); time.sleep(0.2); log.append(data)
        return log
    """)
    first, dropped, last = (asyncio.create_task(ask(handler, number)) for number in (1, 2, 3))
    await asyncio.sleep(0)
    dropped.cancel()
    assert await asyncio.gather(first, last) == [[1, 1], [1, 1, 3, 3]]


async def test_a_call_is_overdue_only_while_it_runs_past_its_time(load):
    handler = load("data.wait()")
    gate = threading.Event()
    call = asyncio.create_task(handler.call(HandlerCall("json", gate), Limits(request_seconds=0.01)))
    try:
        await asyncio.to_thread(wait_until, handler.is_overdue, 10)
    finally:
        gate.set()
    await call
    assert not handler.is_overdue()


def test_what_cannot_load_says_why(load, tmp_path):
    with pytest.raises(LoadFailed, match=r"neither handler\.py nor pipeline\.py"):
        Handler(tmp_path)
    with pytest.raises(LoadFailed, match="defines no class EndpointHandler"):
        load("pass", name="Other")
    with pytest.raises(LoadFailed, match=r"handler\.py raised SyntaxError"):
        load("def")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_requirements_install_from_any_directory(tmp_path, encoding):
    (tmp_path / "wheels").mkdir()
    (tmp_path / "wheels/a-1-py3-none-any.whl").touch()
    (tmp_path / "more.txt").write_text("wheels\n")  # a package's name, although a folder has it too
    text = "# note\r\n./wheels/a-1-py3-none-any.whl\r\n\r\n--find-links wheels\r\nb==2  # why\r\n-r more.txt\r\n"
    (tmp_path / "requirements.txt").write_bytes(text.encode(encoding))
    assert read_requirements(ModelSettings(family="handler", source=str(tmp_path))) == [
        f"{tmp_path}/wheels/a-1-py3-none-any.whl",
        f"--find-links {tmp_path}/wheels",
        "b==2",
        "wheels",
    ]


def test_a_hub_repositorys_requirements_are_read_without_its_weights(tmp_path, monkeypatch):
    def download(repository, revision, allow_patterns):
        assert (repository, revision) == ("org/handler", "v2")
        assert "*.safetensors" not in allow_patterns
        (tmp_path / "requirements.txt").write_text("b==2")
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert read_requirements(ModelSettings(family="handler", source="org/handler", revision="v2")) == ["b==2"]

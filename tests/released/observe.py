"""Describes what the code offers its users. surface.yaml and settings.yaml hold the results for the released code.

A function returns a set wherever a later version may add members.
"""

import argparse
import inspect
import re
import tomllib
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest.mock import patch

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

import deployments
from deployments.cli.main import _parser
from deployments.config import Settings
from deployments.config.file import read_settings
from deployments.protocol import Event, ToolCall
from deployments.serving import metrics
from tests.api.scripted import EOS, TOOLS, USER, ScriptedBackend, connect, events, word

ROOT = Path(deployments.__file__).parent.parent
CHAT, COMPLETION, RESPONSE, INPUTS = {"messages": USER}, {"prompt": "Hi"}, {"input": "Hi"}, {"inputs": "Hi"}
BODIES = {"/v1/chat/completions": CHAT, "/v1/completions": COMPLETION, "/v1/responses": RESPONSE}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
DETAILS = {"details": True, "top_n_tokens": 1}
CHAT_DETAILS = CHAT | {"tools": TOOLS, "logprobs": True, "top_logprobs": 1}
# Each reply's path, and the body to POST, or None to GET.
REPLIES = {
    "chat": ("/v1/chat/completions", CHAT_DETAILS),
    "chat stream": ("/v1/chat/completions", CHAT_DETAILS | STREAM),
    "completion": ("/v1/completions", COMPLETION | {"logprobs": 0}),
    "completion stream": ("/v1/completions", COMPLETION | STREAM),
    "response": ("/v1/responses", RESPONSE | {"top_logprobs": 1}),
    "response stream": ("/v1/responses", RESPONSE | {"stream": True}),
    "generate": ("/generate", INPUTS | DETAILS | {"decoder_input_details": True, "best_of": 2, "do_sample": True}),
    "generate stream": ("/generate_stream", INPUTS | DETAILS),
    "tokenize": ("/tokenize", INPUTS),
    "reply as a list": ("/models/chat", INPUTS),
    "reply as an object": ("/models/llama", INPUTS),
    "reply as choices": ("/models/dsp", COMPLETION),
    "summary": ("/models/summary", INPUTS),
    "handler": ("/models/custom", INPUTS),
    "models": ("/v1/models", None),
    "model": ("/v1/models/chat", None),
    "info": ("/info", None),
    "health": ("/health", None),
    "model health": ("/models/chat/health", None),
    "OpenAI error": ("/v1/completions", COMPLETION | {"model": "absent"}),
    "Hugging Face error": ("/generate", {}),
}
# Clients branch on these fields, so their values are recorded and not only their types.
TAGS = {"object", "type", "role", "status", "state", "finish_reason", "error_type", "code"}


async def route(method, template):
    """The status and the media type of the reply to a valid request."""
    async with connect(ScriptedBackend()) as client:
        path = re.sub(r"\{(name|id)\}", "chat", template)
        if path.endswith("/{file}"):  # a folder of static files: ask for a script that its page loads
            page = await client.get("/" + path.split("/")[1])
            path = "/" + re.search(r'<script[^>]* src="/?([^"]+)"', page.text)[1]
            assert path.startswith(template.removesuffix("{file}"))
        body = BODIES.get(path.removeprefix("/models/chat"), INPUTS) if method == "POST" else None
        answer = await client.request(method, path, json=body)
    return f"{answer.status_code} {answer.headers.get('content-type', '').partition(';')[0]}".strip()


async def request_fields(path):
    async with connect(ScriptedBackend()) as client:
        document = (await client.get("/openapi.json")).json()
    reference = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    return set(document["components"]["schemas"][reference.rpartition("/")[2]]["properties"])


async def reply(name):
    path, body = REPLIES[name]
    backend = ScriptedBackend()
    call = ToolCall("weather", "{}")
    backend.script = [word("Hm", text="", reasoning="Hm"), word("Hello"), Event(0, EOS, calls=(call,))]
    async with connect(backend) as client:
        answer = await client.request("GET" if body is None else "POST", path, json=body)
    streamed = answer.headers["content-type"].startswith("text/event-stream")
    fields = {}
    for value in events(answer) if streamed else [answer.json()]:
        for field, kind in _fields(value, ()):
            fields.setdefault(field, set()).update(kind)
    return {"HTTP status": answer.status_code} | fields


def _fields(value, path):
    """Yields each field's path, in which * stands for a list's items, and the type of its value if that is a scalar."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(item, (*path, key))
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, (*path, "*"))
    if value is None or isinstance(value, dict | list):
        yield ".".join(path), []
    elif not path:
        yield "(plain event)", [f"={value}"]
    elif path[-1] in TAGS:
        yield ".".join(path), [f"={value}"]
    else:
        yield ".".join(path), ["number" if type(value) in (int, float) else type(value).__name__]


def config_keys(section=Settings, prefix=""):
    keys = {}
    for name, field in section.model_fields.items():
        types = list(_types_within(field.annotation))
        if nested := next((each for each in types if inspect.isclass(each) and issubclass(each, BaseModel)), None):
            keys |= config_keys(nested, f"{prefix}{name}." + ("*." if get_origin(field.annotation) is dict else ""))
            continue
        default = "(required)" if field.is_required() else field.get_default(call_default_factory=True)
        keys[prefix + name] = {"default": to_jsonable_python(default)}
        if values := {value for each in types if get_origin(each) is Literal for value in get_args(each)}:
            keys[prefix + name]["values"] = values
    return keys


def _types_within(annotation):
    yield annotation
    for argument in get_args(annotation):
        yield from _types_within(argument)


def settings(path):
    """Leaves out what equals its default, so that a new key changes nothing. `config_keys` covers the defaults."""
    [read] = read_settings(path)
    return {"default": read.default, "args": read.model_dump(mode="json", exclude_defaults=True)}


def commands(parser=None):
    parser = parser or _parser()
    found = {}
    for position, action in enumerate(sorted(parser._actions, key=lambda action: bool(action.option_strings))):
        if isinstance(action, argparse._SubParsersAction):
            found |= {name: commands(command) for name, command in action.choices.items()}
            continue
        usage = {"values": 1 if action.nargs is None else action.nargs, "required": action.required}
        if action.default not in (None, argparse.SUPPRESS):
            usage["default"] = action.default
        found |= {name: dict(usage) for name in action.option_strings or [f"argument {position + 1}"]}
    return found


def scripts():
    return set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"])


def make_targets():
    return set(re.findall(r"^([a-z][\w-]*):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE))


def metric_names():
    """Builds each class of the metrics module, with mocks in place of Ray's metric types."""
    with ExitStack() as stack:
        mocks = {kind: stack.enter_context(patch.object(metrics, kind)) for kind in ("Counter", "Gauge", "Histogram")}
        for _, owner in inspect.getmembers(metrics, inspect.isclass):
            if owner.__module__ == metrics.__name__:
                owner(*inspect.signature(owner).parameters)  # each argument is a label's value, so any text will do
    return {
        call.args[0]: {"type": kind, "labels": set(call.kwargs["tag_keys"])}
        for kind, mock in mocks.items()
        for call in mock.call_args_list
    }

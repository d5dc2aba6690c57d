"""The routes that describe the server and its models. None of them wakes a model."""

import asyncio
from dataclasses import asdict, replace
from importlib.metadata import version

from starlette.responses import Response

from deployments.api.call import Call, CurrentCall
from deployments.api.names import hub_id, resolve
from deployments.api.wire import Json, JsonReply
from deployments.config import ModelSettings
from deployments.protocol import AdapterStatus, ModelInfo, ModelStatus
from deployments.protocol.errors import Unavailable

VERSION = version("modelyard")


async def health() -> Response:
    """Tell that the ingress is alive. Needs no key."""
    return JsonReply({"status": "ok"})


async def model_health(call: CurrentCall) -> Response:
    """Tell whether a model is ready or asleep (200), or loading, failed or unable to read images (503)."""
    status = _as_seen_by(call, call.name, await call.backend.status(call.model))
    if status.state in ("loading", "failed"):
        raise Unavailable(
            f"The state of '{call.name}' is {status.state}" + (f": {status.reason}" if status.reason else ".")
        )
    if (pool := status.images) and pool.state in ("loading", "failed"):
        raise Unavailable(
            f"'{call.name}' cannot serve images: the state of the image pool is {pool.state}"
            + (f": {pool.reason}" if pool.reason else ".")
        )
    return JsonReply({"status": "ok", "state": status.state})


async def info(call: CurrentCall) -> Response:
    """Describe a model: its state, what it can do, its effective defaults and the limits, with TGI's fields."""
    model, limits = call.settings.models[call.model], call.settings.limits
    status = _as_seen_by(call, call.name, await call.backend.status(call.model))
    context = _context(model, status)
    loaded = status.info
    layers = [loaded.defaults, model.defaults] if loaded else [model.defaults]
    stated = (layer.model_dump(mode="json", exclude_none=True) for layer in layers)
    return JsonReply(
        {"name": call.name}
        | _summary(call, call.name, status)
        | ({key: getattr(loaded, key) for key in ("engine", "compiled", "fast_paths", "graph_sizes")} if loaded else {})
        | {
            "defaults": {key: value for layer in stated for key, value in layer.items()},
            "limits": limits.model_dump(),
            "model_id": hub_id(model.adapters.get(call.name, model.source)) or call.name,
            "model_sha": status.commit or (None if call.adapter else model.revision),
            "model_dtype": loaded and loaded.dtype,
            "model_device_type": loaded and loaded.device,
            "model_pipeline_tag": model.traits.pipeline_tag if model.task == "text-generation" else model.task,
            "max_concurrent_requests": model.max_batch + model.max_queue,
            "max_batch_size": model.max_batch,
            "tensor_parallel": model.tensor_parallel,
            "max_best_of": limits.n,
            "max_stop_sequences": limits.stops,
            "max_client_batch_size": limits.texts if model.traits.pools else limits.prompts,
            # TGI's clients need integers here, so 0 stands for a context that is not known yet.
            "max_input_tokens": context - (not model.traits.pools) if context else 0,
            "max_total_tokens": context or 0,
            "validation_workers": 1,
            "router": "modelyard",
            "version": VERSION,
        }
    )


async def list_models(call: CurrentCall) -> Response:
    """List the models and their adapters, each with its family, state and replicas. Under /models/NAME, that one."""
    names = [call.name] if "name" in call.http.path_params else list(call.settings.sources)
    return JsonReply({"object": "list", "data": await _cards(call, names)})


async def get_model(call: CurrentCall) -> Response:
    """Describe one model or adapter, by its name or its Hub id."""
    path = call.http.path_params
    [card] = await _cards(call, [resolve(call.settings, path.get("name", path["id"]))])
    return JsonReply(card)


async def _cards(call: Call, names: list[str]) -> list[Json]:
    models = {name: call.settings.model_of(name) or name for name in names}
    asked = list(dict.fromkeys(models.values()))  # once for a model, however many adapters it has
    statuses = dict(zip(asked, await asyncio.gather(*map(call.backend.status, asked)), strict=True))
    head = {"object": "model", "created": call.http.app.state.started, "owned_by": "modelyard"}
    return [
        {"id": name} | head | _summary(call, name, _as_seen_by(call, name, statuses[model]))
        for name, model in models.items()
    ]


def _as_seen_by(call: Call, name: str, status: ModelStatus) -> ModelStatus:
    """A model's status, as it holds for requests that ask for `name`. An adapter puts what is its own over it."""
    if name in call.settings.models:
        return status
    adapter = status.adapters.get(name, AdapterStatus())
    status = replace(status, commit=adapter.commit)
    if adapter.state == "failed":
        return replace(status, state="failed", reason=adapter.reason)
    if adapter.info and status.info:
        keys = ("engine", "defaults", "has_chat_template", "calls_tools", "thinks")
        own = {key: getattr(adapter.info, key) for key in keys}
        return replace(status, info=replace(status.info, **own))
    return status


def _summary(call: Call, name: str, status: ModelStatus) -> Json:
    parent = None if name in call.settings.models else call.settings.model_of(name)
    model, adapter = call.settings.models[parent or name], status.adapters.get(name, AdapterStatus())
    return {
        "parent": parent,
        "adapter": {"state": adapter.state, "replicas": adapter.replicas} if parent else None,
        "family": model.family,
        "default": name == call.settings.default,
        "state": status.state,
        "reason": status.reason,
        "replicas": status.replicas,
        "release": status.release and asdict(status.release),
        "has_chat_template": status.info and status.info.has_chat_template,
        "capabilities": _capabilities(model, status),
        "max_model_len": _context(model, status),
    } | (_pooling(status.info) if model.traits.pools else {})


def _pooling(loaded: ModelInfo | None) -> Json:
    """Each is null while no replica has loaded the model."""
    classifier = loaded and loaded.classifier
    return {
        "dimensions": loaded and loaded.dimensions,
        "prompt_names": loaded and loaded.prompt_names,
        "labels": classifier and classifier.labels,
    }


def _capabilities(model: ModelSettings, status: ModelStatus) -> Json:
    """Tools and thinking depend on the chat template, so they are null while no replica has loaded it."""
    if model.traits.interface != "generate":  # a handler takes no chats, whatever its own code can do
        return {"images": False, "tools": False, "thinking": False}
    return {
        "images": model.traits.reads_media,
        "tools": status.info and status.info.calls_tools,
        "thinking": status.info and status.info.thinks,
    }


def _context(model: ModelSettings, status: ModelStatus) -> int | None:
    return status.info.max_context if status.info else model.max_context

"""The table of routes, and the FastAPI application that serves them."""

import asyncio
import time
import uuid
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, RedirectResponse, Response
from starlette.staticfiles import StaticFiles

from deployments.api import info
from deployments.api.anthropic import routes as anthropic
from deployments.api.cors import Cors
from deployments.api.error_replies import NoSuchRoute, WrongMethod
from deployments.api.gateway import Gateway
from deployments.api.huggingface import routes as huggingface
from deployments.api.huggingface.cache import ReplyCache
from deployments.api.openai.chat import chat_completions
from deployments.api.openai.completions import completions
from deployments.api.openai.responses import responses
from deployments.api.openapi import Route, document
from deployments.api.pooling import cohere, hub, tei
from deployments.api.pooling.openai import embeddings
from deployments.config import Settings
from deployments.protocol import AdapterSource, Backend

PLAYGROUND = Path(__file__).parent.parent / "playground"

# Each of these is served under /models/NAME, and also at the root, where the request's body names the model.
MODEL_ROUTES: tuple[Route, ...] = (
    ("POST", "/v1/chat/completions", chat_completions),
    ("POST", "/v1/completions", completions),
    ("POST", "/v1/responses", responses),
    ("POST", "/v1/messages", anthropic.messages),
    ("POST", "/v1/messages/count_tokens", anthropic.count_tokens),
    ("POST", "/v1/embeddings", embeddings),
    ("POST", "/v1/rerank", cohere.rerank),
    ("POST", "/v2/rerank", cohere.rerank),
    ("GET", "/v1/models", info.list_models),
    ("GET", "/v1/models/{id:path}", info.get_model),
    ("POST", "", huggingface.predict),
    ("POST", "/generate", huggingface.generate),
    ("POST", "/generate_stream", huggingface.generate_stream),
    ("POST", "/tokenize", huggingface.tokenize),
    ("POST", "/embed", tei.embed),
    ("POST", "/rerank", tei.rerank),
    ("POST", "/predict", huggingface.predict_as_tei),
    ("GET", "/info", info.info),
)
ROUTES: tuple[Route, ...] = (
    *((method, path or "/", endpoint) for method, path, endpoint in MODEL_ROUTES),
    ("GET", "/health", info.health),
    *((method, "/models/{name}" + path, endpoint) for method, path, endpoint in MODEL_ROUTES),
    ("POST", "/models/{name}/pipeline/feature-extraction", hub.extract_features),
    ("POST", "/models/{name}/pipeline/sentence-similarity", hub.compare_sentences),
    ("GET", "/models/{name}/health", info.model_health),
)


def create_app(
    settings: Settings, backend: Backend, api_key: str | None = None, *, send_request_id: bool = True
) -> FastAPI:
    """Turn `send_request_id` off behind a proxy that adds X-Request-ID to replies itself, as Ray's does."""
    app = FastAPIOffline(
        title="modelyard",
        swagger_ui_parameters={"validatorUrl": None},  # otherwise the page sends our address to swagger.io
        redoc_url=None,
        static_url="/docs/static",
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_route},
    )
    app.state.backend = backend
    app.state.started = int(time.time())
    app.state.has_key = bool(api_key)
    app.state.open_requests = 0
    app.state.draining = False
    configure(app, settings)
    for method, path, endpoint in ROUTES:
        app.add_api_route(path, endpoint, methods=[method])
    app.add_route("/ui", _playground, include_in_schema=False)
    app.mount("/ui", StaticFiles(directory=PLAYGROUND, check_dir=False))

    app.add_middleware(Gateway, state=app.state, api_key=api_key, send_request_id=send_request_id)
    # Added last, so that it wraps the gateway: a CORS preflight request carries no API key, and error replies need the
    # CORS headers too.
    app.add_middleware(Cors, state=app.state)
    return app


def configure(app: FastAPI, settings: Settings, adapters: Mapping[str, AdapterSource] | None = None) -> None:
    """Requests that arrive from now on get these settings. `adapters` has their versions, from a release."""
    app.state.settings = settings
    app.state.settings_id = uuid.uuid4().hex  # tells the offload process that there are new ones
    app.state.adapters = adapters or {
        name: AdapterSource(name, source)
        for model in settings.models.values()
        for name, source in model.adapters.items()
    }
    app.state.reply_caches = {name: ReplyCache(model.compat.cached_replies) for name, model in settings.models.items()}
    app.openapi = cache(partial(document, ROUTES, settings, app.state.has_key))  # type: ignore[method-assign]


async def drain(app: FastAPI) -> None:
    """Refuses new requests, and returns when those under way have ended."""
    app.state.draining = True
    while app.state.open_requests:
        await asyncio.sleep(0.1)


async def _playground(request: Request) -> Response:
    if request.scope["raw_path"].endswith(b"/"):
        return RedirectResponse("../ui")  # the page's links are relative to the root
    return FileResponse(PLAYGROUND / "index.html")


async def _no_route(request: Request, error: Any) -> Response:
    """Raises Starlette's 404 and 405 as our own errors, so that clients never get its {"detail": ...} format."""
    if error.status_code == 405:
        raise WrongMethod(f"This route does not take {request.method}. The routes are listed at /docs.")
    raise NoSuchRoute("There is no such route. The routes are listed at /docs.")

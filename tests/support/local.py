"""Real models behind the real API in one process, without Ray."""

import socket
import threading
import time
from contextlib import aclosing, contextmanager, nullcontext

import uvicorn

from deployments.api import create_app
from deployments.config import Settings
from deployments.media.pipeline import MediaPipeline
from deployments.protocol import AdapterStatus, ModelStatus
from deployments.worker.pooling import PoolingWorker
from deployments.worker.worker import Worker


class LocalBackend:
    def __init__(self, settings):
        self.pipeline = MediaPipeline(settings)
        self.workers = {
            name: PoolingWorker(name, model, "cpu")
            if model.traits.pools
            else Worker(name, model, settings.limits, "cpu")
            for name, model in settings.models.items()
        }

    async def generate(self, model, request, media):
        prepared = await self.pipeline.prepare(model, media) if media else []
        async with aclosing(self.workers[model].generate(request, prepared)) as batches:
            async for events in batches:
                yield events

    def admit_list(self, model, name):
        return nullcontext()

    async def tokenize(self, model, text, add_special_tokens):
        return await self.workers[model].tokenize(text, add_special_tokens)

    async def count_tokens(self, model, request, media):
        prepared = await self.pipeline.prepare(model, media) if media else []
        return await self.workers[model].count_tokens(request, prepared)

    async def pool(self, model, request):
        return await self.workers[model].pool(request)

    async def status(self, model):
        worker = self.workers[model]
        if isinstance(worker, PoolingWorker):
            return ModelStatus("ready", replicas=1, info=worker.info())
        adapters = {source.name: AdapterStatus.of([info]) for source, info in worker.adapters().items()}
        return ModelStatus("ready", replicas=1, info=worker.info(), adapters=adapters)

    def close(self):
        for worker in self.workers.values():
            worker.close()
        self.workers.clear()  # FastAPI's caches keep the app, and with it this back end, until the process ends


@contextmanager
def serve_locally(args, api_key=None):
    """Yields the server's URL. Models are not compiled unless they say so."""
    models = {name: {"compile": False, **model} for name, model in args["models"].items()}
    settings = Settings.model_validate(args | {"models": models})
    backend = LocalBackend(settings)
    server = uvicorn.Server(uvicorn.Config(create_app(settings, backend, api_key), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while thread.is_alive() and not server.started:
                time.sleep(0.01)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(10)
            backend.close()

"""The scripted backend, with models that sleep and replies that a test can hold back."""

import asyncio
import threading
from contextlib import aclosing

from deployments.protocol import ModelInfo, ModelStatus
from tests.api.scripted import ScriptedBackend


def ready(tools=False, thinking=False):
    return ModelStatus(
        "ready", 1, info=ModelInfo("batched", has_chat_template=True, calls_tools=tools, thinks=thinking)
    )


class PacedBackend(ScriptedBackend):
    """The server runs on another thread than the test, so the two talk through plain attributes."""

    def __init__(self):
        super().__init__()
        self.statuses = {"chat": ready(tools=True, thinking=True), "eyes": ready(), "llama": ready()}
        self.loaded = threading.Event()  # a model that was asleep is loading until this is set
        self.allowed = None  # how many batches of a reply may be sent; the rest wait until this is raised
        self.pause = 0  # seconds between batches

    async def generate(self, model, request, media):
        if (await self.status(model)).state == "asleep":
            self.statuses[model] = ModelStatus("loading")
            while not self.loaded.is_set():
                await asyncio.sleep(0.01)
            self.statuses[model] = ready(tools=True)
        async with aclosing(super().generate(model, request, media)) as batches:
            sent = 0
            async for batch in batches:
                while self.allowed is not None and sent >= self.allowed:
                    await asyncio.sleep(0.01)
                yield batch
                sent += 1
                await asyncio.sleep(self.pause)

    @property
    def history(self):
        return [(message["role"], message["content"]) for message in self.request.prompt.messages]

    def close(self):
        """`serve_locally` calls this, and there is nothing to release."""

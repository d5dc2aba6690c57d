"""Runs a repository's own handler.py as Hugging Face Inference Endpoints does."""

import asyncio
import base64
import dataclasses
import importlib.util
import io
import json
import logging
import math
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import date, time
from pathlib import Path
from time import monotonic
from typing import Any

from PIL import Image

from deployments.config import Limits
from deployments.media.images import decode_image
from deployments.protocol import EngineLoad, HandlerCall
from deployments.protocol.errors import HandlerFailed, LoadFailed
from deployments.protocol.packed import unpack

logger = logging.getLogger(__name__)

ENTRY_POINTS = {"handler": "EndpointHandler", "pipeline": "PreTrainedPipeline"}


class Handler:
    """The constructor blocks while the handler loads, and raises LoadFailed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open = 0  # calls that run or wait
        self._deadline = math.inf  # of the call that runs
        # One thread makes the handler and runs every call, since such code is seldom thread-safe, and settings such
        # as torch.set_grad_enabled belong to a thread.
        self._thread = ThreadPoolExecutor(1, "handler")
        self._handler = self._thread.submit(self._load).result()

    async def call(self, call: HandlerCall, limits: Limits, begin: Callable[[], None] = lambda: None) -> bytes:
        """Returns JSON. Cancelling drops a call that has not begun; one that has begun runs to its end.

        `begin` is called on the handler's thread just before the handler, and may raise to keep it from running.
        """
        self._open += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(self._run, call, limits, begin))
        finally:
            self._open -= 1

    def is_overdue(self) -> bool:
        return monotonic() > self._deadline

    def load(self) -> EngineLoad:
        running = int(self._deadline < math.inf)
        return EngineLoad(waiting=max(0, self._open - running), running=running)

    def _load(self) -> Callable[[Any], Any]:
        name = next((name for name in ENTRY_POINTS if (self._folder / f"{name}.py").is_file()), None)
        if name is None:
            raise LoadFailed("the repository has neither handler.py nor pipeline.py")
        sys.path.insert(0, str(self._folder))
        specification = importlib.util.spec_from_file_location(name, self._folder / f"{name}.py")
        assert specification and specification.loader
        module = sys.modules[name] = importlib.util.module_from_spec(specification)
        try:
            specification.loader.exec_module(module)
            if hasattr(module, ENTRY_POINTS[name]):
                return getattr(module, ENTRY_POINTS[name])(str(self._folder))
        except SystemExit as error:
            raise LoadFailed(f"{name}.py {self._exit_call(error)} while it loaded") from None
        except Exception as error:
            logger.exception("%s.py failed to load", name)
            raise LoadFailed(f"{name}.py raised {type(error).__name__}: {self._without_paths(error)}") from None
        raise LoadFailed(f"{name}.py defines no class {ENTRY_POINTS[name]}")

    def _run(self, call: HandlerCall, limits: Limits, begin: Callable[[], None]) -> bytes:
        body = unpack(call.body)
        if call.kind != "json":
            body = {"inputs": decode_image(body, limits) if call.kind == "image" else body}
        begin()
        self._deadline = monotonic() + limits.request_seconds
        try:
            result = self._handler(body)
        except (Exception, SystemExit) as error:
            # Only the place is logged: the message may quote the request.
            place = traceback.extract_tb(error.__traceback__)[-1]
            logger.warning("The handler raised %s at %s:%s", type(error).__name__, place.filename, place.lineno)
            if isinstance(error, SystemExit):
                raise HandlerFailed(f"the handler {self._exit_call(error)}") from None
            raise HandlerFailed(self._without_paths(error) or type(error).__name__) from None
        finally:
            self._deadline = math.inf
        try:
            return _to_json(result)
        except (TypeError, ValueError, OSError, RecursionError) as error:
            raise HandlerFailed(f"the handler's result cannot be sent as JSON: {error}") from None

    def _exit_call(self, error: SystemExit) -> str:
        argument = self._without_paths(error)
        return f"called sys.exit({repr(argument) if isinstance(error.code, str) else argument})"

    def _without_paths(self, error: BaseException) -> str:
        message = str(error).replace(f"{self._folder}/", "").replace(str(self._folder), ".")
        # Only what starts in a directory of this machine: a handler may well speak of /v1/users or of a URL.
        return re.sub(
            r"(?<![\w/:.])(/[\w.@+-]+)(?:/[\w.@+-]+)*/([\w.@+-]+)",
            lambda path: path[2] if Path(path[1]).is_dir() else path[0],
            message,
        )


def _to_json(result: Any) -> bytes:
    try:
        return json.dumps(result, default=_plain, allow_nan=False).encode()
    except ValueError:  # JSON has no NaN and no infinity, so they become null
        return json.dumps(json.loads(json.dumps(result, default=_plain), parse_constant=lambda _: None)).encode()


def _plain(value: Any) -> Any:
    if isinstance(value, Image.Image):
        png = io.BytesIO()
        (value.convert("RGB") if value.mode in ("CMYK", "YCbCr", "HSV", "F") else value).save(png, "PNG")
        value = png.getvalue()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if hasattr(value, "tolist"):  # numpy's arrays and scalars, and torch's tensors
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, date | time):
        return value.isoformat()
    raise TypeError(f"it holds a value of type {type(value).__name__}")

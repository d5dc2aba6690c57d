"""The deployment that speaks HTTP. It imports no torch and holds no pixels."""

import asyncio
import os

from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle

from deployments.api import create_app
from deployments.config import Settings
from deployments.planning.plan import Plan
from deployments.serving.backend import ServeBackend
from deployments.serving.logs import log_through_serve
from deployments.serving.monitor import Monitor
from deployments.serving.startup import report_startup


class Ingress:
    def __init__(
        self, settings: Settings, plan: Plan, models: dict[str, DeploymentHandle], images: DeploymentHandle | None
    ) -> None:
        log_through_serve()
        api_key = os.environ.get("MODELYARD_API_KEY", "").strip() or None
        monitor = Monitor(plan.models | ({"images": plan.images} if plan.images else {}))
        backend = ServeBackend(settings, models, images, monitor)
        self._api = create_app(settings, backend, api_key, send_request_id=False)  # the proxy sends it
        self._startup = asyncio.create_task(report_startup(settings, monitor, has_key=api_key is not None))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api

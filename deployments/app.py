"""The application builder: `import_path: deployments.app:build`."""

import logging
from collections.abc import Sequence
from typing import Any

from ray import serve
from ray.serve.exceptions import RayServeException

from deployments.config import ConfigError, Settings, parse_settings
from deployments.image_pool import ImagePool
from deployments.ingress import Ingress
from deployments.loading.requirements import read_requirements
from deployments.planning.machine import Node
from deployments.planning.plan import Placement, plan
from deployments.protocol.errors import LoadFailed
from deployments.serving.logs import log_through_serve
from deployments.serving.nodes import away_from_gpus, live_nodes
from deployments.serving.router import PrefixRouter

logger = logging.getLogger(__name__)

INGRESS_REQUESTS = 100_000  # in effect no limit: the ingress refuses by model, and /health must always get through
IMAGES_REQUESTS = 256  # most of them wait for a download
START_ATTEMPTS = 2  # a second try gets over a lost node or connection; each costs a whole start-up


def build(args: dict[str, Any]) -> serve.Application:
    log_through_serve()
    try:
        settings = parse_settings(args)
    except ConfigError as error:
        # Serve reports this type as it is. Any other it tries three more times, with a traceback for each.
        raise RayServeException(f"The `args` of this application are not valid:\n{error}") from None
    nodes = live_nodes()
    planned = plan(settings, nodes)
    gpus = sum(node.gpus for node in nodes)
    logger.info("device: %s; the cluster has %d GPUs, so models run on: %s", settings.device, gpus, planned.device)
    for line in planned.describe():
        logger.info("%s", line)
    for warning in planned.warnings:
        logger.warning("%s", warning)

    models = {name: _bind_model(name, settings, placement, nodes) for name, placement in planned.models.items()}
    images = None
    if planned.images:
        options = _options("images", settings, planned.images, away_from_gpus(nodes))
        images = serve.deployment(ImagePool, **options, max_ongoing_requests=IMAGES_REQUESTS).bind(settings)
    # Nobody can retry for a lost ingress, so a single one lives on the node that the cluster cannot lose anyway.
    where = away_from_gpus(nodes, prefer_head=planned.ingress.max_replicas == 1)
    options = _options("ingress", settings, planned.ingress, where)
    ingress = serve.deployment(serve.ingress()(Ingress), **options, max_ongoing_requests=INGRESS_REQUESTS)
    return ingress.bind(settings, planned, models, images)


def _bind_model(name: str, settings: Settings, placement: Placement, nodes: Sequence[Node]) -> serve.Application:
    model = settings.models[name]
    options = _options(name, settings, placement, {} if placement.gpus else away_from_gpus(nodes))
    options["max_constructor_retry_count"] = START_ATTEMPTS
    if not model.traits.runs_own_code:
        # Nothing should wait in Serve's queue, where the scheduler cannot see it and no 429 is sent. Each request
        # that a replica holds may be a list, with up to a batch of prompts under way.
        options["max_ongoing_requests"] = model.capacity * (model.max_batch + 1)
        options["request_router_config"] = {
            "request_router_class": PrefixRouter,
            "request_router_kwargs": {"max_batch": model.max_batch},
        }
        return serve.deployment(model.traits, **options).bind(name, settings, placement.gpus)

    problem = None
    try:
        if requirements := read_requirements(model):
            logger.info("%s: Ray installs the %d lines of its requirements.txt first", name, len(requirements))
            options["ray_actor_options"]["runtime_env"] = {"pip": requirements}
    except LoadFailed as error:
        problem = error.message  # raised here, it would keep every model from starting
    # Calls wait in the ingress rather than behind a slow one, so that a new replica takes its share of them.
    options["max_ongoing_requests"] = 2
    return serve.deployment(model.traits, **options).bind(name, settings, placement.gpus, problem)


def _options(name: str, settings: Settings, placement: Placement, where: dict[str, Any]) -> dict[str, Any]:
    actor = {"num_cpus": placement.cpus, "num_gpus": placement.gpus, **where}
    if placement.accelerator_type:
        actor["accelerator_type"] = placement.accelerator_type
    options = {
        "name": name,
        "ray_actor_options": actor,
        # A replica that is scaled away finishes its requests, and none runs longer than this.
        "graceful_shutdown_timeout_s": settings.limits.request_seconds,
        "graceful_shutdown_wait_loop_s": 0.5,
        "health_check_period_s": 5,
    }
    if placement.one_per_node:
        options["max_replicas_per_node"] = 1
    if placement.min_replicas == placement.max_replicas:  # spares every process the reports that autoscaling needs
        return options | {"num_replicas": placement.max_replicas}
    return options | {"autoscaling_config": placement.autoscaling}

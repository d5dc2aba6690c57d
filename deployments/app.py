"""The application builder: `import_path: deployments.app:build`."""

import logging
from typing import Any

from ray import serve
from ray.serve.exceptions import RayServeException

from deployments.config import ConfigError, Settings, parse_settings
from deployments.image_pool import ImagePool
from deployments.ingress import Ingress
from deployments.planning.plan import Placement
from deployments.planning.release import VERSION, ModelRelease
from deployments.serving.affinity import REPORT_SECONDS
from deployments.serving.background import keep_ray_in_background
from deployments.serving.controller import application_being_built, read_deployed
from deployments.serving.logs import log_through_serve
from deployments.serving.nodes import live_nodes, release_for
from deployments.serving.router import PrefixRouter
from deployments.serving.versions import with_version

logger = logging.getLogger(__name__)

INGRESS_REQUESTS = 100_000  # in effect no limit: the ingress refuses by model, and /health must always get through
IMAGES_REQUESTS = 256  # most of them wait for a download
START_ATTEMPTS = 2  # a second try gets over a lost node or connection; each costs a whole start-up
ONE_EXTRA_REPLICA = 1  # percent, which Serve rounds up to one replica


def build(args: dict[str, Any]) -> serve.Application:
    log_through_serve()
    try:
        settings = parse_settings(args)
    except ConfigError as error:
        # Serve reports this type as it is. Any other it tries three more times, with a traceback for each.
        raise RayServeException(f"The `args` of this application are not valid:\n{error}") from None
    keep_ray_in_background()
    name, entry = application_being_built(args)
    release = release_for(settings, read_deployed(name), entry)
    planned, gpus = release.plan, sum(node.gpus for node in live_nodes())
    logger.info("device: %s; the cluster has %d GPUs, so models run on: %s", settings.device, gpus, planned.device)
    for line in planned.describe():
        logger.info("%s", line)
    for warning in planned.warnings:
        logger.warning("%s", warning)

    # The ingress and the image pool learn of each release through `user_config`, which restarts nothing.
    shared: dict[str, Any] = {"user_config": release.model_dump(mode="json"), "max_surge_percent": ONE_EXTRA_REPLICA}
    deployments = [_bind_model(model, settings) for model in release.models.values()]
    if planned.images:
        options = _options("images", settings, planned.images) | shared
        options["max_surge_percent"] = 0 if planned.images.cpus else ONE_EXTRA_REPLICA  # reserved CPUs may not be spare
        images = serve.deployment(ImagePool, **options, max_ongoing_requests=IMAGES_REQUESTS)
        deployments.append(with_version(images, VERSION).bind(release))
    options = _options("ingress", settings, planned.ingress) | shared
    ingress = serve.deployment(serve.ingress()(Ingress), **options, max_ongoing_requests=INGRESS_REQUESTS)
    return with_version(ingress, VERSION).bind(release, deployments)


def _bind_model(release: ModelRelease, settings: Settings) -> serve.Application:
    model = release.settings
    options = _options(release.name, settings, release.placement)
    options["max_constructor_retry_count"] = START_ATTEMPTS
    options["max_surge_percent"] = ONE_EXTRA_REPLICA if release.surge else 0
    options["user_config"] = release.model_dump(mode="json", include={"retries", "adapters"})
    if release.requirements:
        logger.info(
            "%s: Ray installs the %d lines of its requirements.txt first", release.name, len(release.requirements)
        )
        options["ray_actor_options"]["runtime_env"] = {"pip": release.requirements}
    if model.traits.runs_own_code:
        # Calls wait in the ingress rather than behind a slow one, so that a new replica takes its share of them.
        options["max_ongoing_requests"] = 2
    elif model.traits.pools:
        options["max_ongoing_requests"] = model.capacity
    else:
        # Nothing should wait in Serve's queue, where the scheduler cannot see it and no 429 is sent. Each request
        # that a replica holds may be a list, with up to a batch of prompts under way.
        options["max_ongoing_requests"] = model.capacity * (model.max_batch + 1)
        options["request_router_config"] = {
            "request_router_class": PrefixRouter,
            "request_router_kwargs": {"max_batch": model.max_batch},
            "request_routing_stats_period_s": REPORT_SECONDS,
        }
    return with_version(serve.deployment(model.traits, **options), release.version).bind(release)


def _options(name: str, settings: Settings, placement: Placement) -> dict[str, Any]:
    options = {
        "name": name,
        "ray_actor_options": placement.actor_options,
        # A replica that is scaled away finishes its requests, and none runs longer than this.
        "graceful_shutdown_timeout_s": settings.limits.request_seconds,
        "graceful_shutdown_wait_loop_s": 0.5,
        "health_check_period_s": 5,
    }
    if placement.ranks > 1:  # PACK puts them on one node if they fit, and otherwise on few
        options |= {"placement_group_bundles": placement.bundles, "placement_group_strategy": "PACK"}
    if placement.one_per_node:
        options["max_replicas_per_node"] = 1
    if placement.min_replicas == placement.max_replicas:  # spares every process the reports that autoscaling needs
        return options | {"num_replicas": placement.max_replicas}
    return options | {"autoscaling_config": placement.autoscaling}

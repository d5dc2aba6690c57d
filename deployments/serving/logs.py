"""Our log lines go out through Serve's handlers, which add the replica's name and the request id."""

import logging
import os

from ray.serve._private.logging_utils import configure_component_logger
from ray.serve.schema import LoggingConfig


def log_through_serve() -> None:
    serve_logger = logging.getLogger("ray.serve")
    # Become a child of Serve's logger instead of copying its handlers, which change when `logging_config` does.
    logging.getLogger("deployments").parent = serve_logger
    # Drop Serve's access log, which has a line for every call to every deployment, including status polls. The ingress
    # logs one line per request instead.
    serve_logger.addFilter(lambda record: not getattr(record, "serve_access_log", False))


def log_beside_serve(name: str) -> None:
    """For a process that is not Serve's. It gets a file of this name among those of the replicas."""
    configure_component_logger(component_name=name, component_id=str(os.getpid()), logging_config=LoggingConfig())
    log_through_serve()

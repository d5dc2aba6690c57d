"""Our log lines go out through Serve's handlers, which add the replica's name and the request id."""

import logging


def log_through_serve() -> None:
    serve_logger = logging.getLogger("ray.serve")
    # As a child rather than with copies of the handlers, which Serve replaces when `logging_config` changes.
    logging.getLogger("deployments").parent = serve_logger
    # Serve would write a line for every call in every deployment, status polls too. The ingress writes one a request.
    serve_logger.addFilter(lambda record: not getattr(record, "serve_access_log", False))

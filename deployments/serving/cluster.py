"""What the commands do to a Ray cluster: start or find it, deploy a config, and stop."""

import logging
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from pydantic import ValidationError
from ray import serve
from ray._common.network_utils import build_address
from ray._private import ray_constants, services, worker
from ray.exceptions import AuthenticationError, RayError
from ray.serve._private.api import serve_start
from ray.serve.config import gRPCOptions
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ServeDeploySchema

from deployments.config import ConfigError
from deployments.protocol.errors import Unavailable
from deployments.serving.controller import read_application, serve_client
from deployments.serving.discovery import find_ray
from deployments.serving.ports import is_loopback


def validate(config: dict[str, Any]) -> ServeDeploySchema:
    """Checks Serve's own keys."""
    try:
        return ServeDeploySchema.model_validate(config)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
        raise ConfigError("\n".join(problem.removeprefix(": ") for problem in problems)) from None


@contextmanager
def own_ray(verbose: bool, metrics_port: int | None) -> Iterator[Path]:
    """Starts a Ray of one node, and yields the folder of its logs."""
    with tempfile.TemporaryDirectory() as home, patch.object(services, "start_api_server", _dashboard_in(Path(home))):
        context: Any = ray.init("local", _metrics_export_port=metrics_port, **_init_options(verbose))
        try:
            yield Path(context.address_info["session_dir"], "logs", "serve")
        finally:
            ray.shutdown()


@contextmanager
def running_ray(address: str | None, verbose: bool = False) -> Iterator[None]:
    """Joins the cluster at `address` or RAY_ADDRESS, or else the one on this machine."""
    address, on_loopback = find_ray(address or os.environ.get("RAY_ADDRESS"))
    if on_loopback:  # otherwise Ray would put this machine's own address in place of 127.0.0.1
        ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        ray.init(address, **_init_options(verbose))
    except AuthenticationError:
        raise Unavailable(
            "Ray refused the connection: run this as the user who started it, or set RAY_AUTH_TOKEN"
        ) from None
    except ConnectionError as error:
        raise Unavailable(f"cannot reach Ray at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def deploy(config: ServeDeploySchema, verbose: bool = False) -> None:
    """Starts Serve if it is not running. It returns at once, and the controller carries the release out."""
    logging.getLogger("ray.serve").setLevel(logging.INFO if verbose else logging.ERROR)
    try:
        client = serve_client() or serve_start(
            http_options=config.http_options.model_dump(),
            proxy_location=config.proxy_location,
            grpc_options=gRPCOptions(**config.grpc_options.model_dump()),
            global_tracing_config=config.tracing_config,
            controller_options=config.controller_options,
        )
        client.deploy_apps(config)
    except (RayError, RayServeException, TimeoutError) as error:
        raise Unavailable(f"Serve refused the config: {str(error).strip().splitlines()[-1]}") from None


def drain(applications: list[str]) -> None:
    """Returns when every request under way has ended. Serve's own shutdown would cut them off at the proxy."""
    calls = []
    for name in applications:
        ingress = (application := read_application(name)) and application.deployments.get("ingress")
        if ingress and ingress.answering:
            calls.append(serve.get_deployment_handle("ingress", name).broadcast("drain"))
    for call in calls:
        call.results(return_exceptions=True)


def shut_down() -> None:
    # Serve's controller ends by killing itself, which Ray would print as an error, perhaps after this has returned.
    patch.object(worker, "print_to_stdstream").start()
    serve.shutdown()


def open_ports() -> dict[str, str]:
    """The addresses beyond loopback on which this process and its descendants listen, each with the process's name."""
    found = {}
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            for socket in process.net_connections("tcp"):
                if socket.status == psutil.CONN_LISTEN and not is_loopback(socket.laddr.ip):
                    found[build_address(socket.laddr.ip, socket.laddr.port)] = Path(process.cmdline()[0]).name
    return found


def _init_options(verbose: bool) -> dict[str, Any]:
    return {"namespace": "serve", "log_to_driver": verbose, "logging_level": logging.INFO if verbose else logging.ERROR}


def _dashboard_in(home: Path) -> Any:
    """Ray's dashboard asks the clouds' metadata addresses where it runs, even with usage statistics off.

    Only a ray_bootstrap_config.yaml in its HOME stops that. So this one process gets a HOME of its own.
    """
    start = services.start_api_server
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray").symlink_to(Path.home() / ".ray")  # holds Ray's token

    def start_dashboard(*arguments: Any, **options: Any) -> Any:
        with patch.dict(os.environ, HOME=str(home), PYTHONUSERBASE=site.getuserbase()):
            return start(*arguments, **options)

    return start_dashboard

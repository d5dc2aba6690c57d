"""Reads an application's state from Serve's controller, for the ingress, the builder and the commands."""

from dataclasses import dataclass, field
from typing import Any

import ray
from pydantic import ValidationError
from ray.serve._private.common import DeploymentID, DeploymentStatusInfo
from ray.serve.context import _get_global_client
from ray.serve.generated.serve_pb2 import DeploymentStatusInfo as StatusProto  # type: ignore[attr-defined]

from deployments.planning.gpus import Location
from deployments.planning.release import Deployed, Release
from deployments.serving.posts import Post, read_post

ANSWERING = ("RUNNING", "UPDATING", "PENDING_MIGRATION")


@dataclass(frozen=True)
class Replica:
    state: str  # as Serve names it
    node: str | None = None
    post: Post | None = None
    has_process: bool = True
    since: float = 0


@dataclass(frozen=True)
class Deployment:
    status: str  # as Serve names it
    message: str = ""
    wanted: bool = True  # whether it should have any replica at present
    replicas: list[Replica] = field(default_factory=list)

    @property
    def answering(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.state in ANSWERING]

    @property
    def starting(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.state == "STARTING"]


@dataclass(frozen=True)
class Application:
    name: str
    host: str
    port: int
    route_prefix: str
    deployments: dict[str, Deployment]
    is_built: bool = True  # whether the builder has returned for the config that was deployed last
    label: str | None = None  # that config's `release`
    build_error: str | None = None  # why the config that was deployed last was refused; it may hold local paths

    @property
    def url(self) -> str:
        host = "127.0.0.1" if self.host in ("0.0.0.0", "::") else self.host
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}{self.route_prefix.rstrip('/')}"


def serve_client() -> Any:
    """None if Ray or Serve is not running."""
    return _get_global_client(raise_if_no_controller_running=False) if ray.is_initialized() else None


def application_details() -> dict[str, dict[str, Any]]:
    """By name, as `serve status` has them."""
    client = serve_client()
    return client.get_serve_details()["applications"] if client else {}


def read_application(name: str) -> Application | None:
    if (details := application_details().get(name)) is None:
        return None
    listed = {each: _listed_deployment(deployment) for each, deployment in details["deployments"].items()}
    http = serve_client().http_config
    return Application(
        name,
        http.host or "127.0.0.1",
        http.port,
        details["route_prefix"] or "/",
        listed or _unlisted_deployments(name),
        is_built=bool(listed),
        label=_args(details).get("release"),
        build_error=details["message"] if details["status"] == "DEPLOY_FAILED" and not listed else None,
    )


def read_release(application: str) -> Release | None:
    """The one deployed last, which is the ingress's `user_config`. None for an application that is not ours."""
    config = ray.get(serve_client()._controller.get_deployment_config.remote(DeploymentID("ingress", application)))
    try:
        return Release.model_validate(config and config.user_config)
    except ValidationError:
        return None


def read_deployed(name: str | None) -> Deployed:
    if name is None or (application := read_application(name)) is None:
        return Deployed()
    deployments = application.deployments
    replicas = [replica for deployment in deployments.values() for replica in deployment.answering]
    return Deployed(
        read_release(name),
        [(each.post.release, _location(each.node, each.post)) for each in replicas if each.post],
        frozenset(model for model, deployment in deployments.items() if deployment.status == "DEPLOY_FAILED"),
    )


def application_being_built(args: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """Its name and its entry in the config. Serve tells a builder neither, but it has stored the config by then."""
    found = {name: details for name, details in application_details().items() if _args(details) == args}
    name = min(found, key=lambda name: bool(found[name]["deployments"]), default=None)
    return name, {} if name is None else found[name]["deployed_app_config"]


def _location(node: str | None, post: Post) -> Location:
    return Location(node or "", post.cards, tuple(rank.location for rank in post.ranks))


def _args(details: dict[str, Any]) -> dict[str, Any]:
    return (details.get("deployed_app_config") or {}).get("args") or {}


def _listed_deployment(details: dict[str, Any]) -> Deployment:
    replicas = [
        Replica(
            replica["state"],
            replica.get("node_id"),
            read_post(replica["replica_id"]),
            bool(replica.get("pid")),
            replica["start_time_s"],
        )
        for replica in details["replicas"]
    ]
    return Deployment(details["status"], details["message"], details["target_num_replicas"] > 0, replicas)


def _unlisted_deployments(application: str) -> dict[str, Deployment]:
    """While a builder runs, and after it has failed, Serve's details list no deployment, although all go on serving."""
    controller = serve_client()._controller
    deployments = {}
    for key, running in ray.get(controller._all_running_replicas.remote()).items():
        if key.app_name == application and (
            data := ray.get(controller.get_deployment_status.remote(key.name, application))
        ):
            info = DeploymentStatusInfo.from_proto(StatusProto.FromString(data))
            replicas = [Replica("RUNNING", each.node_id, read_post(each.replica_id.unique_id)) for each in running]
            wanted = bool(running) or info.status not in ("HEALTHY", "DOWNSCALING")
            deployments[key.name] = Deployment(info.status.value, info.message, wanted, replicas)
    return deployments

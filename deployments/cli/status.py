"""`modelyard status`: each model of a running server. It wakes none of them."""

import json
from dataclasses import asdict
from typing import Any

from deployments.config import MEGABYTE
from deployments.planning.release import Release
from deployments.protocol.errors import Unavailable
from deployments.serving import cluster
from deployments.serving.controller import Application, application_details, read_application, read_release
from deployments.serving.nodes import live_nodes
from deployments.serving.posts import RankPost
from deployments.serving.states import adapter_statuses, model_status

HEADINGS = ("MODEL", "STATE", "COMMIT", "REPLICAS", "MEMORY", "RUNNING", "QUEUE", "RELEASE")
ADAPTER_KEYS = ("state", "reason", "commit", "replicas")


def run(as_json: bool, address: str | None) -> None:
    with cluster.running_ray(address):
        found = [(read_application(name), read_release(name)) for name in application_details()]
        reports = [_report(application, release) for application, release in found if application and release]
    if not reports:
        refusals = [application.build_error for application, _ in found if application and application.build_error]
        raise Unavailable("\n".join(refusals) or "Ray is running, but no modelyard application is deployed on it yet")
    print(json.dumps({"applications": reports}, indent=2) if as_json else "\n\n".join(map(_render, reports)))


def _report(application: Application, release: Release) -> dict[str, Any]:
    nodes, models = live_nodes(), {}
    for name, model in release.models.items():
        status = model_status(name, release, application, nodes)
        replicas = application.deployments[name].replicas if name in application.deployments else []
        posts = [replica.post for replica in replicas if replica.post]
        models[name] = {
            "family": model.settings.family,
            "source": model.settings.source,
            "state": status.state,
            "reason": status.reason,
            "commit": status.commit,
            "version": model.version,
            "replicas": status.replicas,
            "tensor_parallel": model.settings.tensor_parallel,
            "ranks": [list(map(_rank, post.ranks)) for post in posts if post.ranks],
            "memory_bytes": sum(post.memory_mb for post in posts) * MEGABYTE,
            "gpu_memory_bytes": sum(post.gpu_memory_mb for post in posts) * MEGABYTE,
            "running": sum(post.running for post in posts),
            "queue": sum(post.waiting for post in posts),
            "release": status.release and asdict(status.release),
            "adapters": {
                each: {"source": model.adapters[each].source} | {key: getattr(adapter, key) for key in ADAPTER_KEYS}
                for each, adapter in adapter_statuses(model, application).items()
            },
        }
    pool = release.plan.images and model_status("images", release, application, nodes)
    return {
        "name": application.name,
        "url": application.url,
        "error": application.build_error,
        "models": models,
        "images": pool and {"state": pool.state, "reason": pool.reason, "replicas": pool.replicas},
    }


def _rank(rank: RankPost) -> dict[str, Any]:
    sizes = {f"{key}_bytes": value for key, value in asdict(rank.info).items() if key != "pid"}
    return {"node": rank.location.node, "gpus": rank.location.cards, "pid": rank.info.pid} | sizes


def _render(report: dict[str, Any]) -> str:
    rows: list[tuple[str, ...]] = [HEADINGS]
    notes = []
    for name, model in report["models"].items():
        release = model["release"] or {}
        memory = _size(model["memory_bytes"]) + (f" + {_size(gpu)} GPU" if (gpu := model["gpu_memory_bytes"]) else "")
        commit = (model["commit"] or "-")[:7]
        replicas = f"{model['replicas']}" + (
            f" ({ranks} ranks each)" if (ranks := model["tensor_parallel"]) > 1 else ""
        )
        counts = replicas, memory, str(model["running"]), str(model["queue"])
        rows.append((name, model["state"], commit, *counts, release.get("state", "-")))
        if model["reason"]:
            notes.append(f"{name}: {model['reason']}")
        if release.get("reason") and not report["error"]:
            notes.append(f"{name}: release {release['state']}: {release['reason']}")
        for each, adapter in model["adapters"].items():
            state, commit = adapter["state"].replace("_", " "), (adapter["commit"] or "-")[:7]
            rows.append((f"  {each}", state, commit, str(adapter["replicas"]), "", "", "", ""))
            if adapter["reason"]:
                notes.append(f"{each}: {adapter['reason']}")
    if (pool := report["images"]) and pool["state"] in ("loading", "failed"):
        notes.append(f"The image pool is {pool['state']}" + (f": {pool['reason']}" if pool["reason"] else "."))
    if report["error"]:
        notes.append(f"The config that was deployed last was refused: {report['error']}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([f"{report['name']} at {report['url']}", *table, *notes])


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GB" if size else "-"

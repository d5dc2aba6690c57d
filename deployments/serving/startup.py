"""The startup messages in the log: the URL, each model's state and an example request."""

import asyncio
import ipaddress
import json
import logging
import math

from deployments.config import Settings
from deployments.serving.monitor import Monitor, Snapshot

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 90  # after this long, log the URL even if some model is still loading


async def report_startup(settings: Settings, monitor: Monitor, has_key: bool) -> None:
    snapshot = await monitor.snapshot()
    if not has_key and not _is_loopback(snapshot.host):
        logger.warning(
            "Listening on %s without a key: anyone who can reach port %d can use the models. Set MODELYARD_API_KEY.",
            snapshot.host,
            snapshot.port,
        )
    deadline = snapshot.taken + PATIENCE_SECONDS
    while any(snapshot.statuses[name].state == "loading" or name in snapshot.starting for name in settings.models):
        if snapshot.taken > deadline and any(snapshot.statuses[name].state == "ready" for name in settings.models):
            deadline = math.inf
            _announce(settings, snapshot, has_key)
        await asyncio.sleep(1)
        snapshot = await monitor.snapshot()
    _announce(settings, snapshot, has_key)


def _announce(settings: Settings, snapshot: Snapshot, has_key: bool) -> None:
    for name in settings.models:
        if (status := snapshot.statuses[name]).state == "failed":
            logger.error("%s: failed to load: %s", name, status.reason)
    logger.info("%s", _announcement(settings, snapshot, has_key))


def _announcement(settings: Settings, snapshot: Snapshot, has_key: bool) -> str:
    host = "127.0.0.1" if snapshot.host in ("0.0.0.0", "::") else snapshot.host
    url = f"http://{f'[{host}]' if ':' in host else host}:{snapshot.port}{snapshot.route_prefix.rstrip('/')}"
    states = {name: snapshot.statuses[name].state for name in settings.models}
    summary = f"modelyard is serving at {url} ({', '.join(f'{name}: {state}' for name, state in states.items())})"
    usable = [name for name in (settings.default, *states) if states[name] in ("ready", "asleep")]
    if not usable:
        return f"{summary}, but no model has loaded."
    name = usable[0]
    info = snapshot.statuses[name].info
    question = "What is the capital of France?"
    if info and info.has_chat_template:
        path, body = "/v1/chat/completions", {"model": name, "messages": [{"role": "user", "content": question}]}
    else:
        path, body = f"/models/{name}", {"inputs": question}
    key = ' -H "Authorization: Bearer $MODELYARD_API_KEY"' if has_key else ""
    return f"{summary}. Open {url}/ui, or try:\n  curl {url}{path}{key} -d '{json.dumps(body)}'"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

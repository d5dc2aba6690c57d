"""Finds the Ray cluster that a command should join.

Ray's own search takes any one of several, and goes on calling an address that does not answer for many minutes.
"""

import socket
from pathlib import Path

import psutil
from ray._common.network_utils import parse_address
from ray._common.utils import get_default_ray_temp_dir

from deployments.protocol.errors import Unavailable
from deployments.serving.ports import is_loopback

CONNECT_SECONDS = 5


def find_ray(stated: str | None) -> tuple[str, bool]:
    """The address of its head, and whether it is a Ray on this machine that listens on loopback alone."""
    local = _local_rays()
    address = _only_one(local) if stated in (None, "", "auto") else str(stated)
    host, port = _split(address)
    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except OSError as error:
        raise Unavailable(f"cannot reach Ray at {address}: {error}") from None
    loopback_ports = {number for name, number in map(_split, local) if is_loopback(name)}
    return address, is_loopback(host) and port in loopback_ports


def _local_rays() -> dict[str, Path]:
    """For each cluster with a node on this machine, its head's address and its temporary directory."""
    found = {}
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "raylet":
            flags = dict(argument.split("=", 1) for argument in process.info["cmdline"] or () if "=" in argument)
            if "--gcs-address" in flags:
                found[flags["--gcs-address"]] = Path(flags.get("--temp_dir", ""))
    return found


def _only_one(local: dict[str, Path]) -> str:
    """Of several, RAY_TMPDIR may single one out."""
    found = [address for address, folder in local.items() if folder == Path(get_default_ray_temp_dir())] or list(local)
    if not found:
        raise Unavailable("no server runs on this machine; start one with `modelyard serve`, or use --address")
    if len(found) > 1:
        raise Unavailable(f"several Ray clusters run on this machine; give --address one of {', '.join(sorted(found))}")
    return found[0]


def _split(address: str) -> tuple[str, int]:
    host, port = parse_address(address) or ("", "")
    if "://" in address or not port.isdecimal() or int(port) > 65535:
        raise Unavailable(f"'{address}' is not the HOST:PORT of a Ray head, such as 127.0.0.1:6379")
    return host, int(port)

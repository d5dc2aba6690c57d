"""Keeps a replica's own port on loopback when all of Ray's are."""

import ipaddress
from typing import Any

import ray
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def listen_where_ray_does() -> None:
    """Call it in a replica's constructor. Serve then opens a gRPC port on every interface, with no setting for it."""
    host = ray.util.get_node_ip_address()

    def add_port(server: Any, address: str) -> int:
        return add_port_to_grpc_server(server, build_address(host, 0) if address == "[::]:0" else address)

    if is_loopback(host):
        replica.add_port_to_grpc_server = add_port

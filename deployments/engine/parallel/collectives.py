"""What a rank exchanges with the others, through torch.distributed: gloo on the CPU and NCCL on GPUs.

They are operators, so that a compiled step or a CUDA graph can hold them. Outside `together` they exchange nothing: a
rank's part is then a model of its own, whose text means nothing but which a self-check can compare with itself. So
each rank chooses its kernels at its own pace.
"""

import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from deployments.loading.sharding.cuts import Shard

# It bounds only the waits of a start-up, when one rank may be compiling. group.py notices a failure much sooner.
_TIMEOUT = timedelta(minutes=10)

Address = str | tuple[str, int]  # a file, or a host and a port


@dataclass
class Traffic:
    """Of this process, since its start. What a CUDA graph replays is not counted."""

    collectives: int = 0
    bytes: int = 0  # of the tensors that it gave to them
    is_together: bool = False
    has_failed: bool = False  # the ranks may then be at different collectives, so none can be trusted again


traffic = Traffic()


class Rendezvous:
    """Where the ranks find each other. The first rank makes it, and passes its `address` on."""

    def __init__(self, host: str, folder: str | None) -> None:
        """A rank that is killed cannot clean up, so its file lies in `folder`, by default the temporary one."""
        self.address: Address
        if host == "127.0.0.1":  # all are on this machine, and a TCPStore would ask a name server about that address
            self._folder = tempfile.TemporaryDirectory(prefix="ranks-", dir=folder)
            self.address = f"{self._folder.name}/store"
            return
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address = host, listener.getsockname()[1]
        self._server = dist.TCPStore(
            *self.address, is_master=True, timeout=_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )


def join(shard: Shard, address: Address, host: str, device: str) -> None:
    """Waits for the other ranks. `host` is this rank's own address."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):  # or gloo would go by the machine's name
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    if device == "cpu" and sys.platform == "linux":
        # gloo's threads inherit this. One that wakes then lets the thread whose lock it needs finish first, and does
        # not spin in its place. Where every core is busy, that halves the time of a collective.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    store = (
        dist.FileStore(address, shard.size) if isinstance(address, str) else dist.TCPStore(*address, timeout=_TIMEOUT)
    )
    backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=shard.rank, world_size=shard.size, timeout=_TIMEOUT)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    vars(traffic).update(vars(Traffic()))


@contextmanager
def together() -> Iterator[None]:
    """Meanwhile every rank must make the same collectives, in the same order."""
    before, traffic.is_together = traffic.is_together, True
    try:
        yield
    finally:
        traffic.is_together = before


def all_reduce(partial: torch.Tensor) -> torch.Tensor:
    """The sum over the ranks."""
    return torch.ops.modelyard_ranks.all_reduce.default(partial)


def all_gather(part: torch.Tensor, ranks: int) -> torch.Tensor:
    """The ranks' parts, joined along the last axis."""
    return torch.ops.modelyard_ranks.all_gather.default(part, ranks).movedim(0, -2).flatten(-2)


def broadcast(tensor: torch.Tensor) -> None:
    """Overwrites it with the first rank's."""
    with _counted(tensor):
        dist.broadcast(tensor, 0)


def least(value: int) -> int:
    """The smallest of the ranks' values."""
    with _counted(tensor := torch.tensor([value])):
        dist.all_reduce(tensor, dist.ReduceOp.MIN)
    return int(tensor)


def _all_reduce(partial: torch.Tensor) -> torch.Tensor:
    total = partial.clone(memory_format=torch.contiguous_format)
    if traffic.is_together:
        with _counted(total):
            dist.all_reduce(total)
    return total


def _all_gather(part: torch.Tensor, ranks: int) -> torch.Tensor:
    parts = part.new_empty(ranks, *part.shape)
    if not traffic.is_together:
        return parts.copy_(part)
    with _counted(part):
        dist.all_gather(list(parts), part.contiguous())
    return parts


@contextmanager
def _counted(tensor: torch.Tensor) -> Iterator[None]:
    traffic.collectives += 1
    traffic.bytes += tensor.nbytes
    try:
        yield
    except Exception:
        traffic.has_failed = True
        raise


_library = torch.library.Library("modelyard_ranks", "DEF")
_library.define("all_reduce(Tensor partial) -> Tensor")
_library.impl("all_reduce", _all_reduce, "CompositeExplicitAutograd")
_library.impl("all_reduce", lambda partial: partial.new_empty(partial.shape), "Meta")
_library.define("all_gather(Tensor part, int ranks) -> Tensor")
_library.impl("all_gather", _all_gather, "CompositeExplicitAutograd")
_library.impl("all_gather", lambda part, ranks: part.new_empty(ranks, *part.shape), "Meta")

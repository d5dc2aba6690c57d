"""cluster/local.py's head and GPU nodes, for a test."""

import re
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.server import (
    ROOT,
    START_SECONDS,
    process_tree,
    ray_environment,
    replica_processes,
    started,
    wait_until,
)


@dataclass(frozen=True)
class Cluster:
    pid: int
    gpu_nodes: set[int]  # a node is the process of its raylet
    metrics_url: str
    folder: Path
    environment: dict[str, str]

    def replicas(self, deployment):
        return set(replica_processes(process_tree(self.pid), deployment))

    def nodes_of(self, deployment):
        return {process.ppid() for process in self.replicas(deployment)}

    @contextmanager
    def slowed(self):
        """At 20 steps a second requests pile up, a stream lasts, and the machine's cores stay free."""
        (self.folder / "slow").touch()
        try:
            yield
        finally:
            (self.folder / "slow").unlink()


@contextmanager
def local_cluster(gpu_nodes):
    command = [sys.executable, "cluster/local.py", "--no-dashboard", f"--gpu-nodes={gpu_nodes}"]
    with ray_environment() as (folder, environment):
        environment |= {"CUDA_VISIBLE_DEVICES": "", "PACE_FOLDER": str(folder), "PYTHONPATH": str(ROOT)}
        log = folder / "cluster.log"
        with started(command, environment, log) as process:
            wait_until(lambda: "RAY_ADDRESS" in log.read_text() or process.poll(), START_SECONDS, log.read_text)
            printed = log.read_text()
            assert process.poll() is None, printed
            environment |= dict(re.findall(r"(RAY_\w+)=(\S+)", printed.splitlines()[-1]))
            nodes = set(map(int, re.findall(r"kill -9 (\d+)", printed)))
            yield Cluster(process.pid, nodes, re.search(r"metrics at (\S+)", printed)[1], folder, environment)

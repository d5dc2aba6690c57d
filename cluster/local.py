"""A Ray cluster of several nodes on this machine, for trying out scaling and failures. Ctrl-C ends it.

Each GPU node gets cards of its own. Where the machine has too few, the rest exist only in Ray's books, and with
`device: auto` a replica that is placed on one computes on the CPU.
"""

import argparse
import itertools
import os
import signal
import sys
from collections.abc import Iterator

# Ray reads these when it is imported. The second keeps the nodes' addresses on 127.0.0.1.
ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
OBJECT_STORE_BYTES = 2**30  # of each node; Ray's default, 30% of the machine, is meant for a node that has it alone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--gpu-nodes", type=int, default=2, help="nodes beside the head, which has no GPU")
    parser.add_argument("--gpus", type=int, default=1, help="of each of those nodes")
    parser.add_argument("--cpus", type=int, default=2, help="of every node")
    parser.add_argument("--dashboard", action=argparse.BooleanOptionalAction, default=True, help="for `serve status`")
    options = parser.parse_args()
    if min(options.gpu_nodes, options.gpus, options.cpus) < 0:
        parser.error("a count cannot be negative")

    os.environ.update(ENVIRONMENT)
    from ray.cluster_utils import Cluster

    cards = _cards(os.environ.get("CUDA_VISIBLE_DEVICES"))
    sizes = {"num_cpus": options.cpus, "object_store_memory": OBJECT_STORE_BYTES}
    cluster = Cluster()  # ends its processes when this one exits
    head = cluster.add_node(**sizes, include_dashboard=options.dashboard)
    print(f"The head is up, with its metrics at http://127.0.0.1:{head.metrics_export_port}")
    for number in range(1, options.gpu_nodes + 1):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(itertools.islice(cards, options.gpus))
        node = cluster.add_node(**sizes, num_gpus=options.gpus)
        print(f"GPU node {number} is up. To lose it: kill -9 {node.all_processes['raylet'][0].process.pid}")
    variables = " ".join(f"{name}={value}" for name, value in (ENVIRONMENT | {"RAY_ADDRESS": cluster.address}).items())
    print(f"The cluster is ready. In another terminal:\n  {variables} serve run serve_config.yaml", flush=True)
    signal.signal(signal.SIGINT, lambda *_: sys.exit())
    while True:
        signal.pause()


def _cards(visible: str | None) -> Iterator[str]:
    """The cards that we may use, and after them numbers that no card has."""
    if visible is None:
        return map(str, itertools.count())
    return itertools.chain(filter(None, visible.split(",")), map(str, itertools.count(1000)))


if __name__ == "__main__":
    main()

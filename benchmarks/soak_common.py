"""What the parts of the soak share: tiny models, a client, readings of memory, and tables."""

import statistics
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import torch
import transformers as hf

from deployments.config import MEGABYTE
from tests.support.checkpoints import BASE_TOKENIZER, SMALL
from tests.support.server import Server

HANG_SECONDS = 120
Conditions = dict[str, bool]

HANDLER = """
class EndpointHandler:
    def __init__(self, path):
        pass

    def __call__(self, body):
        return {"items": len(body["inputs"]), "text": "x" * body.get("characters", 0)}
"""


def tiny_llama(folder: Path) -> dict[str, Any]:
    """The settings of a model with a real tokenizer and random weights, which writes long replies in seconds."""
    torch.manual_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(BASE_TOKENIZER)
    sizes = SMALL | {"hidden_size": 16, "max_position_embeddings": 8192, "vocab_size": len(tokenizer)}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=1)
    hf.LlamaForCausalLM(config).save_pretrained(folder / "llama")
    tokenizer.save_pretrained(folder / "llama")
    return {"family": "causal", "source": str(folder / "llama"), "cache_mb": 8, "threads": 1}


def counting_handler(folder: Path) -> dict[str, Any]:
    (folder / "handler").mkdir()
    (folder / "handler/handler.py").write_text(HANDLER)
    return {"family": "handler", "source": str(folder / "handler")}


def connect(server: Server) -> aiohttp.ClientSession:
    timeout, connector = aiohttp.ClientTimeout(HANG_SECONDS), aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(server.url, timeout=timeout, connector=connector)


def processes_of(server: Server, deployments: tuple[str, ...]) -> dict[str, psutil.Process]:
    """The one replica of each deployment, Serve's proxy, and the ingress's offload process if it has started."""
    found = {name: server.replicas(name)[0] for name in deployments}
    for process in server.processes():
        with suppress(psutil.Error):
            title = " ".join(process.cmdline())
            if title.startswith("ray::ProxyActor"):
                found["proxy"] = process
            elif "deployments.offload.process" in title:
                found["offload"] = process
    return found


def private_megabytes(processes: dict[str, psutil.Process]) -> dict[str, float]:
    """Resident memory less what is shared, which is libraries and those pages of Ray's object store once touched."""
    sizes = {name: process.memory_info() for name, process in processes.items()}
    return {name: (size.rss - size.shared) / MEGABYTE for name, size in sizes.items()}


def print_table(head: list[str], rows: list[list[str]]) -> None:
    print("".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows)), flush=True)


def print_health(seconds: list[float]) -> None:
    if seconds:
        median, slowest = 1000 * statistics.median(seconds), 1000 * max(seconds)
        print(f"`/health` answered {len(seconds):,} times: median {median:.0f} ms, slowest {slowest:,.0f} ms.\n")


def print_failures(failures: list[str]) -> None:
    for failure in list(dict.fromkeys(failures))[:20]:
        print(failure, file=sys.stderr)

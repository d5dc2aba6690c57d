"""all-MiniLM-L6-v2 beside a handler.py around sentence-transformers, and beside ONNX Runtime."""

import asyncio
import base64
import random
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import servers
from benchmarks.comparisons import median, rates
from benchmarks.report import write_table
from benchmarks.workloads import WORDS
from deployments.planning.machine import usable_cores
from tests.support.server import running_server

SOURCE = "sentence-transformers/all-MiniLM-L6-v2"
_ONNX = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"  # the same weights, in float32
_HANDLER = f"""
from sentence_transformers import SentenceTransformer

class EndpointHandler:
    def __init__(self, path):
        self.model = SentenceTransformer("{SOURCE}", device="cpu")

    def __call__(self, data):
        return self.model.encode(data["inputs"]).tolist()
"""
_CLIENTS, _LIST = 32, 64
_SINGLES, _LISTED = 192, 640  # texts in one run
_ONNX_BATCHES = (1, 2, 4, 8, 16, 32)

Send = Callable[[aiohttp.ClientSession, list[str]], Awaitable[list[np.ndarray]]]


@dataclass(frozen=True)
class Embedded:
    vectors: np.ndarray
    seconds: float

    @property
    def rate(self) -> float:
        return len(self.vectors) / self.seconds

    @classmethod
    def joined(cls, parts: list["Embedded"]) -> "Embedded":
        return cls(np.concatenate([part.vectors for part in parts]), sum(part.seconds for part in parts))


def embeddings() -> None:
    singles = [texts(seed, _SINGLES) for seed in range(3)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "handler.py").write_text(_HANDLER)
        with running_server({"device": "cpu", "models": {"model": {"family": "handler", "source": folder}}}) as server:
            crowded = [over_http(server.url, to_handler, each, 1, _CLIENTS) for each in singles]
            unhurried = [over_http(server.url, to_handler, each, 1, 2) for each in singles]
    peer = Onnx()
    with servers.modelyard("embedding", SOURCE) as served:
        ours = [over_http(served.url, to_openai, each, 1, _CLIENTS) for each in singles]
        lists, onnx = zip(*(in_turns(served.url, peer, texts(seed, _LISTED)) for seed in range(3, 6)), strict=True)
    comparisons = [
        (f"{_CLIENTS} clients, one text each", ours, "handler.py, same clients", crowded),
        (f"{_CLIENTS} clients, one text each", ours, "handler.py, 2 clients", unhurried),
        (f"1 client, lists of {_LIST}", lists, "ONNX Runtime float32", onnx),
    ]
    rows = [
        [name, rates(ours), other, rates(theirs), f"**{median(ours).rate / median(theirs).rate:.2f}×**"]
        for name, ours, other, theirs in comparisons
    ]
    pairs = [pair for _, ours, _, theirs in comparisons for pair in zip(ours, theirs, strict=True)]
    difference = max(np.abs(one.vectors - other.vectors).max() for one, other in pairs)
    note = (
        f"No number differed from the peer's by more than {difference:.0e}. "
        f"ONNX Runtime {onnxruntime.__version__} ran at its fastest batch size, which was {peer.batch_size}."
    )
    write_table("embeddings", ("Workload", "modelyard", "Peer", "Peer's rate", "Ratio"), rows, note)


def in_turns(url: str, peer: "Onnx", inputs: list[str]) -> tuple[Embedded, Embedded]:
    """List by list, since a virtual machine's speed drifts by more than the two differ."""
    ours, theirs = [], []
    for first in range(0, len(inputs), _LIST):
        ours.append(over_http(url, to_openai, inputs[first : first + _LIST], _LIST, 1))
        theirs.append(peer.run(inputs[first : first + _LIST], peer.batch_size))
        time.sleep(0.2)  # its threads spin for a while after their work
    return Embedded.joined(ours), Embedded.joined(theirs)


def texts(seed: int, count: int) -> list[str]:
    """Of 10 to 200 tokens: each word is one, and two are special."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=8 + index * 73 % 191)) for index in range(count)]


def over_http(url: str, send: Send, inputs: list[str], per_request: int, clients: int) -> Embedded:
    async def run() -> Embedded:
        async with aiohttp.ClientSession(url, raise_for_status=True) as session:
            await send(session, ["Warm up."])
            places, started = asyncio.Semaphore(clients), time.perf_counter()

            async def one(first: int) -> list[np.ndarray]:
                async with places:
                    return await send(session, inputs[first : first + per_request])

            replies = await asyncio.gather(*map(one, range(0, len(inputs), per_request)))
            return Embedded(np.concatenate(replies), time.perf_counter() - started)

    return asyncio.run(run())


async def to_openai(session: aiohttp.ClientSession, inputs: list[str]) -> list[np.ndarray]:
    """In base64, as the openai client asks by default."""
    async with session.post("/v1/embeddings", json={"input": inputs, "encoding_format": "base64"}) as reply:
        return [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in (await reply.json())["data"]]


async def to_handler(session: aiohttp.ClientSession, inputs: list[str]) -> list[np.ndarray]:
    async with session.post("/models/model", json={"inputs": inputs}) as reply:
        return list(np.array(await reply.json()))


class Onnx:
    """In this process, with no HTTP. Each list is tokenized, sorted by length and run in batches."""

    def __init__(self) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = usable_cores()
        self._session = onnxruntime.InferenceSession(hf_hub_download(*_ONNX), options)
        self._tokenizer = Tokenizer.from_pretrained(SOURCE)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        trials = [[self.run(texts(seed, _LIST), size).rate for size in _ONNX_BATCHES] for seed in range(10, 15)]
        self.batch_size = _ONNX_BATCHES[np.median(trials, axis=0).argmax()]

    def run(self, inputs: list[str], batch_size: int) -> Embedded:
        started = time.perf_counter()
        tokens = [encoding.ids for encoding in self._tokenizer.encode_batch(inputs)]
        order = np.argsort([len(each) for each in tokens])
        batches = [order[first : first + batch_size] for first in range(0, len(order), batch_size)]
        vectors = np.concatenate([self._batch([tokens[row] for row in rows]) for rows in batches])
        return Embedded(vectors[np.argsort(order)], time.perf_counter() - started)

    def _batch(self, tokens: list[list[int]]) -> np.ndarray:
        mask = np.arange(len(tokens[-1])) < np.array([[len(each)] for each in tokens])
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(tokens)
        arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
        sums = (mask[:, None].astype(np.float32) @ self._session.run(None, arrays)[0])[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

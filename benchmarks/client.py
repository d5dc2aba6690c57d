"""Sends a workload to an OpenAI-style server. It shares the cores with the server, so it does little."""

import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from benchmarks.workloads import Body, Workload

_WARM_UP = {"prompt": "Warm up.", "max_tokens": 4, "ignore_eos": True}


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    prompt_tokens: int = 0
    cached_tokens: int = 0
    arrivals: list[float] = field(default_factory=list)  # of a stream's pieces, in seconds since it was sent


@dataclass(frozen=True)
class Run:
    replies: list[Reply]
    seconds: float

    @property
    def rate(self) -> float:
        """Output tokens a second."""
        return sum(reply.tokens for reply in self.replies) / self.seconds


def run(url: str, workload: Workload, seed: int, stream: bool = False) -> Run:
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    bodies = [body | options for body in workload.bodies(seed)]
    send(url, _WARM_UP)
    started = time.perf_counter()
    with ThreadPoolExecutor(workload.clients) as pool:
        replies = list(pool.map(lambda body: send(url, body), bodies))
    return Run(replies, time.perf_counter() - started)


def run_whole(url: str, workload: Workload, seed: int) -> Run:
    """Hands the whole workload to benchmarks/openvino_peer.py, which times itself and returns no text."""

    def post(bodies: list[Body]) -> Run:
        payload = json.dumps({"bodies": bodies, "clients": workload.clients}).encode()
        with urllib.request.urlopen(url, payload, timeout=1800) as response:
            result = json.load(response)
        if result["tokens"] != (asked := [body["max_tokens"] for body in bodies]):
            raise RuntimeError(f"asked for {asked} tokens, got {result['tokens']}")
        return Run([Reply("", tokens) for tokens in result["tokens"]], result["seconds"])

    post([_WARM_UP])
    return post(workload.bodies(seed))


def send(url: str, body: Body) -> Reply:
    route = "chat/completions" if "messages" in body else "completions"
    payload = json.dumps({"model": "model"} | body).encode()
    request = urllib.request.Request(f"{url}/v1/{route}", payload, {"Content-Type": "application/json"})
    started, arrivals, pieces = time.perf_counter(), [], []
    with urllib.request.urlopen(request, timeout=1800) as response:
        for line in response if body.get("stream") else ():
            if line.startswith(b"data: {"):
                pieces.append(json.loads(line.removeprefix(b"data: ")))
                if pieces[-1]["choices"]:
                    arrivals.append(time.perf_counter() - started)
        pieces = pieces or [json.load(response)]
    usage = pieces[-1]["usage"]
    if body["ignore_eos"] and usage["completion_tokens"] != body["max_tokens"]:
        raise RuntimeError(f"asked for {body['max_tokens']} tokens, got {usage['completion_tokens']}")
    choices = [choice for piece in pieces for choice in piece["choices"]]
    text = "".join(choice["message"]["content"] if "message" in choice else choice["text"] for choice in choices)
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Reply(text, usage["completion_tokens"], usage["prompt_tokens"], cached, arrivals)

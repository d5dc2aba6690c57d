"""OpenVINO GenAI's continuous batching, with its default precisions. It runs in the environment build/openvino.

python -m benchmarks.openvino_peer MODEL.gguf THREADS PORT

One POST brings a whole workload, which is timed here, so the peer's rate includes no HTTP.
"""

import json
import sys
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from typing import Any

# Importing OpenVINO sends a usage event, unless the import of its telemetry fails, as this makes it do.
sys.modules["openvino_telemetry"] = None

import openvino_genai as genai  # noqa: E402

Body = dict[str, Any]


class Peer:
    def __init__(self, weights: str, threads: int) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size, scheduler.enable_prefix_caching = 2, True  # GB
        scheduler.max_num_seqs, scheduler.max_num_batched_tokens = 16, 256
        self._pipeline = genai.ContinuousBatchingPipeline(weights, scheduler, "CPU", {"INFERENCE_NUM_THREADS": threads})
        self._ids = count()

    def run(self, bodies: list[Body], clients: int) -> dict[str, Any]:
        """Keeps `clients` requests under way. Returns the seconds that all took, and how many tokens each got."""
        waiting, running, tokens = deque(enumerate(bodies)), {}, [0] * len(bodies)
        started = time.perf_counter()
        while waiting or running:
            while waiting and len(running) < clients:
                index, body = waiting.popleft()
                running[index] = self._pipeline.add_request(next(self._ids), body["prompt"], _settings(body))
            self._pipeline.step()
            for index, request in list(running.items()):
                if request.get_status() != genai.GenerationStatus.RUNNING:
                    tokens[index] = len(running.pop(index).read_all()[0].generated_ids)
        return {"seconds": time.perf_counter() - started, "tokens": tokens}


def _settings(body: Body) -> genai.GenerationConfig:
    settings = genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True)
    if body.get("temperature"):
        settings.do_sample, settings.temperature, settings.top_p = True, body["temperature"], body["top_p"]
    return settings


def main(weights: str, threads: str, port: str) -> None:
    peer = Peer(weights, int(threads))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._reply({})

        def do_POST(self) -> None:
            self._reply(peer.run(**json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def _reply(self, value: object) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

    HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A sleeping model's first token, beside that of a script which loads the model for itself."""

import statistics
import subprocess
import sys
import time

import httpx

from benchmarks.comparisons import SMOLLM
from benchmarks.engine import fill_cache
from benchmarks.report import write_table
from deployments.loading.files import with_weights
from tests.support.server import Server, running_server

_PROMPT = "The ferry left the harbour at a quarter to eight, although the wind had been rising since"
_RUNS = 3
_SETTLE_SECONDS = 2  # for the last turn's process to be gone
_SOON_ASLEEP = {"min_replicas": 0, "downscale_delay_s": 1, "look_back_period_s": 2}
_SCRIPT = """
import sys
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokens = model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), do_sample=False, max_new_tokens=1)
print(tokenizer.decode(tokens[0, -1:]), flush=True)
"""


def wake() -> None:
    fill_cache("causal", SMOLLM)  # a model that sleeps has run before
    model = {"family": "causal", "source": SMOLLM, "speculation": "off", "autoscaling": _SOON_ASLEEP}
    ours, theirs = [], []
    with running_server({"device": "cpu", "models": {"model": model}}, compile=None) as server:
        for _ in range(_RUNS):
            _wait_until_asleep(server)
            seconds, text = _wake_server(server)
            ours.append(seconds)
            _wait_until_asleep(server)
            seconds, expected = _run_script()
            theirs.append(seconds)
            if text != expected:
                raise RuntimeError(f"the server's token is {text!r}, and the script's {expected!r}")
    ratio = statistics.median(ours) / statistics.median(theirs)
    write_table(
        "wake",
        ["Seconds to the first token", "modelyard, asleep", "Script", "Our time over the script's"],
        [["SmolLM2-135M", _summary(ours), _summary(theirs), f"**{ratio:.2f}×**"]],
    )


def _wait_until_asleep(server: Server) -> None:
    server.wait_for(lambda: not server.replicas("model"))
    time.sleep(_SETTLE_SECONDS)


def _wake_server(server: Server) -> tuple[float, str]:
    body = {"model": "model", "prompt": _PROMPT, "max_tokens": 1, "temperature": 0}
    with httpx.Client(timeout=600) as client:
        begun = time.monotonic()
        reply = client.post(f"{server.url}/v1/completions", json=body).raise_for_status()
        seconds = time.monotonic() - begun
    if server.info("model")["compiled"] != "ready":
        raise RuntimeError(f"the model woke without its compiled step:\n{server.log[-4000:]}")
    return seconds, reply.json()["choices"][0]["text"]


def _run_script() -> tuple[float, str]:
    """It gets the model's folder, so it asks the Hub nothing. Its exit is not timed."""
    command = [sys.executable, "-c", _SCRIPT, str(with_weights(SMOLLM, None, code=False)), _PROMPT]
    begun = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as script:
        assert script.stdout
        text = script.stdout.readline().removesuffix("\n")
        return time.monotonic() - begun, text


def _summary(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"

"""modelyard's throughput beside its peers'."""

import asyncio
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import client, engine, servers
from benchmarks.ceiling import Ceiling
from benchmarks.client import Run
from benchmarks.ctranslate import CTranslate
from benchmarks.midsize import CONFIGS, write_checkpoint
from benchmarks.report import write_table
from benchmarks.streams import RUNS, compare_streams
from benchmarks.turns import Contender, in_turns, suspended
from benchmarks.workloads import WORKLOADS, Workload

SMOLLM, SMOLVLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
OURS, LLAMA, OPENVINO, SCRIPT = "modelyard", "llama-server F16", "OpenVINO GenAI", "`generate` script"
HEADER = ("Workload", OURS, "Peer", "Peer's rate", "Ratio")

Results = dict[str, list[Run]]  # of one workload, by contender


def causal() -> None:
    names = ("single", "mixed", "sampled", "prefix")
    with servers.modelyard("causal", SMOLLM) as served:
        with servers.llama_server(SMOLLM) as llama, servers.openvino(SMOLLM) as openvino:
            contenders = {
                OURS: Contender.over_http(served),
                LLAMA: Contender.over_http(llama),
                OPENVINO: Contender(partial(client.run_whole, openvino.url), openvino.root_pid),
            }
            results = {name: compare(contenders, name) for name in names}
            peaks = served.peak_megabytes(), llama.peak_megabytes()
        with suspended([served.root_pid]):
            note = _check_text(SMOLLM, results, {"single": 1, "mixed": 8, "prefix": 2})
        share = median(results["sampled"][OURS]).rate / median(results["mixed"][OURS]).rate
        write_table("causal", HEADER, rows(results), f"`sampled` runs at {share:.2f}× our own `mixed`.\n{note}")
        with servers.llama_server(SMOLLM, slots=max(RUNS)) as wide:
            compare_streams({OURS: Contender.over_http(served, True), LLAMA: Contender.over_http(wide, True)})
        costs = _serving_costs(served)
    ceiling = Ceiling.measure()
    shares = {name: ceiling.share(SMOLLM, median(results[name][OURS]), WORKLOADS[name].clients) for name in names}
    costs |= {
        "The machine's limits": f"{ceiling.flops / 1e9:.0f} GFLOP/s, {ceiling.bytes_a_second / 1e9:.0f} GB/s",
        "Share of those limits reached": ", ".join(f"{name} {share:.0%}" for name, share in shares.items()),
        "Peak memory of the replica": f"{peaks[0]:.0f} MB (llama-server: {peaks[1]:.0f} MB)",
    }
    write_table("costs", ("SmolLM2-135M", "Measured"), list(costs.items()))


def photos() -> None:
    name = "new photos"
    with servers.modelyard("vision", SMOLVLM) as served, servers.llama_server(SMOLVLM, sees=True) as llama:
        results = {name: compare({OURS: Contender.over_http(served), LLAMA: Contender.over_http(llama)}, name)}
    ours, theirs = (results[name][server][0].replies[0].prompt_tokens for server in (OURS, LLAMA))
    if abs(theirs / ours - 1) > 0.1:
        raise RuntimeError(f"the servers cut the photo differently: {ours} prompt tokens, and llama-server {theirs}")
    tokens = f"A prompt with its photo has {ours} tokens in modelyard, and {theirs} in llama-server."
    note = _check_text(SMOLVLM, results, {name: 1})
    write_table("photos", HEADER, rows(results), f"{tokens}\n{note}")


def seq2seq() -> None:
    source = "google/flan-t5-base"
    with servers.modelyard("seq2seq", source) as served:
        contenders = {OURS: Contender.over_http(served), "CTranslate2 float32": Contender(CTranslate(source).run)}
        results = {name: compare(contenders, name) for name in ("single", "mixed")}
    note = _check_text(source, results, {"single": 1, "mixed": 4})
    write_table("seq2seq", HEADER, rows(results), note)


def vision() -> None:
    with servers.modelyard("vision", SMOLVLM) as served:
        results = {"vision": compare({OURS: Contender.over_http(served)}, "vision")}
    note = _check_text(SMOLVLM, results, {"vision": 4})
    write_table("vision", HEADER, rows(results), note)


def midsize() -> None:
    results = {}
    for model in CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(model, Path(folder))
            with servers.modelyard("causal", folder) as served, servers.llama_server(folder) as llama:
                contenders = {OURS: Contender.over_http(served), LLAMA: Contender.over_http(llama)}
                results |= {f"{model}, {name}": compare(contenders, name) for name in ("single", "mixed")}
    write_table("midsize", HEADER, rows(results))


def compare(contenders: Mapping[str, Contender], name: str) -> Results:
    return in_turns(contenders, WORKLOADS[name], _seeds(name))


def thrice(measure: Callable[[int], Run], first_seed: int = 1) -> list[Run]:
    return [measure(seed) for seed in range(first_seed, first_seed + 3)]


def over_http(served: servers.Served, name: str) -> list[Run]:
    return [client.run(served.url, WORKLOADS[name], seed) for seed in _seeds(name)]


def median(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.rate)[len(runs) // 2]


def rates(runs: list[Run]) -> str:
    low, middle, high = (f"{rate:.3g}" for rate in np.percentile([run.rate for run in runs], [0, 50, 100]))
    return f"{middle} ({low} to {high})" if len(runs) > 1 else middle


def row(name: str, ours: list[Run], peer: str, theirs: list[Run], is_fastest: bool = True) -> list[str]:
    ratio = f"{median(ours).rate / median(theirs).rate:.2f}×"
    return [name, rates(ours), peer, rates(theirs), f"**{ratio}**" if is_fastest else ratio]


def rows(results: Mapping[str, Results]) -> list[list[str]]:
    """A row for each workload and peer. The fastest peer comes first, and its ratio is bold."""
    table = []
    for name, runs in results.items():
        peers = sorted(runs.keys() - {OURS}, key=lambda peer: -median(runs[peer]).rate)
        table += [row(name, runs[OURS], peer, runs[peer], is_fastest=peer == peers[0]) for peer in peers]
    return table


def _seeds(name: str) -> range:
    """Each workload has seeds of its own, or one's prompts would begin as another's did."""
    first = 10 * list(WORKLOADS).index(name)
    return range(first, first + 3)


def _check_text(source: str, results: Mapping[str, Results], requests: Mapping[str, int]) -> str:
    """Adds the `generate` script to `results`, and says how many of its texts equal ours.

    It gets only the first few `requests` of a workload's first run. It takes them one by one, so more would not
    change its rate.
    """
    pairs = []
    with servers.baseline(source) as script:
        for name, count in requests.items():
            plain = client.run(script.url, WORKLOADS[name].first(count), _seeds(name)[0])
            results[name][SCRIPT] = [plain]
            pairs += zip(results[name][OURS][0].replies[:count], plain.replies, strict=True)
    # The script decodes without the prompt, and so may lose the first space.
    same = sum(one.text.strip() == other.text.strip() for one, other in pairs)
    return f"The script answered {len(pairs)} of the requests, and {same} of them got the same text from modelyard."


def _serving_costs(served: servers.Served) -> dict[str, str]:
    def run_streamed(workload: Workload, seed: int) -> Run:
        return client.run(served.url, workload, seed + 10, stream=True)  # the server has seen this seed's prompts

    with engine.tuned_worker("causal", SMOLLM) as worker:
        contenders = {
            "bare": Contender(lambda workload, seed: asyncio.run(engine.run(worker, workload, seed))),
            "whole": Contender.over_http(served),
            "streamed": Contender(run_streamed, served.root_pid),
        }
        bare, whole, streamed = in_turns(contenders, WORKLOADS["mixed"], range(100, 103)).values()
    serving, streaming = 1 - median(whole).rate / median(bare).rate, 1 - median(streamed).rate / median(whole).rate
    return {
        "Ray and HTTP, on `mixed`": f"{serving:.0%} of the bare engine's {rates(bare)} tokens/s",
        "Streaming, on `mixed`": f"{streaming:.0%}, leaving {rates(streamed)} tokens/s",
    }

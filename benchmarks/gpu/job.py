"""The process of one job, as supervisor.py starts it."""

import argparse
import faulthandler
import logging
import os
import platform
import signal
import sys
from importlib import metadata
from textwrap import shorten

import torch

from benchmarks.gpu.baselines import time_baselines
from benchmarks.gpu.interpreter import allow_tensors_as_loop_bounds, pretend_few_processors
from benchmarks.gpu.precision import check_precision
from benchmarks.gpu.results import send
from benchmarks.gpu.subject import Subject
from benchmarks.gpu.testing import ROOT, run_tests
from benchmarks.gpu.timing import time_engine
from benchmarks.gpu.workload import GIB

_ON_MODELS = {"precision": check_precision, "engine": time_engine, "baselines": time_baselines}
_WARNING_CHARACTERS = 1000
_RANKS_TEST_SECONDS = 90  # each starts two processes, which compile their kernels
_LAST_TEST_SECONDS = 30  # a kernel's test may take this long to compile and run


class _Warnings(logging.Handler):
    """The engine's warnings say why it refused a fast path, so they belong in the report."""

    def emit(self, record: logging.LogRecord) -> None:
        send("note", shorten(record.getMessage(), _WARNING_CHARACTERS))


def describe_machine(dry_run: bool) -> None:
    revision = (ROOT / "REVISION").read_text().strip() if (ROOT / "REVISION").is_file() else "from a checkout"
    packages = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "triton", "transformers"))
    cores = len(os.sched_getaffinity(0))
    send("note", f"modelyard {revision}; Python {platform.python_version()}, {packages}; {cores} cores")
    if dry_run:
        send("ok", "a dry run: tiny models on the CPU, in Triton's interpreter. Its times mean nothing.", at_once=cores)
    elif not torch.cuda.is_available():
        send("failed", "PyTorch finds no CUDA device. --dry-run needs none.")
    else:
        card = torch.cuda.get_device_properties(0)
        memory, rated = card.total_memory / GIB, 2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8
        text = f"{card.name}, sm_{card.major}{card.minor}, {memory:.0f} GiB, rated at {rated / 1e9:,.0f} GB a second"
        # The largest check takes 10 GiB of the card, and the others about 4 each.
        send("ok", f"{text}; CUDA {torch.version.cuda}", at_once=max(min(cores, int(memory - 10) // 4), 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["machine", "parity", "kernels", "ranks", "architectures", *_ON_MODELS])
    parser.add_argument("subject", nargs="?", help="a model, or a share of the tests such as 0/4")
    parser.add_argument("--dry-run", action="store_true")
    args = parser.parse_args()
    faulthandler.enable(stderr := os.dup(2))  # a copy, since pytest redirects the original
    faulthandler.register(signal.SIGTERM, stderr, chain=True)
    if args.dry_run:
        allow_tensors_as_loop_bounds()
        if args.kind != "kernels":
            pretend_few_processors()
    seconds = float(sys.stdin.readline())
    if args.kind == "machine":
        describe_machine(args.dry_run)
    elif args.kind == "parity":
        run_tests(f"tests/engine/test_on_gpu.py::test_the_fast_paths_match_generate[{args.subject}]")
    elif args.kind == "ranks" and not args.dry_run and torch.cuda.device_count() < 2:
        send("skipped", "tensor parallelism needs two cards")
    elif args.kind == "ranks":
        run_tests("tests/engine/test_on_gpu.py::test_two_ranks_match_generate", seconds=seconds - _RANKS_TEST_SECONDS)
    elif args.kind == "architectures":
        run_tests("tests/engine/test_on_gpu.py", *map(int, args.subject.split("/")))
    elif args.kind == "kernels":
        index, shares = map(int, args.subject.split("/"))
        cases = 1 if args.dry_run else None
        run_tests("tests/engine/kernels", index, shares, cases=cases, seconds=seconds - _LAST_TEST_SECONDS)
    else:
        logging.getLogger("deployments").addHandler(_Warnings(logging.WARNING))
        with torch.no_grad():
            _ON_MODELS[args.kind](Subject(args.subject, args.dry_run))


if __name__ == "__main__":
    main()
    os._exit(0)  # results are flushed as they are sent, and taking torch apart would take seconds

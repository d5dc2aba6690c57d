"""Checks modelyard's engine on this machine's cards, times it beside transformers, and writes a report."""

import argparse
import asyncio
import os
import signal
import sys
import time
from pathlib import Path

from benchmarks.gpu.report import Report
from benchmarks.gpu.results import Result
from benchmarks.gpu.supervisor import Job, Supervisor
from benchmarks.gpu.workload import MODELS

PARTS = ("parity", "precision", "kernels", "ranks", "engine", "baselines")
ON_REQUEST = ("architectures",)  # all of tests/engine/test_on_gpu.py, which needs a run to itself
_MINUTES = 8.75  # which leaves time to unpack the bundle and to clean up within nine
_DRY_RUN_MINUTES = 30  # it needs far fewer, unless the machine is busy
# The most that these may take, as shares of the whole run. What one of them does not use goes to those after it.
_CHECKS_SHARE = 0.42  # all checks together, with their cold builds
_TIMING_SHARES = {"engine": 0.2, "baselines": 0.15}  # each model


class Run:
    """The checks share the card and the cores. Then each timing has the card to itself, ours before the baselines."""

    def __init__(self, args: argparse.Namespace, report: Report) -> None:
        self._args = args
        self._report = report
        self._seconds = 60 * (args.minutes or (_DRY_RUN_MINUTES if args.dry_run else _MINUTES))
        self._started = time.monotonic()
        self._environment = os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
        self._environment.pop("TRITON_INTERPRET", None)
        if args.dry_run:
            self._environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

    async def execute(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
        end = self._started + self._seconds
        # Each process would otherwise start a compiler for every core.
        sharing = Supervisor(self._environment | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}, self._report.add)
        await sharing.run([self._job("machine")], 1, end)
        if self._report.failed:
            return
        at_once = self._report.results[-1][1].figures["at_once"]
        timings = [
            self._job(part, model, self._seconds * share)
            for part, share in _TIMING_SHARES.items()
            if part in self._args.parts
            for model in self._args.models
        ]
        checks_end = self._started + self._seconds * _CHECKS_SHARE if timings else end
        await sharing.run(self._checks(at_once), at_once, checks_end)
        await Supervisor(self._environment, self._report.add).run(timings, at_once if self._args.dry_run else 1, end)

    def _checks(self, at_once: int) -> list[Job]:
        jobs = [self._job("parity", MODELS[model]) for model in self._args.models if "parity" in self._args.parts]
        jobs += [self._job("precision", model) for model in self._args.models if "precision" in self._args.parts]
        jobs += [self._job("ranks")] if "ranks" in self._args.parts else []
        shares = max(at_once - len(jobs), 2)
        for part in ("kernels", "architectures"):
            if part in self._args.parts:
                jobs += [self._job(part, f"{index}/{shares}") for index in range(shares)]
        return jobs

    def _job(self, part: str, subject: str = "", seconds: float = float("inf")) -> Job:
        command = [sys.executable, "-m", "benchmarks.gpu.job", part, subject]
        return Job(f"{part} {subject}".strip(), [*command, "--dry-run"] if self._args.dry_run else command, seconds)


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="do all of it in miniature on the CPU")
    parser.add_argument("--minutes", type=float, help=f"the limit; the default of {_MINUTES} suits an H100")
    parser.add_argument("--parts", nargs="+", choices=(*PARTS, *ON_REQUEST), default=PARTS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    default = Path(os.environ.get("OUT") or ".", "gpu-report.txt")
    parser.add_argument(
        "--report", type=Path, default=default, help="by default gpu-report.txt, in $OUT if that is set"
    )
    args = parser.parse_args()
    if args.minutes is not None and not args.minutes > 0:
        parser.error("--minutes must be more than 0")
    try:
        report = Report(args.report)
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    try:
        asyncio.run(Run(args, report).execute())
    except (KeyboardInterrupt, asyncio.CancelledError):
        report.add("run", Result("failed", "was interrupted"))
    report.summarize()
    print(f"The report is in {report.path}.")
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())

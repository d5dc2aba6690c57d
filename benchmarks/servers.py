"""Starts the servers that are compared, on loopback."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from deployments.families import FAMILIES
from deployments.loading.files import with_weights
from deployments.planning.machine import usable_cores
from tests.support.server import ROOT, free_ports, is_healthy, running_server, started, wait_until

_COMPILE_SECONDS = 1800
LLAMA_CPP = ROOT / "build/llama"
_OPENVINO_PYTHON = ROOT / "build/openvino/bin/python"


@dataclass(frozen=True)
class Served:
    url: str
    pid: int  # of the process that holds the model
    root_pid: int  # of the process that started all the others
    ready_seconds: float
    compiled_seconds: float | None = None

    def peak_megabytes(self) -> float:
        return self._megabytes("VmHWM")

    def resident_megabytes(self) -> float:
        return self._megabytes("VmRSS")

    def _megabytes(self, field: str) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def modelyard(
    family: str, source: str, env: dict[str, str] | None = None, **settings: Any
) -> AbstractContextManager[Served]:
    """With one model. `speculation` is off unless `settings` have it."""
    if FAMILIES[family].interface == "generate":
        settings.setdefault("speculation", "off")  # the workloads' text repeats itself, which would flatter it
    return modelyard_with({"model": {"family": family, "source": source, **settings}}, env)


@contextmanager
def modelyard_with(models: dict[str, dict[str, Any]], env: dict[str, str] | None = None) -> Iterator[Served]:
    """The real `serve run` once every step is compiled. One of the models must be called `model`."""
    begun = time.monotonic()
    with running_server({"device": "cpu", "models": models}, env, compile=None) as server:
        ready = time.monotonic() - begun
        for name in models:
            while server.info(name)["compiled"] == "pending" and time.monotonic() - begun < _COMPILE_SECONDS:
                time.sleep(2)
            if server.info(name)["compiled"] != "ready":
                raise RuntimeError(f"the step was not compiled:\n{server.log[-4000:]}")
        yield Served(server.url, server.replicas("model")[0].pid, server.pid, ready, time.monotonic() - begun)


@contextmanager
def llama_server(
    source: str, slots: int = 16, arguments: Sequence[str] = (), context: int = 20480, sees: bool = False
) -> Iterator[Served]:
    """`source` is a checkpoint, which is converted to F16, or a GGUF file. `context` is the cache's size in tokens."""
    program = _installed(Path(os.environ.get("LLAMA_SERVER", LLAMA_CPP / "llama-server")))
    weights = ["-m", source if source.endswith(".gguf") else str(_converted(source))]
    if sees:
        weights += ["--mmproj", str(_converted(source, "--mmproj"))]
    options = f"--host 127.0.0.1 --offline -t {usable_cores()} -np {slots} -c {context} -fa on -kvu --port"
    with _listening([program, *weights, *arguments, *options.split()]) as served:
        yield served


@contextmanager
def openvino(source: str) -> Iterator[Served]:
    """With the same F16 file as llama-server. `client.run_whole` sends it a workload."""
    command = [_installed(_OPENVINO_PYTHON), "-m", "benchmarks.openvino_peer", str(_converted(source))]
    with _listening([*command, str(usable_cores())]) as served:
        yield served


@contextmanager
def baseline(source: str) -> Iterator[Served]:
    with _listening([sys.executable, "-m", "benchmarks.baseline", source]) as served:
        yield served


def write_gguf(source: str, target: Path, *options: str) -> None:
    """The same weights in F16, through llama.cpp's own converter."""
    folder = with_weights(source, None, code=False)
    # For Qwen3.5 it would otherwise expect the layers that predict further tokens.
    no_mtp = ["--no-mtp"] if "qwen3_5" in (folder / "config.json").read_text() else []
    _convert("convert_hf_to_gguf.py", folder, target, [*no_mtp, *options])


def lora_as_gguf(folder: Path, base: str) -> Path:
    """Writes the adapter in F16 beside its folder, through llama.cpp's own converter."""
    target = folder.with_name(f"{folder.name}.gguf")
    _convert("convert_lora_to_gguf.py", folder, target, ["--base", str(with_weights(base, None, code=False))])
    return target


def _installed(program: Path) -> str:
    if not program.is_file():
        raise SystemExit(f"{program} is missing: run `make bench-peers`")
    return str(program)


@cache
def _converted(source: str, *options: str) -> Path:
    """A file that lasts until this process ends."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    write_gguf(source, target := Path(folder, "f16.gguf"), *options)
    return target


def _convert(script: str, folder: Path, target: Path, options: list[str]) -> None:
    command = [sys.executable, str(LLAMA_CPP / script), str(folder), "--outtype", "f16", "--outfile", str(target)]
    converted = subprocess.run([*command, *options], capture_output=True, text=True)
    if converted.returncode:
        raise RuntimeError(f"{folder} could not be converted:\n{converted.stderr[-2000:]}")


@contextmanager
def _listening(command: list[str]) -> Iterator[Served]:
    """The command's last argument is to be the port."""
    (port,), begun = free_ports(1), time.monotonic()
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile() as log, started([*command, str(port)], os.environ, Path(log.name)) as process:
        wait_until(lambda: is_healthy(url), explain=Path(log.name).read_text)
        yield Served(url, process.pid, process.pid, time.monotonic() - begun)

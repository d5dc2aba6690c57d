"""Compiles in other processes and keeps the results on disk."""

import os
import platform
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

import psutil
import torch
from filelock import Timeout

from deployments.engine.cpu import disk_cache

_POLL_SECONDS = 0.2
_NICENESS = 4  # more than the replica's, which on Linux leaves it 30% of a core that the two share


class BuildFailed(Exception):
    pass


class Builder:
    """Its methods block, and give up once `stopped` is set."""

    def __init__(self, stopped: threading.Event, on_miss: Callable[[], None] = lambda: None) -> None:
        """`on_miss` is called when something is not in the cache, before the wait for it begins."""
        self._stopped = stopped
        self._on_miss = on_miss

    @classmethod
    def finding_only(cls) -> "Builder":
        """One that raises BuildFailed for whatever is not in the cache."""
        (stopped := threading.Event()).set()
        return cls(stopped)

    def cached(self, name: str, inputs: bytes, build: Callable[[Path], None]) -> Path:
        """The file that `build` writes. `inputs` is all that it depends on, besides torch and the processor."""
        key = cache_key(inputs)
        while not (found := disk_cache.find(key, name)):
            self._check_wanted()
            self._on_miss()
            with suppress(Timeout), disk_cache.writers_lock(name).acquire(_POLL_SECONDS):
                return disk_cache.find(key, name) or disk_cache.add(key, name, build)
        return found

    def run(self, command: list[str], environment: dict[str, str] | None = None, *, nice: bool = False) -> None:
        """With `nice` it gives way to the replica's threads, but a busy replica cannot starve it."""
        with tempfile.TemporaryFile() as log:
            process = psutil.Popen(
                command,
                env=os.environ | (environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            if nice:
                with suppress(psutil.Error):
                    process.nice(min(process.nice() + _NICENESS, 19))
            while process.poll() is None and not self._stopped.wait(_POLL_SECONDS):
                pass
            if process.poll() is None:
                for each in (*process.children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                process.wait()
            self._check_wanted()
            if process.returncode:
                log.seek(0)
                raise BuildFailed(log.read().decode(errors="replace").strip()[-1500:])

    def _check_wanted(self) -> None:
        if self._stopped.is_set():
            raise BuildFailed("the replica is closing")


def cache_key(inputs: bytes) -> str:
    return blake2b(inputs + f"{torch.__version__} {_processor()}".encode(), digest_size=12).hexdigest()


def compiler() -> str:
    name = os.environ.get("CXX", "g++")  # as for torch's own compiler
    if not (found := shutil.which(name)):
        raise BuildFailed(f"there is no C++ compiler ({name})")
    return found


def _processor() -> str:
    """What is built uses every instruction that this processor has."""
    described = Path("/proc/cpuinfo")
    lines = described.read_text().splitlines() if described.is_file() else []
    return next((line for line in lines if line.startswith(("flags", "Features"))), platform.platform())

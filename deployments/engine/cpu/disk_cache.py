"""The folder that keeps kernels, packed weights and compiled steps from one start to the next.

An entry is a file named KEY-CHECKSUM-NAME. It arrives by a rename and is never changed, so a replica that has mapped
one does not notice when it is deleted. Its time of modification is that of its last use.
"""

import logging
import math
import mmap
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock
from huggingface_hub import constants

logger = logging.getLogger(__name__)

_LIMIT_VARIABLE = "MODELYARD_CACHE_GB"
_DEFAULT_GIGABYTES, _LEAST_GIGABYTES = 20, 0.1
_GIGABYTE = 2**30
_LARGEST_SHARE = 0.9  # of the limit, or of the disk's free space; the rest is left for the builds and for others


def folder() -> Path:
    return Path(constants.HF_ASSETS_CACHE, "modelyard", "cpu", "builds")


def limit_bytes() -> int:
    stated = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_GIGABYTES
    with suppress(ValueError):
        if _LEAST_GIGABYTES <= float(stated) < math.inf:
            return int(float(stated) * _GIGABYTE)
    raise ValueError(f"{_LIMIT_VARIABLE} must be a number of at least {_LEAST_GIGABYTES}, not '{stated}'")


def find(key: str, name: str) -> Path | None:
    """Reads the whole entry, and deletes it if it is damaged."""
    for path in folder().glob(f"{key}-*-{name}"):
        with suppress(OSError):  # it has just been deleted, or the folder is read-only
            if path.name == f"{key}-{_checksum(path)}-{name}":
                with suppress(OSError):
                    os.utime(path)
                return path
            logger.warning("Ignoring the damaged file %s", path)
            path.unlink()
    return None


def writers_lock(name: str) -> BaseFileLock:
    """Replicas that share the folder write entries of one name in turn."""
    folder().mkdir(parents=True, exist_ok=True)
    return FileLock(folder() / f"{name}.lock")


def add(key: str, name: str, write: Callable[[Path], None]) -> Path:
    """Call it with the `writers_lock`. `write` may put other files beside its own, which are not kept."""
    for abandoned in folder().glob(f"{name}.work*"):  # by a process that was killed
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{name}.work", dir=folder()) as work:
        write(written := Path(work, name))
        _flush(written)
        _evict(limit_bytes() - written.stat().st_size)
        return written.replace(folder() / f"{key}-{_checksum(written)}-{name}")


def make_room(size: int) -> None:
    """For a large entry, before it is written. Raises OSError if it should not be."""
    needs = f"it would take {size / _GIGABYTE:.2f} GB"
    if size > _LARGEST_SHARE * limit_bytes():
        raise OSError(f"{needs}, and {_LIMIT_VARIABLE} allows {limit_bytes() / _GIGABYTE:g} for the whole cache")
    _evict(limit_bytes() - size)
    if size > _LARGEST_SHARE * (free := shutil.disk_usage(folder()).free):
        raise OSError(f"{needs}, and the disk has {free / _GIGABYTE:.2f} free")


def _evict(most_bytes: int) -> None:
    """Keeps the most recently used entries that fit. A large one that does not takes no small ones with it."""
    entries = []
    for path in folder().glob("*-*"):
        with suppress(FileNotFoundError):
            entries.append((path.stat(), path))
    total = 0
    for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if total + stat.st_size <= most_bytes:
            total += stat.st_size
        else:
            with suppress(OSError):
                path.unlink()


def _flush(path: Path) -> None:
    """Drops the small pages that writing left in the system's cache, so that `_checksum` brings in huge ones."""
    with path.open("rb") as file, suppress(AttributeError):  # only Linux has the second call
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _checksum(path: Path) -> str:
    """Reads the file into huge pages where the system has them. Whoever maps it next then reads it faster."""
    if not path.stat().st_size:
        return "empty"  # it cannot be mapped
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        with suppress(AttributeError, OSError):
            content.madvise(mmap.MADV_HUGEPAGE)
        return f"{zlib.crc32(content):08x}"

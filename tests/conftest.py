import ctypes
import gc
import os
import threading
from contextlib import suppress
from functools import partial

import psutil
import pytest
from hypothesis import settings

RAY_WORKER_NICENESS = 15

os.environ.setdefault("GOMP_SPINCOUNT", "5000")  # as in a replica, and before torch is imported
if "PYTEST_XDIST_WORKER" in os.environ:  # OpenMP's threads wait for each other when another process has a core
    os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Removes the packed weights that the tests add to the cache, since most are of temporary models."""
    from deployments.engine.cpu import disk_cache

    def remove_new():
        for path in set(disk_cache.folder().glob("*-weights.pt")) - before:
            path.unlink(missing_ok=True)

    if "PYTEST_XDIST_WORKER" not in os.environ:
        before = set(disk_cache.folder().glob("*-weights.pt"))
        session.config.add_cleanup(remove_new)


def pytest_collection():
    """On some processors, the oracles' import of bitsandbytes would download a Hub kernel and run it."""
    from deployments.loading.hub_kernels import allow_hub_kernels

    allow_hub_kernels(False)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps tests that share a server in one process: those of a file, and all that start Ray.

    Two busy clusters take as long together as one after the other. Ray's group is the longest, so it goes first.
    """
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item.path)))
    items.sort(key=lambda item: (_group(item.path) != "ray", _gives_way(item.path)))


def pytest_collection_finish():
    """As in a replica: or every full collection would walk all that the tests have imported."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    """Ray's workers lower their own priority. The other test process does too, or they would get little of a core."""
    if "PYTEST_XDIST_WORKER" in os.environ and _gives_way(item.path):
        os.nice(max(0, RAY_WORKER_NICENESS - os.nice(0)))


def _gives_way(path):
    """Chromium raises the priority of some of its threads, and would starve the rest and the server.

    A process cannot take its priority back, so the browser's tests run before those that lower it.
    """
    return _group(path) != "ray" and path.parent.name != "playground"


def _group(path):
    name = f"{path.parent.name}.{path.stem}"
    return "ray" if name.startswith(("clients.", "serving.", "cli.test_serve")) else name


@pytest.fixture(scope="module", autouse=True)
def memory_returned():
    """Or each process would keep the largest models that it has ever loaded, and leave Ray none of the memory."""
    yield
    if psutil.Process().memory_info().rss > 3 * 2**30:  # a collection takes a second
        gc.collect()
        with suppress(OSError):  # not glibc
            ctypes.CDLL("libc.so.6").malloc_trim(0)


@pytest.fixture
def two_threads():
    """For our kernels, which divide their work among threads."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def cpu_kernels(two_threads):
    """Loads torch.ops.modelyard, for tests that call it directly."""
    import torch

    from deployments.engine.cpu.builds import Builder
    from deployments.engine.cpu.kernels import build_kernels, load_kernels

    load_kernels(build_kernels(Builder(threading.Event())))
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def no_lingering(monkeypatch):
    """An adapter that a release has dropped is unloaded as soon as it is idle."""
    monkeypatch.setattr("deployments.worker.adapter_cache.LINGER_SECONDS", 0)


@pytest.fixture(scope="session")
def standins(tmp_path_factory):
    """A folder holding deepseek, extended-llama, extended-tokenizer and qwen3_5."""
    from tests.support.checkpoints import write_standins

    folder = tmp_path_factory.mktemp("standins")
    write_standins(folder)
    return folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a small random Llama."""
    from tests.support.architectures import write_text_model

    folder = tmp_path_factory.mktemp("llama")
    write_text_model("llama", folder)
    return folder


@pytest.fixture(scope="session")
def reference(llama):
    from tests.support.oracle import reference_model

    return reference_model("causal", llama)


@pytest.fixture(params=["plain", "kernels", pytest.param("compiled", marks=pytest.mark.compiled)])
def on_path(request):
    """Opens a worker, as `working` does, on each of the CPU's paths in turn."""
    from tests.support.paths import worker_on

    if request.param != "plain":
        request.getfixturevalue("two_threads")
    return partial(worker_on, request.param)

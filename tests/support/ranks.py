"""Real ranks without Ray: processes that each hold a Rank, and are kept for the next model when theirs closes."""

import multiprocessing
import os
import pickle
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from deployments.config import Limits, ModelSettings
from deployments.engine import startup
from deployments.engine.architecture import Architecture
from deployments.engine.cpu import setup
from deployments.engine.cpu.builds import BuildFailed
from deployments.engine.parallel import collectives
from deployments.loading.sharding import plan
from deployments.loading.sharding.cuts import Shard
from deployments.worker import loader
from deployments.worker import rank as rank_module
from deployments.worker.rank import Rank
from deployments.worker.sharded import ShardedWorker
from tests.support.oracle import recorded_logits

POISON = 4999  # a token
here = SimpleNamespace(rank=None, stack=ExitStack(), logits=None)  # in a rank's process


class RankPool:
    """With `cards`, each process sees one GPU, as it does under Ray."""

    def __init__(self, size, cards=False):
        context = multiprocessing.get_context("spawn" if cards else "forkserver")
        multiprocessing.set_forkserver_preload([__name__])
        self.processes = [_Process(context, str(index) if cards else None) for index in range(size)]
        self._folder = tempfile.TemporaryDirectory()
        self._device = "cuda" if cards else "cpu"

    @contextmanager
    def working(self, family, source, ranks, within=(), host="127.0.0.1", **settings):
        """`within` are context managers of this module or another importable one, which each rank enters first."""
        settings = ModelSettings(
            family=family, source=str(source), tensor_parallel=ranks, **{"compile": False} | settings
        )
        processes = self.processes[:ranks]
        for index, process in enumerate(processes):
            process.run(_open, settings, Shard(index, ranks), host, self._device, self._folder.name, within).result()
        worker = ShardedWorker("model", settings, Limits(), processes)
        worker.recorded_logits = processes[0].recorded_logits
        try:
            yield worker
        finally:
            worker.close()

    def close(self):
        for process in self.processes:
            process.end()
        self._folder.cleanup()


class _Process:
    def __init__(self, context, card):
        self._connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, card), daemon=True)
        self.process.start()
        theirs.close()
        self._futures, self._numbers, self._sending = {}, count(), threading.Lock()
        threading.Thread(target=self._receive, daemon=True).start()

    def run(self, function, *arguments):
        with self._sending:
            future = self._futures[number := next(self._numbers)] = Future()
            try:
                self._connection.send_bytes(pickle.dumps((number, function, arguments)))
            except OSError as error:
                self._futures.pop(number).set_exception(error)
        return future

    def call(self, method, *arguments):
        return self.run(_call, method, *arguments)

    def pulse(self):
        return self.run(_pulse)

    def kill(self):
        self.run(_close)

    def enter(self, manager):
        self.run(_enter, manager).result()

    def end(self):
        self.process.kill()
        self.process.join()

    @contextmanager
    def recorded_logits(self):
        self.run(_record).result()
        yield _Logits(self)

    def _receive(self):
        with suppress(EOFError, OSError):
            while True:
                number, result, error = pickle.loads(self._connection.recv_bytes())
                future = self._futures.pop(number)
                future.set_exception(error) if error else future.set_result(result)
        with self._sending:
            self._connection.close()
            for future in self._futures.values():
                future.set_exception(ConnectionError("its process has ended"))


class _Logits:
    def __init__(self, process):
        self._process = process

    def __getitem__(self, seed):
        return self._process.run(_recorded, seed).result()


@contextmanager
def without_compiler():
    with patch.object(setup, "build_step", side_effect=BuildFailed("left out of this test")):
        yield


@contextmanager
def on_pretend_gpu(short=False):
    """It needs TRITON_INTERPRET=1. With `short`, the second rank's first measurement and first capture fail."""
    from benchmarks.gpu.interpreter import allow_tensors_as_loop_bounds
    from deployments.engine.cuda.kernels import card
    from tests.support.pretend_gpu import PretendGpu, pretending

    def failing_once(method, error):
        errors = [error]

        def call(*arguments):
            result = method(*arguments)
            if errors and torch.distributed.get_rank() == 1:
                raise errors.pop()
            return result

        return call

    gpu = PretendGpu()
    if short:
        gpu.peak_bytes = failing_once(gpu.peak_bytes, torch.OutOfMemoryError())
        gpu.capture = failing_once(gpu.capture, RuntimeError())
    allow_tensors_as_loop_bounds()
    with (
        pretending(gpu),
        patch.object(rank_module, "gpu_for", loader.gpu_for),
        patch.object(card, "describe", lambda _: replace(card.H100, processors=1)),
    ):
        yield


@contextmanager
def from_the_cache():
    with patch.object(loader, "load_model", side_effect=AssertionError("the checkpoint was read")):
        yield


@contextmanager
def without_name_server():
    """A TCPStore asks for the name of its peer's address. With this, glibc sends no query."""
    with patch.dict(os.environ, RES_OPTIONS="attempts:0"):
        yield


@contextmanager
def with_whole_shared_experts():
    with patch.object(plan, "_shared_experts", lambda *_: {}):
        yield


@contextmanager
def with_steps_by_the_rank():
    """As when the ranks have different numbers of threads."""

    def step_tokens(settings, gpu):
        return settings.step_tokens or 8 * (1 + torch.distributed.get_rank())

    with patch.object(startup, "step_tokens", step_tokens), patch.object(rank_module, "step_tokens", step_tokens):
        yield


@contextmanager
def without_room_for_adapters():
    with patch.object(rank_module, "on_devices", side_effect=torch.OutOfMemoryError("no room")):
        yield


@contextmanager
def with_a_norm_in_each_mlp():
    forward = LlamaMLP.forward
    with patch.object(
        LlamaMLP, "forward", lambda *arguments: torch.nn.functional.normalize(forward(*arguments), dim=-1)
    ):
        yield


@contextmanager
def failing_on_poison():
    """A step with that token raises in its second layer, after the collectives of the first."""
    forward, attend = Architecture.forward, Architecture.attend

    def remember(architecture, inputs, backend):
        here.is_poisoned = POISON in inputs.input_ids
        return forward(architecture, inputs, backend)

    def fail(architecture, backend, module, *arguments):
        if here.is_poisoned and module.layer_idx == 1:
            raise ArithmeticError("poison")
        return attend(architecture, backend, module, *arguments)

    with patch.multiple(Architecture, forward=remember, attend=fail):
        yield


def traffic():
    """Run it in a rank: how many collectives it has made, and their bytes."""
    return collectives.traffic.collectives, collectives.traffic.bytes


def _serve(connection, card):
    if card:
        os.environ["CUDA_VISIBLE_DEVICES"] = card
        torch.backends.cudnn.allow_tf32 = False
    calls, sending = ThreadPoolExecutor(1), threading.Lock()

    def answer(number, function, arguments):
        try:
            reply = pickle.dumps((number, function(*arguments), None))
        except Exception as error:
            if function is not _pulse:
                rank_module.logger.exception("A rank's call failed")
            reply = pickle.dumps((number, None, error))
        with sending:
            connection.send_bytes(reply)

    with suppress(EOFError):
        while True:
            message = pickle.loads(connection.recv_bytes())
            answer(*message) if message[1] is _pulse else calls.submit(answer, *message)
    os._exit(0)


def _open(settings, shard, host, device, folder, within):
    for manager in within:
        _enter(manager)
    here.rank = Rank("model", settings, shard, host, device, threads=1, folder=folder)


def _enter(manager):
    here.stack.enter_context(manager())


def _call(method, *arguments):
    return getattr(here.rank, method)(*arguments)


def _pulse():
    return here.rank.pulse()


def _close():
    here.rank.close()
    here.stack.close()


def _record():
    here.logits = here.stack.enter_context(recorded_logits())


def _recorded(seed):
    return here.logits[seed]

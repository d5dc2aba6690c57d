"""The order of the benchmark's runs, and who is awake during each."""

import os
from contextlib import ExitStack

import psutil

from benchmarks import turns
from tests.support.server import process_tree, started, wait_until


def test_contenders_alternate_while_all_the_others_processes_are_suspended(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "_WAKE_SECONDS", 0)
    order = []
    with ExitStack() as stack:
        command = ["sh", "-c", "sleep 600 & wait"]
        roots = {name: stack.enter_context(started(command, os.environ, tmp_path / name)).pid for name in "ab"}
        wait_until(lambda: all(len(process_tree(pid)) == 2 for pid in roots.values()))

        def expect_awake(names):
            expected = {process: name in names for name, pid in roots.items() for process in process_tree(pid)}
            wait_until(lambda: {each: each.status() != psutil.STATUS_STOPPED for each in expected} == expected)

        def contender(name):
            def run(_workload, seed):
                expect_awake({name})
                order.append((name, seed))
                return seed

            return turns.Contender(run, roots.get(name))

        runs = turns.in_turns({name: contender(name) for name in ("a", "in process", "b")}, None, [1, 2])
        expect_awake(roots)
    assert order == [(name, seed) for seed in (1, 2) for name in ("a", "in process", "b")]
    assert runs == {"a": [1, 2], "in process": [1, 2], "b": [1, 2]}

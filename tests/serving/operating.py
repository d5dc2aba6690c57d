"""What someone who runs a server does to it, and the callers who go on using it meanwhile."""

import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import httpx
import yaml

from tests.serving.traffic import GREEDY, Stream, load, text_of
from tests.support.server import MODELYARD, ROOT, SERVE_RUN, START_SECONDS


class Operator:
    """A test changes `args`, and then applies or deploys them."""

    def __init__(self, server):
        self.server = server
        self._path = server.log_path.with_name("config.yaml")
        self._config = yaml.safe_load(self._path.read_text())
        self.args = self._config["applications"][0]["args"]
        self.models = self.args["models"]

    def apply(self, *options, status=0):
        return self._run([*MODELYARD, "apply", self._write(), *options], status)

    def serve_deploy(self):
        """Through the dashboard's REST API, as KubeRay does it."""
        [url] = {f"http://127.0.0.1:{port}" for port in self._dashboard_ports()}
        self._run([*SERVE_RUN[:-1], "deploy", self._write(), "--address", url])

    def status(self, *options):
        return self._run([*MODELYARD, "status", *options])

    def report(self):
        [application] = json.loads(self.status("--json").stdout)["applications"]
        return application

    def processes(self, *deployments):
        return {name: {process.pid for process in self.server.replicas(name)} for name in deployments}

    def wait_until_released(self, model):
        self.server.wait_for(lambda: self.server.info(model)["release"] is None, 120)

    def dashboard(self):
        return next(each for each in self.server.processes() if "dashboard.py" in " ".join(each.cmdline()))

    def _dashboard_ports(self):
        log = next(self.server.log_path.parent.glob("ray/session_latest/logs/dashboard.log")).read_text()
        return re.findall(r"Dashboard head http address: \S+:(\d+)", log)

    def _write(self):
        self._path.write_text(yaml.safe_dump(self._config, sort_keys=False))
        return str(self._path)

    def _run(self, command, status=0):
        environment = dict(self.server.environment)
        del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # as in a user's terminal; the server stays on loopback
        done = subprocess.run(
            [sys.executable, *command],
            env=environment,
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done


def phases(headers):
    return {name: float(value) for name, value in re.findall(r"(\w+);dur=([\d.]+)", headers["server-timing"])}


@contextmanager
def steady_traffic(server, *models):
    """A plain and a streaming caller for each model. Yields each model's growing list of (text, whether it waited).

    A request has waited if it found no replica of its model ready. Any failure is raised on the way out.
    """

    def caller(model, stream):
        def ask():
            if stream:
                reply = Stream(server, model, GREEDY["max_tokens"])
                text = reply.texts()[0]
            else:
                reply = httpx.post(
                    f"{server.url}/v1/completions", json=GREEDY | {"model": model}, timeout=START_SECONDS
                )
                assert reply.status_code == 200, reply.text
                text = text_of(reply.json())
            answers[model].append((text, phases(reply.headers)["waking"] > 0))
            time.sleep(0.3)  # leaves the cores to the replica that is loading

        return ask

    answers = {model: [] for model in models}
    with ExitStack() as stack:
        for model in models:
            for stream in (False, True):
                stack.enter_context(load(caller(model, stream), 1))
        server.wait_for(lambda: all(answers.values()), 120)
        yield answers
        counts = {model: len(each) for model, each in answers.items()}
        server.wait_for(lambda: all(len(answers[model]) > count + 2 for model, count in counts.items()), 60)

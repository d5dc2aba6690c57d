import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from deployments.cli.main import main


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def modelyard(capsys, monkeypatch):
    """Runs the command in this process, which spares each test the import of transformers."""
    monkeypatch.setattr(logging.getLogger("deployments"), "handlers", [])

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return run


@pytest.fixture
def installed():
    """Runs the installed command, with further environment variables."""

    def run(*arguments, **variables):
        command = [Path(sys.executable).with_name("modelyard"), *arguments]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run


@pytest.fixture
def config():
    def write(models, **args):
        application = {"name": "modelyard", "import_path": "deployments.app:build", "args": {"models": models} | args}
        Path("config.yaml").write_text(yaml.safe_dump({"applications": [application]}, sort_keys=False))
        return "config.yaml"

    return write


@pytest.fixture
def checkpoint():
    """Writes a folder that looks like a Llama's, with the given files changed; None leaves one out."""

    def write(name, changes=()):
        files = {"config.json": {"model_type": "llama"}, "model.safetensors": "", "tokenizer.json": {}} | dict(changes)
        Path(name).mkdir(parents=True)
        for file, content in files.items():
            if content is not None:
                Path(name, file).write_text(json.dumps(content))
        return str(Path(name).absolute())

    return write

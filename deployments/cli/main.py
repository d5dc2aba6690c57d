"""Parses the arguments, runs one command, and turns its failure into an error message and an exit status."""

import argparse
import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from deployments.config import ConfigError
from deployments.protocol.errors import ModelyardError


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    _show_progress()
    try:
        # Imported only now, so that no command is slowed down by another command's imports.
        import_module(f"deployments.cli.{options.pop('command')}").run(**options)
    except (ConfigError, ModelyardError) as error:
        for line in str(error).splitlines():
            print(f"modelyard: {line}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _show_progress() -> None:
    logger = logging.getLogger("deployments")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    # This logger warns about each weight format that we look for and the repository does not have.
    logging.getLogger("huggingface_hub._snapshot_download").setLevel(logging.ERROR)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"modelyard: {message}; see `{self.prog} --help`\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="modelyard", description="Serves Hugging Face models, and releases changes to them.")
    parser.add_argument("--version", action="version", version=f"modelyard {version('modelyard')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    serve = command("serve", "serve a config, or models by their sources, until Ctrl-C or SIGTERM")
    serve.add_argument("targets", nargs="*", metavar="CONFIG | SOURCE", help="default: serve_config.yaml")
    serve.add_argument("--host", help="in place of the config's; 127.0.0.1 for a SOURCE")
    serve.add_argument("--port", type=int, help="in place of the config's; 8000 for a SOURCE")
    serve.add_argument("--address", help="a Ray cluster to join (default: RAY_ADDRESS, or else start one)")
    serve.add_argument("--metrics-export-port", type=int, metavar="PORT", help="for Prometheus (default: a free one)")
    serve.add_argument("--verbose", action="store_true", help="show Ray's log, with a line for each request")
    _add_source_options(serve)

    apply = command("apply", "release a changed config to a running server, restarting only what changed")
    apply.add_argument("config", type=Path, metavar="CONFIG")
    apply.add_argument("--dry-run", action="store_true", help="only show what would start, roll and stop")

    status = command("status", "show each model of a running server")
    status.add_argument("--json", dest="as_json", action="store_true", help="for scripts")
    for each in (apply, status):
        each.add_argument("--address", help="the Ray cluster (default: RAY_ADDRESS, or else the one on this machine)")

    init = command("init", "write a config for models, finding the family of each; adapters of one base share an entry")
    init.add_argument("sources", nargs="+", metavar="[NAME=]SOURCE", help="a Hub id, a folder or a GGUF file")
    init.add_argument("-o", "--output", default="serve_config.yaml", help="a file, or - (default: %(default)s)")
    existing = init.add_mutually_exclusive_group()
    existing.add_argument("--force", action="store_true", help="replace the file if it exists")
    existing.add_argument("--add", action="store_true", help="add the models to the file, keeping all else in it")
    _add_source_options(init)

    check = command("check", "validate a config without starting Ray, and show what it would deploy")
    check.add_argument("config", type=Path, metavar="CONFIG")
    check.add_argument("--sources", action="store_true", help="also look at models on the Hub, without their weights")
    cluster = check.add_argument_group("to plan for a cluster instead of this machine")
    cluster.add_argument("--nodes", type=_count, metavar="N", help="how many equal nodes (default: 1)")
    cluster.add_argument("--cpus", type=_count, metavar="N", help="of each node (default: as here)")
    cluster.add_argument("--gpus", type=_count, metavar="N", help="of each node (default: as here)")
    cluster.add_argument("--accelerator-type", metavar="TYPE", help="of those GPUs, as Ray names it")

    fetch = command("fetch", "download the files that a config's models and adapters need to start offline")
    fetch.add_argument("config", type=Path, metavar="CONFIG")

    _add_batch_options(command("batch", "send each row of a file to a running server; a second run does what is left"))
    return parser


def _add_batch_options(batch: argparse.ArgumentParser) -> None:
    batch.add_argument("source", type=Path, metavar="IN", help="OpenAI's batch JSONL; with --model, a JSONL or CSV")
    batch.add_argument("output", type=Path, metavar="OUT", help="the results as JSONL; with --model, also *.csv")
    batch.add_argument("--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)")
    batch.add_argument("--concurrency", type=_count, default=512, metavar="N", help="at most (default: %(default)s)")
    batch.add_argument("--encoding", default="utf-8", help="of IN (default: %(default)s)")
    batch.add_argument("--force", action="store_true", help="drop the results in OUT that match no row of IN")
    prompts = batch.add_argument_group("for a file of prompts")
    prompts.add_argument("--model", metavar="NAME", help="the model or adapter that answers them")
    prompts.add_argument("--column", metavar="NAME", help="default: prompt, text, input(s), messages or the only one")
    prompts.add_argument("--system", metavar="TEXT", help="a system message before each prompt")
    prompts.add_argument(
        "--set", dest="settings", action="append", default=[], metavar="KEY=VALUE", help="such as max_tokens=100"
    )


def _add_source_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokenizer", metavar="SOURCE", help="where the tokenizer is, for a model that has none")
    parser.add_argument("--trust-remote-code", action="store_true", help="let models that need it run their own code")


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 10_000):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 0 to 10000")
    return int(text)

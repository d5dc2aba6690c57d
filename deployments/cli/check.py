"""`modelyard check`: what a config would deploy."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from deployments.config import ConfigError, Settings
from deployments.config.file import read_settings
from deployments.planning.machine import this_machine
from deployments.planning.plan import plan


def run(config: Path, nodes: int | None, **stated: Any) -> None:
    """`stated` holds the fields of a Node, each None unless it was given."""
    stated = {key: value for key, value in stated.items() if value is not None}
    here = nodes is None and not stated
    node = replace(this_machine(), **stated)
    cluster = [node] * (1 if nodes is None else nodes)
    applications = read_settings(config)
    if here and (missing := [problem for settings in applications for problem in _missing_folders(settings)]):
        raise ConfigError("\n".join(missing))

    where = "this machine" if here else _counted(len(cluster), "node")
    print(f"{config} is valid. On {where} with {_counted(node.cpus, 'CPU')} and {_counted(node.gpus, 'GPU')}:")
    for settings in applications:
        planned = plan(settings, cluster)
        print()
        for line in planned.describe():
            model = settings.models.get(line.partition(":")[0])
            print(f"  {line}" + (f" ({model.family}, {model.source})" if model else ""))
        device = "GPUs" if planned.device == "cuda" else "the CPU"
        print(f"\nModels run on {device}. Requests that name no model go to '{settings.default}'.")
        for warning in planned.warnings:
            print(f"warning: {warning}")


def _missing_folders(settings: Settings) -> list[str]:
    """A Hub id has at most one slash. Whether its repository exists is for `fetch` to find out."""
    return [
        f"models.{name}.{key}: the folder {source} does not exist"
        for name, model in settings.models.items()
        for key, source in (("source", model.source), ("tokenizer", model.tokenizer))
        if source and (Path(source).is_absolute() or source.count("/") > 1) and not Path(source).is_dir()
    ]


def _counted(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'s' * (count != 1)}"

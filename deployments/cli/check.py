"""`modelyard check`: what a config would deploy."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from deployments.config import ConfigError, ModelSettings, Settings, is_template
from deployments.config.file import read_settings
from deployments.config.sources import is_gguf_name, split_source
from deployments.loading.gguf.source import is_here
from deployments.planning.machine import this_machine
from deployments.planning.plan import Plan, plan
from deployments.protocol.errors import LoadFailed


def run(config: Path, nodes: int | None, sources: bool, **stated: Any) -> None:
    """`stated` holds the fields of a Node, each None unless it was given."""
    stated = {key: value for key, value in stated.items() if value is not None}
    here = nodes is None and not stated
    node = replace(this_machine(), **stated)
    cluster = [node] * (1 if nodes is None else nodes)
    applications = read_settings(config)
    plans = [(settings, plan(settings, cluster)) for settings in applications]
    if problems := [problem for settings, planned in plans for problem in _problems(settings, planned, here, sources)]:
        raise ConfigError("\n".join(problems))

    where = "this machine" if here else _counted(len(cluster), "node")
    print(f"{config} is valid. On {where} with {_counted(node.cpus, 'CPU')} and {_counted(node.gpus, 'GPU')}:")
    for settings, planned in plans:
        print()
        for line in planned.describe():
            model = settings.models.get(line.partition(":")[0])
            print(f"  {line}" + (f" ({model.family}, {model.source})" if model else ""))
            if model:
                for adapter, source in model.adapters.items():
                    print(f"    {adapter}: an adapter ({source})")
        device = "GPUs" if planned.device == "cuda" else "the CPU"
        print(f"\nModels run on {device}. Requests that name no model go to '{settings.default}'.")
        for warning in planned.warnings:
            print(f"warning: {warning}")


def source_problems(
    name: str, model: ModelSettings, *, hub: bool, base_must_exist: bool = True, on_gpu: bool = False
) -> list[str]:
    """One line for each thing that is sure to stop the model from loading.

    Hub ids are examined only if `hub`. A folder that is not here has no problems, since it may be on another machine;
    `base_must_exist` says whether the base of an adapter that is here must be here too.
    """
    if _is_missing_folder(model.source):
        return []
    has_folder = any(source and is_here(source) for source in (model.source, model.tokenizer, model.draft))
    if not (hub or has_folder or model.chat_template):
        return []
    from deployments.loading.checks import find_problems  # imports torch and transformers, which takes seconds

    problems = find_problems(model, hub=hub, base_must_exist=base_must_exist, on_gpu=on_gpu)
    return [f"models.{name}.{key}: {cause}" for key, cause in problems]


def adapter_problems(name: str, model: ModelSettings, *, hub: bool) -> list[str]:
    """One line for each of the model's adapters that is sure not to load. Its sources are examined as a model's are."""
    if not any(hub or is_here(source) for source in model.adapters.values()):
        return []
    from deployments.loading.lora.checks import AdapterChecks  # imports torch and transformers

    checks, problems = AdapterChecks(model, hub=hub), []
    for adapter, source in model.adapters.items():
        try:
            checks.check(source)
        except LoadFailed as error:
            problems.append(f"models.{name}.adapters.{adapter}: {error.message}")
    return problems


def _problems(settings: Settings, planned: Plan, here: bool, hub: bool) -> list[str]:
    problems = []
    for name, model in settings.models.items():
        if here:
            problems += _missing_folders(name, model)
            if (template := model.chat_template) and not (is_template(template) or Path(template).is_file()):
                problems.append(f"models.{name}.chat_template: the file {template} does not exist")
        problems += source_problems(name, model, hub=hub, base_must_exist=here, on_gpu=planned.models[name].gpus > 0)
        problems += adapter_problems(name, model, hub=hub)
    return problems


def _missing_folders(name: str, model: ModelSettings) -> list[str]:
    sources = {"source": model.source, "tokenizer": model.tokenizer, "speculation.draft": model.draft}
    sources |= {f"adapters.{adapter}": source for adapter, source in model.adapters.items()}
    return [
        f"models.{name}.{key}: the {'GGUF file' if is_gguf_name(source) else 'folder'} {source} does not exist"
        for key, source in sources.items()
        if source and _is_missing_folder(source)
    ]


def _is_missing_folder(source: str) -> bool:
    """A Hub id has at most one slash."""
    place, _ = split_source(source)
    return (Path(place).is_absolute() or place.count("/") > 1) and not is_here(source)


def _counted(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'s' * (count != 1)}"

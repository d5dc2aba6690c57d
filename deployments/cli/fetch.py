"""`modelyard fetch`: fills the Hugging Face cache for a config."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from deployments.config import ModelSettings
from deployments.config.file import read_settings
from deployments.loading.files import fetch
from deployments.loading.lora.files import fetch_adapter
from deployments.protocol import AdapterSource
from deployments.protocol.errors import LoadFailed


def run(config: Path) -> None:
    """If one model or adapter fails to download, the others are still fetched."""
    problems = []
    for name, source, download in _downloads(config):
        print(f"{name}: fetching {source}", flush=True)
        try:
            print(f"{name}: ready in {download()}", flush=True)
        except LoadFailed as error:
            problems.append(f"{name}: {error}")
    if problems:
        raise LoadFailed("\n".join(problems))


def _downloads(config: Path) -> Iterator[tuple[str, str, Callable[[], Path]]]:
    for settings in read_settings(config):
        for name, model in settings.models.items():
            yield name, model.source, partial(fetch, model)
            if model.draft:
                yield f"{name}'s draft model", model.draft, partial(_fetch_draft, model)
            for adapter, source in model.adapters.items():
                yield adapter, source, partial(fetch_adapter, AdapterSource(adapter, source))


def _fetch_draft(model: ModelSettings) -> Path:
    return fetch(ModelSettings(family=model.family, source=str(model.draft), trust_remote_code=model.trust_remote_code))

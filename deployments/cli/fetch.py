"""`modelyard fetch`: fills the Hugging Face cache for a config."""

from pathlib import Path

from deployments.config.file import read_settings
from deployments.loading.files import fetch
from deployments.protocol.errors import LoadFailed


def run(config: Path) -> None:
    """If one model fails to download, the others are still fetched."""
    problems = []
    for settings in read_settings(config):
        for name, model in settings.models.items():
            print(f"{name}: fetching {model.source}", flush=True)
            try:
                print(f"{name}: ready in {fetch(model)}", flush=True)
            except LoadFailed as error:
                problems.append(f"{name}: {error}")
    if problems:
        raise LoadFailed("\n".join(problems))

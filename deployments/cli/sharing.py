"""For `modelyard init`: which of the given adapters have a base in common."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from deployments.config import ModelSettings
from deployments.loading.files import adapter_base, descriptions
from deployments.loading.lora.checks import AdapterChecks
from deployments.loading.lora.config import OWN_ENTRY, read_lora_config
from deployments.loading.lora.files import CONFIG
from deployments.loading.lora.origin import hub_id_if_cached, same_model
from deployments.protocol.errors import LoadFailed


@dataclass
class Base:
    source: str
    revision: str | None = None
    name: str | None = None  # of its entry; None if it is known only from its adapters
    adapters: dict[str, str] = field(default_factory=dict)

    @property
    def is_shared(self) -> bool:
        """A lone adapter is better merged into its base, unless that is served anyway."""
        return len(self.adapters) >= (1 if self.name else 2)


def shared_bases(named: dict[str, str], existing: dict[str, ModelSettings]) -> list[Base]:
    """Each base that has several of the adapters, or that has one and is itself given or already in the config."""
    trained_on = {name: _trained_on(source) for name, source in named.items()}
    if not any(trained_on.values()):
        return []
    bases = [
        Base(model.source, model.revision, name)
        for name, model in existing.items()
        if model.traits.interface == "generate" and not Path(model.source, CONFIG).is_file()
    ]
    bases += [Base(source, None, name) for name, source in named.items() if not trained_on[name]]
    for name, own in trained_on.items():
        if own is None:
            continue
        fitting = [base for base in bases if own.revision in (None, base.revision)]
        exact = [base for base in fitting if base.source == own.source]
        # A copy, such as a quantized one, stands in for the adapter's own base only if the user has named it.
        copies = [base for base in fitting if base.name and same_model(own.source, base.source)]
        if (base := next(iter(exact + copies), own)) is own:
            bases.append(own)
        base.adapters[name] = named[name]
    return [base for base in bases if base.is_shared]


def why_apart(name: str, source: str, checks: AdapterChecks) -> str | None:
    """Why the adapter needs an entry of its own, if it does. Raises if its files are at fault."""
    try:
        read_lora_config(descriptions(source, None, code=False))
    except LoadFailed as error:
        return error.message.removesuffix(OWN_ENTRY)
    try:
        checks.check(source)
    except LoadFailed as error:
        if not error.message.endswith(OWN_ENTRY):
            raise LoadFailed(f"{name}: {error.message}") from error
        return error.message.removesuffix(OWN_ENTRY)
    return None


def _trained_on(source: str) -> Base | None:
    try:
        named = adapter_base(descriptions(source, None, code=False))
    except LoadFailed:
        return None  # describing the source will report it
    if named is None:
        return None
    base, revision = named
    path = os.path.expanduser(base)  # noqa: PTH111 (Path's own raises for an unknown user)
    if Path(path).is_dir():
        return Base(os.path.abspath(path))  # noqa: PTH100 (drops `..` and keeps links)
    return Base(hub_id_if_cached(base), None if revision == "main" else revision)

"""PEFT adapters, merged into their base model so that they cost nothing at run time."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from deployments.loading.failures import explaining
from deployments.loading.files import read_json
from deployments.loading.weights import embedding_rows, name_some
from deployments.protocol.errors import LoadFailed


def check_mergeable(folder: Path) -> None:
    """Prompt tuning and its kin learn virtual tokens, rather than changes to the weights."""
    if (adapter := read_json(folder / "adapter_config.json")).get("num_virtual_tokens"):
        raise LoadFailed(f"a {adapter.get('peft_type')} adapter cannot be merged; serve it with `family: handler`")


def merge_adapter(model: Any, folder: Path) -> Any:
    check_mergeable(folder)
    if find_spec("peft") is None:
        raise LoadFailed("this source is a PEFT adapter; install the `adapters` extra: pip install '.[adapters]'")
    import peft

    with explaining("the adapter"):
        config = peft.PeftConfig.from_pretrained(str(folder))
        # The base was loaded from its resolved folder, which PEFT would take for another model and warn of.
        config.base_model_name_or_path = None
        rows = embedding_rows(folder.glob("adapter_model.safetensors"))
        if rows and rows != model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(rows, mean_resizing=False)  # the adapter holds the whole embedding table
        adapted = peft.get_peft_model(model, config)
        report = adapted.load_adapter(str(folder), "default")
        if report.missing_keys:
            raise LoadFailed(f"the adapter lacks the weights {name_some(report.missing_keys)}")
        if report.unexpected_keys:
            raise LoadFailed(f"the base model has no place for the adapter's {name_some(report.unexpected_keys)}")
        return adapted.merge_and_unload()

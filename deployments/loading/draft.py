"""The settings that a draft model is loaded with, and whether it suits the model that it drafts for."""

from typing import Any

from deployments.config import ModelSettings
from deployments.loading.configs import family_of
from deployments.loading.failures import label
from deployments.loading.files import base_folder, descriptions
from deployments.protocol.errors import LoadFailed

_MAX_BATCH = 8  # sequences that get drafts at once; a busier model has no rows to spare for them
_MAX_CACHE_MB = 1024.0  # on a GPU, an unset `cache_mb` would take all the memory that the large model needs
_INHERITED = {"trust_remote_code", "dtype", "compile", "step_tokens", "page_size"}


def draft_settings(model: ModelSettings) -> ModelSettings:
    """Reads the draft's config.json. A model that sees images may have a draft that does not, or the reverse."""
    assert model.draft
    code = model.trust_remote_code
    family = family_of(base_folder(descriptions(model.draft, None, code), code), model.draft)
    if family.encoder_decoder != model.traits.encoder_decoder:
        raise LoadFailed(f"'{label(model.draft)}' is a {family.name} model, and cannot draft for a {model.family} one")
    return ModelSettings(
        family=family.name,
        source=model.draft,
        speculation="off",
        max_batch=min(model.max_batch, _MAX_BATCH),
        cache_mb=min(model.cache_mb or _MAX_CACHE_MB, _MAX_CACHE_MB),
        media_cache_mb=0,
        **model.model_dump(include=_INHERITED),
    )


def check_same_vocabulary(tokenizer: Any, draft_tokenizer: Any) -> None:
    """Either may have tokens that the other lacks, and added tokens of its own."""
    own, drafts = _ordinary_tokens(tokenizer), _ordinary_tokens(draft_tokenizer)
    if differing := [index for index in own.keys() & drafts.keys() if own[index] != drafts[index]]:
        index = min(differing)
        raise LoadFailed(
            f"the draft model has another tokenizer: its token {index} is {drafts[index]!r}, not {own[index]!r}"
        )


def _ordinary_tokens(tokenizer: Any) -> dict[int, str]:
    added = tokenizer.added_tokens_decoder
    return {index: token for token, index in tokenizer.get_vocab().items() if index not in added}

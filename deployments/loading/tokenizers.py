"""A checkpoint's tokenizer and processor."""

import logging
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoTokenizer, TokenizersBackend

from deployments.config import ModelSettings
from deployments.loading.configs import is_native
from deployments.loading.failures import explaining, label
from deployments.loading.files import (
    GGUF_LOCATION,
    VOCABULARIES,
    base_folder,
    descriptions,
    is_gguf,
    read_json,
    tokenizer_files,
)
from deployments.protocol.errors import LoadFailed

logger = logging.getLogger(__name__)


def load_tokenizer(settings: ModelSettings) -> Any:
    if settings.tokenizer:
        folders = [tokenizer_files(settings.tokenizer, settings.trust_remote_code)]
    else:
        folders = _own_folders(settings)
    folder = _tokenizer_folder(folders, settings)
    if unknown := read_json(folder / GGUF_LOCATION).get("unknown_pre_tokenizer"):
        logger.warning(
            "transformers does not know the GGUF file's pre-tokenizer (%s), and splits text as GPT-2 does; "
            "for the exact tokens, name the original model in `tokenizer`",
            unknown,
        )
    return _load_from(folder, settings.trust_remote_code)


def check_tokenizer(folders: list[Path], settings: ModelSettings) -> None:
    """Raises if the folders are sure to give the model no tokenizer. Runs none of their code."""
    # A processor finds its own tokenizer, and knows more formats: Mistral's, and whatever its own code reads.
    by_processor = settings.traits.reads_media and not settings.tokenizer
    if by_processor and (settings.trust_remote_code or _first_with(folders, ("tekken.json",))):
        return
    folder = _tokenizer_folder(folders, settings)
    names_code = "auto_map" in read_json(folder / "tokenizer_config.json")
    if names_code and not settings.trust_remote_code and not (folder / "tokenizer.json").is_file():
        _load_from(folder, trust_remote_code=False)  # only trying shows whether transformers can do without that code


def _tokenizer_folder(folders: list[Path], settings: ModelSettings) -> Path:
    # Without a vocabulary, transformers would hand back an empty tokenizer rather than fail.
    if not (folder := _first_with(folders, VOCABULARIES)):
        source = label(settings.tokenizer or settings.source)
        if is_gguf(folders[-1]):
            raise LoadFailed(
                f"'{source}' has a GGUF tokenizer that transformers cannot rebuild; "
                "name the original model's repository or folder in `tokenizer`"
            )
        raise LoadFailed(f"'{source}' holds no tokenizer; name the repository or folder that does in `tokenizer`")
    return folder


def _load_from(folder: Path, trust_remote_code: bool) -> Any:
    serialized = read_json(folder / "tokenizer.json")
    remote = trust_remote_code and not (serialized and is_native(folder))
    with explaining("the tokenizer"):
        if serialized and not remote and "auto_map" in read_json(folder / "tokenizer_config.json"):
            return TokenizersBackend.from_pretrained(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=remote)
        # A class such as LlamaTokenizer rebuilds the pipeline, which makes a byte-level tokenizer lose whitespace.
        if "ByteLevel" in str(serialized.get("decoder")) and not remote and not _is_byte_level(tokenizer):
            return TokenizersBackend.from_pretrained(folder)
        return tokenizer


def processor_folder(folders: list[Path], settings: ModelSettings) -> Path:
    if not (folder := _first_with(folders, ("*processor_config.json",))):
        raise LoadFailed(f"'{label(settings.source)}' holds no processor_config.json or preprocessor_config.json")
    return folder


def load_processor(settings: ModelSettings) -> Any:
    folder = processor_folder(_own_folders(settings), settings)
    remote = settings.trust_remote_code and not is_native(folder)
    overrides = {"tokenizer": load_tokenizer(settings)} if settings.tokenizer else {}
    with explaining("the processor"):
        # Named only here, since its import brings in torchvision.
        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=remote, **overrides)
        _configure(processor, settings.processor)
    return processor


def _configure(processor: Any, arguments: dict[str, Any]) -> None:
    """Sets each argument on the first sub-processor that accepts it; those under `video` only on the video processor.

    Passing them to `from_pretrained` would drop a misspelt one, and give an image's `size` to videos too.
    """
    for key, value in arguments.items():
        if key == "video":
            for video_key, video_value in value.items():
                _set_argument(processor, ["video_processor"], video_key, video_value)
        else:
            _set_argument(processor, ["image_processor", "video_processor"], key, value)


def _set_argument(processor: Any, parts: list[str], key: str, value: Any) -> None:
    known: list[str] = []
    for name in parts:
        if (part := getattr(processor, name, None)) is None:
            continue
        accepted = [*part.to_dict(), *getattr(part.valid_kwargs, "__annotations__", ())]
        if key in accepted:
            current = part.to_dict()
            if key == "size" and isinstance(value, dict) and value.keys() <= dict(current.get(key) or {}).keys():
                value = dict(current[key]) | value  # setting only one edge keeps the other's value
            setattr(processor, name, type(part).from_dict(current | {key: value}))
            return
        known += accepted
    if key not in vars(processor):
        nearest = get_close_matches(key, known, n=1)
        raise LoadFailed(f"processor: unknown key '{key}'" + (f"; did you mean '{nearest[0]}'?" if nearest else ""))
    setattr(processor, key, value)


def _own_folders(settings: ModelSettings) -> list[Path]:
    folder = descriptions(settings.source, settings.revision, settings.trust_remote_code)
    return [folder, base_folder(folder, settings.trust_remote_code)]


def _first_with(folders: list[Path], patterns: tuple[str, ...]) -> Path | None:
    return next((folder for folder in folders if any(any(folder.glob(pattern)) for pattern in patterns)), None)


def _is_byte_level(tokenizer: Any) -> bool:
    return not tokenizer.is_fast or "ByteLevel" in repr(tokenizer.backend_tokenizer.decoder)

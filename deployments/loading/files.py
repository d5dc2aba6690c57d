"""Finds a source's folder, downloading from the Hub only the files that are needed."""

import glob
import json
import logging
import sys
import time
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
from tqdm.auto import tqdm

from deployments.config import MEGABYTE, ModelSettings
from deployments.config.sources import split_source
from deployments.loading.failures import explaining, label
from deployments.loading.gguf.source import choose_gguf, local_gguf
from deployments.protocol.errors import LoadFailed

logger = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"
DESCRIPTIONS = ("*.json", "*.jinja", "*.txt", "*.model", "*.spm", "*.tiktoken")
WEIGHTS = ("model.safetensors", "*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
MODULES = "modules.json"  # sentence-transformers' list of a model's parts
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.spm", "*.tiktoken")
# In the folder that describes a GGUF file, this says where the file is, and what was made of it.
GGUF_LOCATION = "gguf_location.json"
_PROGRESS_SECONDS = 3


def fetch(settings: ModelSettings) -> Path:
    """Downloads all that the model needs to start offline, and returns its folder."""
    if settings.traits.runs_own_code:
        return snapshot(settings.source, settings.revision, None)
    if settings.tokenizer:
        tokenizer_files(settings.tokenizer, settings.trust_remote_code)
    folder = with_weights(settings.source, settings.revision, settings.trust_remote_code)
    if base := adapter_base(folder):
        base_folder(folder, settings.trust_remote_code)  # its errors say that the base is at fault
        with_weights(*base, settings.trust_remote_code)
    if settings.traits.pools:
        fetch_modules(settings.source, folder, weights=True)
    return folder


def read_modules(folder: Path) -> list[tuple[str, str]]:
    """The class and the subfolder of each part of a sentence-transformers model. Empty for any other model."""
    with explaining(MODULES):
        entries: Any = read_json(folder / MODULES)
        modules = [(str(entry["type"]), Path(entry["path"])) for entry in entries]
    if outside := [path for _, path in modules if path.is_absolute() or ".." in path.parts]:
        raise LoadFailed(f"{MODULES} names a folder outside the checkpoint: {outside[0].name}")
    return [(name, path.as_posix()) for name, path in modules]


def module_folders(folder: Path) -> list[str]:
    return [path for _, path in read_modules(folder) if path != "."]


def fetch_modules(source: str, folder: Path, *, weights: bool) -> None:
    """`folder` is what `descriptions` returned, which downloads no subfolder."""
    if _is_folder(source) or not (paths := module_folders(folder)):
        return
    listing, wanted = hub_listing(source, folder), []
    for path in paths:
        formats = [name for name in MODULE_WEIGHTS if weights and f"{path}/{name}" in listing]
        wanted += [glob.escape(f"{path}/{name}") for name in ("config.json", *formats[:1])]
    snapshot(source, folder.name, wanted)


def descriptions(source: str, revision: str | None, code: bool) -> Path:
    """Returns the source's folder, downloading its config and tokenizer files (and code, if `code`) but no weights.

    A GGUF file has these in its header. It gets a folder in the cache, with the files that a checkpoint would have.
    """
    # Whatever lies beside a GGUF file is not read, but this download also finds the commit and its listing.
    folder = _plain_descriptions(source, revision, code)
    repository = None if _is_folder(source) else split_source(source)[0]
    names = choose_gguf(source, hub_listing(repository, folder)) if repository else []
    if not (files := [folder / name for name in names] or local_gguf(source)):
        return folder
    from deployments.loading.gguf.folder import describe_gguf  # imports transformers, which planning does without

    return describe_gguf(files, repository, folder)


def tokenizer_files(source: str, code: bool) -> Path:
    """Like `descriptions`, but a source's own tokenizer files come before any GGUF files that lie beside them."""
    folder = _plain_descriptions(source, None, code)
    if not split_source(source)[1] and any(any(folder.glob(pattern)) for pattern in VOCABULARIES):
        return folder
    return descriptions(source, None, code)


def _plain_descriptions(source: str, revision: str | None, code: bool) -> Path:
    return snapshot(source, revision, [*DESCRIPTIONS, *(["*.py"] if code else [])])


def hub_listing(repository: str, folder: Path) -> set[str]:
    """All files of the commit that `folder` is a snapshot of, downloaded or not."""
    try:
        # Any download caches the repository's listing. A snapshot's folder is named after its commit.
        return {file.path for file in get_cached_repo_tree(repository, revision=folder.name)}
    except errors.CachedRepoTreeNotFoundError:  # offline, with a cache that an older client filled
        return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def is_gguf(folder: Path) -> bool:
    """Whether a folder from `descriptions` describes a GGUF file."""
    return (folder / GGUF_LOCATION).is_file()


def gguf_files(folder: Path) -> list[Path]:
    """The GGUF file that the folder describes, or its parts. `with_weights` downloads them."""
    location = read_json(folder / GGUF_LOCATION)
    return [Path(location["folder"], name) for name in location["names"]]


def with_weights(source: str, revision: str | None, code: bool) -> Path:
    """Many repositories hold their weights in several formats; this takes the first that is there."""
    folder = descriptions(source, revision, code)
    if location := read_json(folder / GGUF_LOCATION):
        snapshot(source, Path(location["folder"]).name, [glob.escape(name) for name in location["names"]])
        return folder
    for pattern in WEIGHTS:
        indexed = pattern == "*.safetensors" and indexed_shards(folder)
        if not _is_folder(source):
            snapshot(source, folder.name, indexed or [pattern])  # a snapshot is named after its commit
        if indexed or any(folder.glob(pattern)):
            return folder
    raise no_weights(source)


def no_weights(source: str) -> LoadFailed:
    return LoadFailed(f"'{label(source)}' holds no weights: no .safetensors file and no pytorch_model.bin")


def indexed_shards(folder: Path) -> list[str]:
    return sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))


def adapter_base(folder: Path) -> tuple[str, str | None] | None:
    """The source and revision that a PEFT adapter was trained on; None if the folder holds no adapter."""
    if not (adapter := read_json(folder / "adapter_config.json")):
        return None
    if not (base := adapter.get("base_model_name_or_path")):
        raise LoadFailed("adapter_config.json names no base_model_name_or_path")
    return base, adapter.get("revision")


def base_folder(folder: Path, code: bool) -> Path:
    """The folder that describes the architecture: for an adapter, that of its base model."""
    if not (base := adapter_base(folder)):
        return folder
    try:
        return descriptions(*base, code)
    except LoadFailed as error:
        raise LoadFailed(
            f"the adapter's base model (base_model_name_or_path in its adapter_config.json): {error.message}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is not there."""
    with explaining(path.name):
        return json.loads(path.read_bytes()) if path.is_file() else {}


def _is_folder(source: str) -> bool:
    return Path(split_source(source)[0]).expanduser().is_dir()


def snapshot(source: str, revision: str | None, patterns: list[str] | None) -> Path:
    """The folder of a source, whichever GGUF file the source chooses in it."""
    place, _ = split_source(source)
    if _is_folder(source):
        return Path(place).expanduser().resolve()
    name = label(place)
    if name != place or place.count("/") > 1:
        raise LoadFailed(f"the folder '{Path(place).name}' does not exist")
    only_top = patterns and not any("/" in pattern for pattern in patterns)
    with explaining(f"'{name}'"):
        try:
            folder = Path(
                snapshot_download(
                    place,
                    revision=revision,
                    allow_patterns=patterns,
                    ignore_patterns=["*/*"] if only_top else None,
                    tqdm_class=_progress(name),
                )
            )
            if not folder.is_dir():  # no file matched; offline, the cache is asked for this folder
                folder.mkdir(parents=True, exist_ok=True)
            return folder
        except errors.GatedRepoError as error:
            raise LoadFailed(
                f"'{name}' is gated: accept its terms on the Hub, and set HF_TOKEN to a token of that account"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise LoadFailed(f"'{name}' has no revision '{revision}'") from error
        except errors.RepositoryNotFoundError as error:
            raise LoadFailed(
                f"'{name}' is neither a folder nor a repository on the Hub; if it is private, set HF_TOKEN"
            ) from error
        except errors.LocalEntryNotFoundError as error:
            refusal = getattr(error.__cause__, "response", None)
            answer = "cannot be reached" if refusal is None else f"answered {refusal.status_code}"
            raise LoadFailed(
                f"'{name}' at revision '{revision or 'main'}' is neither a folder nor in the cache, and the Hub "
                f"{answer}; check the name, and set HF_TOKEN if the repository is gated or private"
            ) from error


def _progress(name: str) -> type[tqdm]:
    """A bar on a terminal. Files and Ray's log forwarding break bars, so they get a line every few seconds."""

    class Progress(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.counts_bytes = kwargs.get("unit") == "B" and "Reconstruct" in kwargs.get("desc", "")
            self.logged = time.monotonic()
            kwargs.pop("name", None)  # huggingface_hub's own argument
            kwargs |= {"disable": not (self.counts_bytes and sys.stderr.isatty()), "desc": name, "delay": 0.5}
            super().__init__(*args, **kwargs)

        def update(self, n: float | None = 1) -> None:
            if not self.disable:
                super().update(n or 0)
                return
            self.n += n or 0
            if self.counts_bytes and time.monotonic() - self.logged > _PROGRESS_SECONDS:
                self.logged = time.monotonic()
                logger.info("Downloading %s: %d of %d MB", name, self.n / MEGABYTE, (self.total or 0) / MEGABYTE)

        def refresh(self, *args: Any, **kwargs: Any) -> None:
            """huggingface_hub refreshes despite `delay`, which would draw a bar for every small or cached file."""
            if not self.disable and self.last_print_t != self.start_t:  # they are equal until the delay has passed
                super().refresh(*args, **kwargs)

        def set_description(self, *args: Any, **kwargs: Any) -> None:
            """huggingface_hub calls this at the end, and never closes the bar."""
            self.close()

    return Progress

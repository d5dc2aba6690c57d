"""Tells, without reading any weights, whether a model's files have changed."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, is_offline_mode

from deployments.config import ModelSettings, is_template
from deployments.config.sources import split_source
from deployments.loading.files import DESCRIPTIONS, WEIGHTS, adapter_base, module_folders, snapshot
from deployments.loading.gguf.source import local_gguf
from deployments.protocol import AdapterSource
from deployments.protocol.errors import LoadFailed

_HUB_SECONDS = 10
_ADAPTERS_AT_ONCE = 32  # each one on the Hub takes a few round trips
_LOADED = (*DESCRIPTIONS, *WEIGHTS, "*.py")
# A Trainer rewrites these beside the model, which does not read them.
_NOT_LOADED = ("trainer_state.json", "*_results.json")


def stamp_key(source: str, revision: str | None) -> str:
    return f"{source}@{revision or 'main'}"


def read_stamps(model: ModelSettings, known: Mapping[str, str]) -> dict[str, str]:
    """A stamp for the model's source, tokenizer, draft model and adapter's base: a commit, or a hash of a listing.
    The file of a `chat_template` gets a hash of its content.

    A source that cannot be seen from here keeps its stamp in `known`, so that an outage of the Hub restarts nothing.
    """
    stamps = {}

    def add(source: str, revision: str | None) -> Path | None:
        key = stamp_key(source, revision)
        stamp, folder = _look(source, revision, model.traits.runs_own_code, known.get(key))
        if stamp:
            stamps[key] = stamp
        return folder

    folder = add(model.source, model.revision)
    for other in filter(None, (model.tokenizer, model.draft)):
        add(other, None)
    if (template := model.chat_template) and not is_template(template):
        if Path(template).is_file():
            stamps[template] = hashlib.sha256(Path(template).read_bytes()).hexdigest()
        elif template in known:
            stamps[template] = known[template]
    if folder is None:
        return dict(known) | stamps if stamp_key(model.source, model.revision) in known else stamps
    with suppress(LoadFailed):  # the replica reports it
        if not model.traits.runs_own_code and (base := adapter_base(folder)):
            add(*base)
    return stamps


def read_adapters(sources: Mapping[str, str], known: Iterable[AdapterSource]) -> dict[str, AdapterSource]:
    """The present version of each named adapter. One that cannot be seen from here keeps its stamp, as a model does."""
    before = {adapter.source: adapter.stamp for adapter in known}
    distinct = list(set(sources.values()))
    with ThreadPoolExecutor(_ADAPTERS_AT_ONCE) as pool:
        looks = pool.map(lambda source: _look(source, None, False, before.get(source)), distinct)
        stamps = {source: stamp or "" for source, (stamp, _) in zip(distinct, looks, strict=True)}
    return {
        name: AdapterSource(
            name, source, None if Path(source).is_absolute() else stamps[source] or None, stamps[source]
        )
        for name, source in sources.items()
    }


def _look(source: str, revision: str | None, whole: bool, known: str | None) -> tuple[str | None, Path | None]:
    """The source's stamp, and a folder that holds its adapter_config.json if it has one."""
    with suppress(LoadFailed, OSError):
        place, _ = split_source(source)
        if (folder := Path(place).expanduser()).is_dir():
            if not whole and (chosen := local_gguf(source)):  # the folder's other files are no part of this model
                return _hash_listing(folder, chosen), None
            return _hash_listing(folder, _all_files(folder) if whole else loaded_files(folder)), folder
        # Where the Hub fails, this node's cache answers in its place, perhaps with an older commit than the one served.
        if not known or is_offline_mode() or _hub_answers(place, revision):
            folder = snapshot(source, revision, ["config.json", "adapter_config.json", "handler.py", "pipeline.py"])
            return folder.name, folder
    return known, None


def _hub_answers(source: str, revision: str | None) -> bool:
    try:
        HfApi().model_info(source, revision=revision, timeout=_HUB_SECONDS)
    except Exception:
        return False
    return True


def _hash_listing(folder: Path, files: Iterable[Path]) -> str:
    listing = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files) if file.is_file()]
    return hashlib.sha256(repr((folder.resolve(), listing)).encode()).hexdigest()


def loaded_files(folder: Path) -> Iterator[Path]:
    yield from filter(_is_loaded, folder.iterdir())
    with suppress(LoadFailed):  # the replica reports it
        for path in module_folders(folder):
            yield from filter(_is_loaded, (folder / path).glob("*"))


def _is_loaded(file: Path) -> bool:
    def matches(patterns: tuple[str, ...]) -> bool:
        return any(fnmatch(file.name, pattern) for pattern in patterns)

    return matches(_LOADED) and not matches(_NOT_LOADED) and not file.name.startswith(".")


def _all_files(folder: Path) -> Iterator[Path]:
    """Leaves out what git, editors and Python write by themselves."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        yield from (Path(parent, name) for name in files if not name.startswith("."))

"""`modelyard init`: writes a starting config for the given models."""

import os
import re
import shlex
import sys
from collections.abc import Container
from pathlib import Path
from typing import Any

import yaml

from deployments.config import ConfigError, ModelSettings, parse_settings
from deployments.config.file import IMPORT_PATH
from deployments.families import FAMILIES
from deployments.loading.configs import base_folder, find_family, is_native
from deployments.loading.files import descriptions, with_weights
from deployments.loading.tokenizers import load_tokenizer
from deployments.protocol.errors import LoadFailed

_HEADER = "# Start with `serve run` and this file. `modelyard check` validates it after a change.\n"
_HUB_PAGE = re.compile(r"https?://(?:huggingface|hf)\.co/([^/]+/[^/?#]+)(?:/|/tree/main/?)?")


def run(sources: list[str], output: str, force: bool, tokenizer: str | None, trust_remote_code: bool) -> None:
    if output != "-" and Path(output).exists() and not force:
        raise ConfigError(f"{output} exists; name another file with --output, or replace it with --force")
    if tokenizer and len(sources) > 1:
        raise ConfigError("--tokenizer is for one SOURCE; for several, set `tokenizer` in the config")
    models: dict[str, dict[str, Any]] = {}
    for source in map(_locate, sources):
        name = _name(source, taken={*models, "ingress", "images"})
        models[name] = model = _describe(source, tokenizer and _locate(tokenizer), trust_remote_code)
        own_code = FAMILIES[model["family"]].runs_own_code
        caution = "; serving it runs its own code, so read that first" if own_code else ""
        print(f"{name}: {model['family']}{caution}", file=sys.stderr)
    parse_settings({"models": models})
    config = {
        "http_options": {"host": "127.0.0.1", "port": 8000},
        "applications": [{"name": "modelyard", "import_path": IMPORT_PATH, "args": {"models": models}}],
    }
    _write(_HEADER + yaml.safe_dump(config, sort_keys=False), output)


def _locate(source: str) -> str:
    """Makes a folder absolute, so that the config works from anywhere, and turns a Hub page's URL into its Hub id."""
    if page := _HUB_PAGE.fullmatch(source):
        return page[1]
    if not source.strip() or "://" in source:
        raise ConfigError(f"'{source}' is neither a Hub id nor a folder")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for an unknown user)
    if path.is_file():
        raise ConfigError(f"{source} is a file; name the folder that holds the model's config.json")
    return os.path.abspath(path) if path.is_dir() else source  # noqa: PTH100 (drops `..` and keeps links)


def _name(source: str, taken: Container[str]) -> str:
    stem = re.sub(r"[^A-Za-z0-9._-]+", "-", Path(source).name).strip("-.") or "model"
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name


def _describe(source: str, tokenizer: str | None, trust_remote_code: bool) -> dict[str, Any]:
    """Returns the model's config entry, after every check that it will start which needs no download of weights."""
    family = find_family(source)
    model: dict[str, Any] = {"family": family.name, "source": source}
    if family.runs_own_code:
        if tokenizer:
            raise ConfigError(f"--tokenizer has no effect on '{source}', whose handler loads its own")
        return model
    if tokenizer:
        model["tokenizer"] = tokenizer
    if not is_native(base_folder(descriptions(source, None, code=False), code=False)):
        if not trust_remote_code:
            raise LoadFailed(f"'{source}' brings its own code; read it, then pass --trust-remote-code")
        model["trust_remote_code"] = True
    if Path(source).is_dir():
        with_weights(source, None, code=False)
    try:
        load_tokenizer(ModelSettings(**model))
    except LoadFailed as error:
        raise LoadFailed(error.message.replace("in `tokenizer`", "with --tokenizer")) from error
    return model


def _write(text: str, output: str) -> None:
    if output == "-":
        print(text, end="")
        return
    try:
        Path(output).write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {output}: {error.strerror}") from None
    print(f"Wrote {output}. Start it with: serve run {shlex.quote(output)}", file=sys.stderr)

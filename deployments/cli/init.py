"""`modelyard init`: writes a starting config for the given models, or adds them to a config."""

import os
import re
import shlex
import sys
from collections.abc import Container
from pathlib import Path
from typing import Any

import yaml

from deployments.cli.edit import Models, add_models, model_names
from deployments.config import ConfigError, ModelSettings, parse_settings
from deployments.config.file import IMPORT_PATH
from deployments.families import FAMILIES
from deployments.loading.checks import find_problems
from deployments.loading.configs import base_folder, find_family, is_native
from deployments.loading.files import descriptions
from deployments.loading.tokenizers import load_tokenizer
from deployments.protocol.errors import LoadFailed

_HEADER = (
    "# Start it with `modelyard serve FILE`.\n"
    "# After a change, `modelyard check FILE` validates it and `modelyard apply FILE` releases it.\n"
)
_HUB_PAGE = re.compile(r"https?://(?:huggingface|hf)\.co/([^/]+/[^/?#]+)(?:/|/tree/main/?)?")


def run(
    sources: list[str], output: str, force: bool, add: bool, tokenizer: str | None, trust_remote_code: bool
) -> None:
    if add:
        _add(sources, output, tokenizer, trust_remote_code)
        return
    if output != "-" and Path(output).exists() and not force:
        raise ConfigError(
            f"{output} exists; add to it with --add, name another file with --output, or replace it with --force"
        )
    _write(_HEADER + yaml.safe_dump(new_config(sources, tokenizer, trust_remote_code), sort_keys=False), output)


def new_config(sources: list[str], tokenizer: str | None, trust_remote_code: bool) -> dict[str, Any]:
    """A whole Serve config. Each of `sources` is SOURCE or NAME=SOURCE."""
    models = _describe_all(_named(sources), tokenizer, trust_remote_code)
    return {
        "http_options": {"host": "127.0.0.1", "port": 8000},
        "applications": [{"name": "modelyard", "import_path": IMPORT_PATH, "args": {"models": models}}],
    }


def _add(sources: list[str], output: str, tokenizer: str | None, trust_remote_code: bool) -> None:
    if output == "-":
        raise ConfigError("--add needs a file; name the config with --output")
    named = _named(sources)
    taken = model_names(Path(output))
    for name in named:
        if name in taken:
            raise ConfigError(f"{output} already has a model named '{name}'; choose another name with NAME=SOURCE")
    add_models(Path(output), _describe_all(named, tokenizer, trust_remote_code))
    added = ", ".join(named)
    print(f"Added {added} to {output}. Release it with: modelyard apply {shlex.quote(output)}", file=sys.stderr)


def _named(arguments: list[str]) -> dict[str, str]:
    """Each source by its model's name. A name that is derived from a source gives way to those that are given."""
    pairs = [_split(argument) for argument in arguments]
    given = [name for name, _ in pairs if name]
    named: dict[str, str] = {}
    for name, source in pairs:
        if name in named:
            raise ConfigError(f"the name '{name}' is given twice")
        named[name or _name(source, taken={*named, *given, "ingress", "images"})] = source
    return named


def _split(argument: str) -> tuple[str | None, str]:
    """A path that exists is a source even if it holds `=`, as a training run's `lr=0.1` does."""
    if "=" not in argument or os.path.exists(os.path.expanduser(argument)):  # noqa: PTH110, PTH111 (these never raise)
        return None, _locate(argument)
    name, _, source = (part.strip() for part in argument.partition("="))
    if not source:
        raise ConfigError(f"'{argument}' names no source after the '='")
    try:
        (name,) = parse_settings({"models": {name: {"family": "handler", "source": "any/source"}}}).models
    except ConfigError as error:
        cause = str(error).removeprefix("models: ")
        raise ConfigError(f"'{argument}' is neither a folder nor NAME=SOURCE: {cause}") from None
    return name, _locate(source)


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


def _describe_all(named: dict[str, str], tokenizer: str | None, trust_remote_code: bool) -> Models:
    if tokenizer and len(named) > 1:
        raise ConfigError("--tokenizer is for one SOURCE; for several, set `tokenizer` in the config")
    models: Models = {}
    for name, source in named.items():
        models[name] = model = _describe(source, tokenizer and _locate(tokenizer), trust_remote_code)
        own_code = FAMILIES[model["family"]].runs_own_code
        caution = "; serving it runs its own code, so read that first" if own_code else ""
        print(f"{name}: {model['family']}{caution}", file=sys.stderr)
    parse_settings({"models": models})
    return models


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
    settings = ModelSettings(**model)
    try:
        if problems := find_problems(settings, hub=True):
            _, cause = problems[0]
            raise LoadFailed(cause)
        load_tokenizer(settings)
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
    print(f"Wrote {output}. Start it with: modelyard serve {shlex.quote(output)}", file=sys.stderr)

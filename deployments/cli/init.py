"""`modelyard init`: writes a starting config for the given models, or adds them to a config."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Container
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import yaml

from deployments.cli.edit import Models, add_models, settings_in
from deployments.cli.sharing import Base, shared_bases, why_apart
from deployments.config import ConfigError, ModelSettings, parse_settings
from deployments.config.file import IMPORT_PATH
from deployments.families import FAMILIES
from deployments.loading.checks import find_problems
from deployments.loading.configs import find_family, is_native
from deployments.loading.files import base_folder, descriptions
from deployments.loading.gguf.source import is_gguf_file, is_here
from deployments.loading.lora.checks import AdapterChecks
from deployments.loading.tokenizers import load_tokenizer
from deployments.protocol.errors import LoadFailed

_HEADER = (
    "# Start it with `modelyard serve FILE`.\n"
    "# After a change, `modelyard check FILE` validates it and `modelyard apply FILE` releases it.\n"
)
_RESERVED = ("ingress", "images")
_REPOSITORY = r"(?:https?://)?(?:huggingface|hf)\.co/([^/]+/[^/?#]+)"
_HUB_PAGE = re.compile(rf"{_REPOSITORY}(?:/|/tree/main/?)?")
_HUB_FILE = re.compile(rf"{_REPOSITORY}/(?:blob|resolve)/main/([^?#]+\.gguf)(?:\?.*)?")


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
    named = _named(sources)
    args: dict[str, Any] = {"models": _describe_all(named, {}, tokenizer, trust_remote_code)}
    if (first := next(iter(named))) not in args["models"]:  # it is an adapter now, and still answers by default
        args["default_model"] = first
    return {
        "http_options": {"host": "127.0.0.1", "port": 8000},
        "applications": [{"name": "modelyard", "import_path": IMPORT_PATH, "args": args}],
    }


def _add(sources: list[str], output: str, tokenizer: str | None, trust_remote_code: bool) -> None:
    if output == "-":
        raise ConfigError("--add needs a file; name the config with --output")
    named = _named(sources)
    settings = settings_in(Path(output))
    for name in named:
        if name in settings.sources:
            raise ConfigError(f"{output} already has a model named '{name}'; choose another name with NAME=SOURCE")
    add_models(Path(output), _describe_all(named, settings.models, tokenizer, trust_remote_code))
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
        named[name or _name(source, taken={*named, *given, *_RESERVED})] = source
    return named


def _split(argument: str) -> tuple[str | None, str]:
    """A path that exists is a source even if it holds `=`, as a training run's `lr=0.1` does."""
    exists = os.path.exists(os.path.expanduser(argument))  # noqa: PTH110, PTH111 (these never raise)
    if "=" not in argument or exists or _HUB_FILE.fullmatch(argument):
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
    if file := _HUB_FILE.fullmatch(source):
        return f"{file[1]}/{unquote(file[2])}"
    if not source.strip() or "://" in source:
        raise ConfigError(f"'{source}' is neither a Hub id nor a folder")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for an unknown user)
    if path.is_file() and not is_gguf_file(path):
        raise ConfigError(f"{source} is a file; name the folder that holds the model's config.json")
    return os.path.abspath(path) if is_here(source) else source  # noqa: PTH100 (drops `..` and keeps links)


def _name(source: str, taken: Container[str]) -> str:
    stem = re.sub(r"[^A-Za-z0-9._-]+", "-", Path(source).name.removesuffix(".gguf")).strip("-.") or "model"
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name


def _describe_all(
    named: dict[str, str], existing: dict[str, ModelSettings], tokenizer: str | None, trust_remote_code: bool
) -> Models:
    """The new entries, and for each model in `existing` that gains adapters, only those."""
    bases = shared_bases(named, existing)
    shared = {name for base in bases for name in (base.name, *base.adapters)}
    if tokenizer and len(named.keys() - shared) + len(bases) > 1:
        raise ConfigError("--tokenizer is for one SOURCE; for several, set `tokenizer` in the config")
    describe = cache(partial(_describe, tokenizer=tokenizer and _locate(tokenizer), trust=trust_remote_code))
    taken = {*named, *existing, *(name for model in existing.values() for name in model.adapters), *_RESERVED}
    hosts: dict[str, Base] = {}  # by each adapter that shares one
    for base in bases:
        if tokenizer and base.name in existing:
            raise ConfigError(f"--tokenizer has no effect on an adapter of '{base.name}', which uses that model's")
        _keep_those_that_fit(base, existing.get(base.name or ""), describe)
        if base.is_shared:
            base.name = base.name or _name(base.source, taken)
            taken.add(base.name)
            hosts |= dict.fromkeys(base.adapters, base)

    models: Models = {}
    for name, source in named.items():
        host = hosts.get(name) or Base(source, None, name)
        entry = str(host.name)
        if entry not in models:
            models[entry] = {} if entry in existing else dict(describe(host.source, host.revision))
            if family := models[entry].get("family"):
                caution = "; serving it runs its own code, so read that first" if FAMILIES[family].runs_own_code else ""
                print(f"{entry}: {family}{caution}", file=sys.stderr)
        if name in hosts:
            models[entry].setdefault("adapters", {})[name] = source
            print(f"{name}: an adapter of {entry}", file=sys.stderr)
    if new := {name: model for name, model in models.items() if name not in existing}:
        parse_settings({"models": new})
    return models


def _keep_those_that_fit(base: Base, settings: ModelSettings | None, describe: Callable[..., dict[str, Any]]) -> None:
    """Takes from the base each adapter that needs an entry of its own, and says why it does."""
    reasons = {}
    try:
        settings = settings or ModelSettings(**describe(base.source, base.revision))
        if settings.traits.runs_own_code:
            raise LoadFailed("it is served by a handler")
        if settings.traits.pools:
            raise LoadFailed("it generates no text")
    except LoadFailed as error:
        reasons = dict.fromkeys(base.adapters, f"its base cannot be shared: {error.message}")
    else:
        checks = AdapterChecks(settings, hub=True)
        reasons = {name: why for name, source in base.adapters.items() if (why := why_apart(name, source, checks))}
    for name, reason in reasons.items():
        describe(base.adapters.pop(name), None)  # raises if that would not work either
        print(f"{name} gets an entry of its own: {reason}", file=sys.stderr)


def _describe(source: str, revision: str | None, tokenizer: str | None, trust: bool) -> dict[str, Any]:
    """Returns the model's config entry, after every check that it will start which needs no download of weights."""
    family = find_family(source, revision)
    model: dict[str, Any] = {"family": family.name, "source": source}
    if revision:
        model["revision"] = revision
    if family.runs_own_code:
        if tokenizer:
            raise ConfigError(f"--tokenizer has no effect on '{source}', whose handler loads its own")
        return model
    if tokenizer:
        model["tokenizer"] = tokenizer
    if not is_native(base_folder(descriptions(source, revision, code=False), code=False)):
        if not trust:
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

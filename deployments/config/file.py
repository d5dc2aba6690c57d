"""Reads our settings from a Serve config file, without Ray, and refuses mistakes that Serve would silently accept."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from deployments.config.settings import ConfigError, Settings, parse_settings

IMPORT_PATH = "deployments.app:build"
# Serve's keys for which a misspelling would go unnoticed. With a misspelt `host`, Serve listens on every interface.
TOP_KEYS = ("applications", "http_options", "proxy_location", "logging_config", "grpc_options")
HTTP_KEYS = ("host", "port")
APPLICATION_KEYS = ("name", "import_path", "args", "route_prefix", "runtime_env", "deployments", "host", "port")


def read_settings(path: Path) -> list[Settings]:
    """The settings of each modelyard application in the file; there is at least one."""
    return [parse_settings(application["args"]) for application in our_applications(read_config(path))]


def read_config(path: Path) -> dict[str, Any]:
    """The whole file, once all that concerns us in it has been validated."""
    config = _read(path)
    if not (ours := our_applications(config)):
        raise ConfigError(f"applications: {path} has no application with `import_path: {IMPORT_PATH}`")
    _refuse_ignored_keys(config, TOP_KEYS, "")
    _refuse_ignored_keys(config.get("http_options"), HTTP_KEYS, "http_options.")
    for application in ours:
        _refuse_ignored_keys(application, APPLICATION_KEYS, "applications.")
        parse_settings(application.get("args") or {})
    return config


def our_applications(config: Any) -> list[dict[str, Any]]:
    applications = config.get("applications") if isinstance(config, dict) else None
    return [
        application
        for application in (applications if isinstance(applications, list) else [])
        if isinstance(application, dict) and application.get("import_path") in (IMPORT_PATH, "deployments.app.build")
    ]


def _read(path: Path) -> Any:
    try:
        text = path.read_text(encoding="utf-8")
        return yaml.load(text, _Loader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not in UTF-8, the only encoding that Serve reads; save it as that") from None
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split()).replace('in "<unicode string>",', "at")
        # An invisible character, common in text copied from a web page.
        if (position := text.find("\N{NO-BREAK SPACE}")) >= 0:
            cause += f" (line {len(text[: position + 1].splitlines())} has a no-break space, which is no space to YAML)"
        raise ConfigError(f"{path} is not valid YAML: {cause}") from None


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys, such as a copied model's name. PyYAML would silently keep only the last one."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            line = key.start_mark.line + 1
            if key.value in lines:
                raise ConfigError(f"{key.value}: this key stands twice, on lines {lines[key.value]} and {line}")
            lines[key.value] = line
        return node


def _refuse_ignored_keys(section: Any, known: tuple[str, ...], prefix: str) -> None:
    """Refuses keys that look misplaced or misspelt, since Serve ignores keys that it does not know.

    Other unknown keys are allowed: they may belong to a newer Serve, or hold a YAML anchor.
    """
    if not isinstance(section, dict):
        return
    for key in (str(key) for key in section if key not in known):
        if key in Settings.model_fields:
            raise ConfigError(f"{prefix}{key}: Serve would ignore this key here; it belongs under `args`")
        if nearest := get_close_matches(key.lower(), known, n=1, cutoff=0.75):
            raise ConfigError(f"{prefix}{key}: Serve would ignore this key; did you mean '{nearest[0]}'?")

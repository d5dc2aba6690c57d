"""Reads our settings out of a Serve config file, without Ray."""

from pathlib import Path

import yaml

from deployments.config import ConfigError, Settings, parse_settings

IMPORT_PATH = "deployments.app:build"


def read_settings(path: Path) -> list[Settings]:
    """The settings of each modelyard application in the file; there is at least one."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    applications = config.get("applications") if isinstance(config, dict) else None
    ours = [
        application
        for application in (applications if isinstance(applications, list) else [])
        if isinstance(application, dict) and application.get("import_path") in (IMPORT_PATH, "deployments.app.build")
    ]
    if not ours:
        raise ConfigError(f"applications: {path} has no application with `import_path: {IMPORT_PATH}`")
    return [parse_settings(application.get("args") or {}) for application in ours]

"""The configuration: its keys (settings.py) and the file that holds them (file.py)."""

from deployments.config.settings import (
    MEGABYTE,
    Autoscaling,
    Compat,
    ConfigError,
    ImageSettings,
    Limits,
    ModelSettings,
    Settings,
    ToolFormat,
    is_template,
    parse_settings,
)

__all__ = [
    "MEGABYTE",
    "Autoscaling",
    "Compat",
    "ConfigError",
    "ImageSettings",
    "Limits",
    "ModelSettings",
    "Settings",
    "ToolFormat",
    "is_template",
    "parse_settings",
]

"""Nothing that commit 25d2135 released may be lost. Additions pass.

The YAML files here record that release. If a test fails, restore what was lost rather than edit them.
"""

from pathlib import Path

import pytest
import yaml
from ray import serve

from deployments.app import build
from tests.released import observe

HERE = Path(__file__).parent
SURFACE = yaml.safe_load((HERE / "surface.yaml").read_text())
SETTINGS = yaml.safe_load((HERE / "settings.yaml").read_text())


def losses(released, today, where=""):
    """A line for each thing that is gone or has changed. Mappings and sets may grow; other values must be equal."""
    if isinstance(today, set):
        return [f"{where}: {member} is gone" for member in released if member not in today]
    if not (released and isinstance(released, dict) and isinstance(today, dict)):
        return [] if released == today else [f"{where}: was {released!r}, is {today!r}"]
    found = []
    for key, value in released.items():
        found += losses(value, today[key], f"{where}/{key}") if key in today else [f"{where}/{key} is gone"]
    return found


@pytest.mark.parametrize("route", SURFACE["routes"])
async def test_a_route_still_answers(route):
    assert await observe.route(*route.split()) == SURFACE["routes"][route]


@pytest.mark.parametrize("path", SURFACE["request_fields"])
async def test_a_request_keeps_its_fields(path):
    assert losses(SURFACE["request_fields"][path], await observe.request_fields(path)) == []


@pytest.mark.parametrize("name", SURFACE["replies"])
async def test_a_reply_keeps_its_fields(name):
    assert losses(SURFACE["replies"][name], await observe.reply(name)) == []


@pytest.mark.parametrize("part", ["config_keys", "commands", "scripts", "make_targets", "metric_names"])
def test_nothing_is_lost_from(part):
    assert losses(SURFACE[part], getattr(observe, part)()) == []


@pytest.mark.parametrize("name", SETTINGS)
def test_a_released_config_gives_the_same_settings(name):
    assert observe.settings(HERE / "configs" / name) == SETTINGS[name]


@pytest.mark.parametrize("name", SETTINGS)
def test_a_released_config_builds_an_application(name, monkeypatch):
    monkeypatch.setattr("deployments.app.log_through_serve", lambda: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    [application] = yaml.safe_load((HERE / "configs" / name).read_text())["applications"]
    assert application["import_path"] == "deployments.app:build"
    assert isinstance(build(application["args"]), serve.Application)


def test_one_config_sets_every_released_key():
    for key in SURFACE["config_keys"]:
        section = SETTINGS["every_key.yaml"]["args"]
        for step in key.replace("*", "everything").split("."):
            assert step in section, key
            section = section[step]

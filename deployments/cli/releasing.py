"""What `serve` and `apply` share: labelling a config as a new release, and showing its progress."""

import secrets
import time
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from deployments.config import ModelSettings, Settings, parse_settings
from deployments.config.file import our_applications
from deployments.serving.rollout import Rollout, follow

REMINDER_SECONDS = 30  # a stage that lasts is shown again this often


def label_release(config: dict[str, Any]) -> dict[str, Settings]:
    """Changes the config in place, and returns the settings of each of our applications by its name."""
    label = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    found = {}
    for application in our_applications(config):
        args = application["args"] = application["args"] | {"release": label}
        # The builder runs in another directory. With a `working_dir` it runs in that one, as the paths expect.
        if not (application.get("runtime_env") or {}).get("working_dir"):
            pairs = zip(args["models"].items(), parse_settings(args).models.values(), strict=True)
            args["models"] = {name: written | _paths(model) for (name, written), model in pairs}
        found[application.get("name", "default")] = parse_settings(args)
    return found


def show_progress(name: str, settings: Settings, shown: Collection[str]) -> Iterator[Rollout]:
    """Prints each new stage of the deployments in `shown`, and any other's failure."""
    start = time.monotonic()
    printed: dict[str, tuple[str, float]] = {}
    for rollout in follow(name, str(settings.release)):
        now = time.monotonic()
        for deployment, stage in rollout.stages.items():
            text, when = printed.get(deployment, ("", now))
            due = text != stage.text or (not stage.done and now - when > REMINDER_SECONDS)
            if due and (deployment in shown or stage.failed):
                print(f"[{now - start:3.0f} s] {deployment}: {stage.text}", flush=True)
                printed[deployment] = stage.text, now
        yield rollout


def _paths(model: ModelSettings) -> dict[str, Any]:
    """The keys that may name something local, as they were located here."""
    paths = {key: path for key in ("source", "tokenizer", "chat_template") if _is_path(path := getattr(model, key))}
    if _is_path(model.draft):
        paths["speculation"] = {"draft": model.draft}
    return paths | ({"adapters": model.adapters} if model.adapters else {})


def _is_path(source: str | None) -> bool:
    return source is not None and Path(source).is_absolute()

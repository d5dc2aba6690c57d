"""What a model reports about itself."""

from dataclasses import dataclass, field
from typing import Literal

from deployments.protocol.parameters import Parameters

State = Literal["asleep", "loading", "ready", "failed"]


@dataclass(frozen=True)
class ModelInfo:
    """What is known only once a model is loaded."""

    engine: Literal["batched", "generate", "handler"]
    compiled: Literal["pending", "ready", "off"] = "off"
    device: str = "cpu"
    dtype: str | None = None
    max_context: int | None = None
    defaults: Parameters = field(default_factory=Parameters)  # `defaults` over generation_config.json
    has_chat_template: bool = False


@dataclass(frozen=True)
class ModelStatus:
    state: State
    replicas: int = 0
    reason: str | None = None  # why it failed, or what it waits for
    info: ModelInfo | None = None


@dataclass(frozen=True)
class EngineLoad:
    """A replica's work at this moment."""

    waiting: int = 0
    running: int = 0
    pages_used: int = 0
    pages: int = 0
    media_hits: int = 0  # this and the next count since the start
    media_misses: int = 0

"""What crosses processes: one request type on the way in, one event type on the way out."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from deployments.parameters import Parameters

MediaKind = Literal["image", "video"]
FinishReason = Literal["length", "eos_token", "stop_sequence"]
Route = Literal["huggingface", "completions", "chat"]
State = Literal["asleep", "loading", "ready", "failed"]

# {"role", "content", and perhaps "tool_calls", "tool_call_id", "name", "reasoning_content"}, as OpenAI spells them.
# `content` is a string, None, or a list of {"type": "text", "text": ...}, {"type": "image"} and {"type": "video"}.
Message = dict[str, Any]


@dataclass(frozen=True)
class MediaSource:
    """An image or a video as the caller sent it: a URL, a data URI, bare base64, raw bytes, or a video's frames."""

    kind: MediaKind
    reference: str | bytes | tuple[str, ...]
    fps: float | None = None  # for a list of frames, their rate; for a file, the rate to sample at


@dataclass(frozen=True)
class Media:
    """An image or a video after the model's processor."""

    kind: MediaKind
    digest: bytes  # of the content and of all else that shapes `tensors`
    replacement: str  # the text that takes the place of the processor's placeholder in the prompt
    tensors: dict[str, np.ndarray]  # the processor's output for this item alone, less the text's tensors


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)  # {"type": "function", "function": {...}}
    tool_choice: Literal["none", "auto", "required"] = "auto"
    forced_tool: str | None = None  # with "required": the one tool to call
    parallel_tool_calls: bool = True
    template_arguments: dict[str, Any] = field(default_factory=dict)
    structured: bool = True  # False leaves thinking and tool calls in the text


@dataclass(frozen=True)
class Grammar:
    kind: Literal["json", "regex"]
    value: dict[str, Any] | str  # a JSON schema, or a regular expression


@dataclass(frozen=True)
class Request:
    """One prompt, validated."""

    prompt: str | list[int] | Chat
    parameters: Parameters = field(default_factory=Parameters)
    route: Route = "huggingface"  # decides the parameters that nothing else sets
    n: int = 1
    stream: bool = False
    grammar: Grammar | None = None
    logprobs: int | None = None  # how many alternatives to list; None computes no log-probabilities
    echo: bool = False  # report the prompt's tokens, with their log-probabilities if `logprobs` is set
    truncate: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    add_special_tokens: bool = True  # for a string prompt
    id: str = ""


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    raw: bytes  # the token's own bytes, which may be part of a character
    special: bool
    logprob: float | None = None
    alternatives: tuple["Token", ...] = ()

    @property
    def text(self) -> str:
        return self.raw.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call is reported only once it is whole."""

    name: str
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    seed: int | None = None  # None when nothing was drawn at random
    first_token_seconds: float = 0.0  # this and the next count from the request's arrival at the replica
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Event:
    """One token of one choice, and whatever it released. A choice's events add up to its reply."""

    choice: int
    token: Token | None  # None only when no token was asked for
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    prompt: tuple[Token, ...] = ()  # with `echo`, on a choice's first event
    finish: Finish | None = None  # on a choice's last event


@dataclass(frozen=True)
class Span:
    """A token of `/tokenize`, with its place in the text."""

    id: int
    text: str
    start: int
    stop: int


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


@dataclass(frozen=True)
class HandlerCall:
    """A body for a repository's handler.py: parsed JSON, or the bytes of an image or a sound."""

    kind: Literal["json", "image", "audio"]
    body: Any


class Backend(Protocol):
    """All that the API needs of the models. Failures are those of errors.py."""

    def generate(self, model: str, request: Request, media: list[MediaSource]) -> AsyncGenerator[list[Event], None]:
        """`media` is in the order of its parts in the messages. Closing the generator cancels the request."""

    async def tokenize(self, model: str, text: str, add_special_tokens: bool) -> list[Span]: ...

    async def call_handler(self, model: str, call: HandlerCall) -> bytes:
        """Returns JSON."""

    async def status(self, model: str) -> ModelStatus:
        """Quick, and never wakes the model."""

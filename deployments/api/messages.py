"""Converts messages and their media parts, in all the formats that clients send, to a `Chat` and its media."""

import json
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from deployments.api import limits
from deployments.api.options import BodyModel, Returned
from deployments.api.tools import Toolbox, numbered
from deployments.config import Limits
from deployments.protocol import Chat, MediaSource, Message
from deployments.protocol.errors import InvalidRequest

PARTS_PER_MESSAGE = 8  # the limit on all parts together is this times `limits.messages`
PART_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
}
# Qwen's helper library reads these from a part. Here the model's `processor` setting decides sizes and frames.
UNSUPPORTED_PART_KEYS = frozenset(
    {"min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width"}
    | {"nframes", "num_frames", "min_frames", "max_frames", "video_start", "video_end"}
)
# Where clients put an assistant's thinking: DeepSeek, vLLM, Ollama, LiteLLM and OpenRouter, in that order.
THINKING_KEYS = ("reasoning_content", "reasoning", "thinking", "thinking_blocks", "reasoning_details")
TEMPLATE_OPTIONS = ("continue_final_message", "add_generation_prompt", "documents")


class Part(Returned):
    type: Literal["text", "image", "video"]
    text: str = ""
    url: str | tuple[str, ...] = Field(
        default="", description="A URL, a data URI or base64; for a video, also its frames."
    )
    fps: float | None = Field(default=None, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, part: Any) -> Any:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if not isinstance(part, dict):
            return part
        part = {key: value for key, value in part.items() if value is not None}
        spelled = part.get("type") or next((key for key in part if key in PART_TYPES), None)
        kind = PART_TYPES.get(str(spelled))
        if kind is None:
            raise ValueError(f"a part must be text, an image or a video, not '{str(spelled)[:40]}'")
        if kind == "text":
            return {"type": kind, "text": _first(part, "text", "refusal")}
        if unsupported := sorted(UNSUPPORTED_PART_KEYS.intersection(part)):
            raise ValueError(f"`{unsupported[0]}` is not supported; the model's `processor` setting decides")
        reference = _first(part, f"{kind}_url", kind, "url", "base64")
        if isinstance(reference, dict):
            part, reference = part | reference, _first(reference, "url")
        if not reference or (kind == "image" and not isinstance(reference, str)):
            raise ValueError(f"the {kind} must be a URL, a data URI or base64")
        return {"type": kind, "url": reference, "fps": part.get("fps")}


def _first(part: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if part.get(key) is not None:
            return part[key]
    raise ValueError(f"the part has no `{keys[0]}`")


def _listed(content: Any) -> Any:
    return [content] if isinstance(content, dict) else content


Content = Annotated[str | list[Part], BeforeValidator(_listed)]


class CalledFunction(Returned):
    name: str
    arguments: str | dict[str, Any] = "{}"


class PastCall(Returned):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, call: Any) -> Any:
        if isinstance(call, dict) and isinstance(custom := call.get("custom"), dict):
            function = {"name": custom.get("name"), "arguments": {"input": custom.get("input", "")}}
            return {"id": call.get("id"), "function": function}
        return call


class ChatMessage(Returned):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        if message.get("role") == "function":  # this and `function_call` are the older form of tool calls
            return message | {"role": "tool", "content": message.get("content") or ""}
        if message.get("role") != "assistant":
            return message
        message = _gather_thinking(message)
        if message.get("function_call") and not message.get("tool_calls"):
            message["tool_calls"] = [{"function": message["function_call"]}]
        if not message.get("content") and isinstance(message.get("refusal"), str):
            message["content"] = message["refusal"]
        return message

    @model_validator(mode="after")
    def _needs_content(self) -> "ChatMessage":
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs `content`")
        return self


def _gather_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """A copy of an assistant's message with its thinking in `reasoning_content`, wherever the client had put it."""
    message = dict(message)
    places = [message.get(key) for key in THINKING_KEYS]
    if isinstance(content := message.get("content"), list):
        places.append([part for part in content if _is_thinking(part)])
        message["content"] = [part for part in content if not _is_thinking(part)]
    # Clients often repeat the same thinking under several keys, so only the first counts.
    if thinking := next(filter(None, map(_thinking_text, places)), None):
        message["reasoning_content"] = thinking
    return message


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning", "redacted_thinking")


def _thinking_text(value: Any) -> str:
    """The text in a string, a block or a list of blocks. Encrypted thinking has none."""
    if isinstance(value, list):
        return "".join(map(_thinking_text, value))
    if isinstance(value, dict):
        return _thinking_text(next(filter(None, map(value.get, ("thinking", "reasoning", "text", "summary"))), None))
    return value if isinstance(value, str) else ""


class ChatOptions(BodyModel):
    tools: list[dict[str, Any]] = Field([], description="Functions, nested under `function` or flat.")
    tool_choice: str | dict[str, Any] = Field("auto", description="`none`, `auto`, `required`, or one of the tools.")
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template: `enable_thinking`, say.")
    continue_final_message: bool | None = Field(None, description="Go on with the last message, in the same turn.")
    add_generation_prompt: bool | None = None
    documents: list[dict[str, Any]] | None = Field(None, description="For a template that reads documents.")

    structured: ClassVar[bool] = True

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(numbered(self.tools, "tools"))

    def template_arguments(self, **variables: Any) -> dict[str, Any]:
        variables |= {name: getattr(self, name) for name in TEMPLATE_OPTIONS}
        return {name: value for name, value in variables.items() if value is not None} | self.chat_template_kwargs

    def to_chat(self, messages: list[ChatMessage], **variables: Any) -> tuple[Chat, list[MediaSource]]:
        """`variables` are for the template. Those that are None stay unset."""
        offer = self.toolbox.offer(self.tool_choice)
        chat = Chat(
            [_message(message) for message in messages],
            offer.functions,
            offer.choice,
            offer.forced,
            self.parallel_tool_calls,
            self.template_arguments(**variables),
            self.structured,
        )
        parts = (part for message in messages if isinstance(message.content, list) for part in message.content)
        return chat, [MediaSource(part.type, part.url, part.fps) for part in parts if part.type != "text"]


def check_message_count(messages: Any, param: str, settings: Limits) -> None:
    """Call this before validation, which would take seconds for the million messages or parts that fit in a body."""
    if isinstance(messages, list):
        limits.check(settings, "messages", len(messages), "messages", param)
        lists = (value for message in messages if isinstance(message, dict) for value in message.values())
        check_part_count(sum(len(value) for value in lists if isinstance(value, list)), param, settings)


def check_part_count(parts: int, param: str, settings: Limits) -> None:
    if parts > PARTS_PER_MESSAGE * settings.messages:
        limit = f"{PARTS_PER_MESSAGE} times {settings.messages} (limits.messages)"
        raise InvalidRequest(f"`{param}`: {parts} parts and tool calls, but the limit is {limit}.", param)


def _message(message: ChatMessage) -> Message:
    result = message.model_dump(exclude_none=True, exclude={"content"})
    result["content"] = message.content
    if isinstance(message.content, list):
        result["content"] = [
            {"type": "text", "text": part.text} if part.type == "text" else {"type": part.type}
            for part in message.content
        ]
    for call in result.get("tool_calls", ()):
        if isinstance(arguments := call["function"]["arguments"], dict):
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return result

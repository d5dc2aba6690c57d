"""Converts messages, media parts and tools, in all the formats that clients send, to a `Chat` and its media."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from deployments.api import limits
from deployments.api.body import validate
from deployments.api.options import BodyModel
from deployments.config import Limits
from deployments.protocol import Chat, MediaSource, Message
from deployments.protocol.errors import InvalidRequest

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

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


class Returned(BodyModel):
    """Base for objects that clients send back from earlier replies.

    Unknown keys are ignored, since the client or another server may have added some.
    """

    model_config = ConfigDict(extra="ignore")


class Part(Returned):
    type: Literal["text", "image", "video"]
    text: str = ""
    url: str | tuple[str, ...] = Field("", description="A URL, a data URI or base64; for a video, also its frames.")
    fps: float | None = Field(None, gt=0)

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


class ChatMessage(Returned):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _needs_content(self) -> "ChatMessage":
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs `content`")
        return self


class Function(Returned):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class ChatOptions(BodyModel):
    tools: list[dict[str, Any]] = Field([], description="Functions, nested under `function` or flat.")
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template: `enable_thinking`, say.")

    structured: ClassVar[bool] = True

    def to_chat(self, messages: list[ChatMessage], effort: Effort | None = None) -> tuple[Chat, list[MediaSource]]:
        tools = [_tool(tool, f"tools.{index}") for index, tool in enumerate(self.tools)]
        names = [tool["function"]["name"] for tool in tools]
        if len(set(names)) < len(names):
            raise InvalidRequest("`tools`: two tools have the same name.", "tools")
        choice, forced = self.tool_choice, None
        if isinstance(choice, dict):
            forced = _tool(choice, "tool_choice")["function"]["name"]
            choice = "required"
            if forced not in names:
                raise InvalidRequest(f"`tool_choice` names '{forced}', which is not in `tools`.", "tool_choice")
        if choice == "required" and not tools:
            raise InvalidRequest("`tool_choice` requires a call, but there are no `tools`.", "tool_choice")
        thinking = {} if effort is None else {"enable_thinking": effort != "none", "reasoning_effort": effort}
        chat = Chat(
            [_message(message) for message in messages],
            tools,
            choice,
            forced,
            self.parallel_tool_calls,
            thinking | self.chat_template_kwargs,
            self.structured,
        )
        parts = (part for message in messages if isinstance(message.content, list) for part in message.content)
        return chat, [MediaSource(part.type, part.url, part.fps) for part in parts if part.type != "text"]


def check_message_count(messages: Any, param: str, settings: Limits) -> None:
    """Call this before validation, which would take seconds for the million messages or parts that fit in a body."""
    if isinstance(messages, list):
        limits.check(settings, "messages", len(messages), "messages", param)
        lists = (value for message in messages if isinstance(message, dict) for value in message.values())
        parts = sum(len(value) for value in lists if isinstance(value, list))
        if parts > PARTS_PER_MESSAGE * settings.messages:
            limit = f"{PARTS_PER_MESSAGE} times {settings.messages} (limits.messages)"
            raise InvalidRequest(f"`{param}`: {parts} parts and tool calls, but the limit is {limit}.", param)


def _tool(tool: dict[str, Any], name: str) -> dict[str, Any]:
    if tool.get("type") not in (None, "function"):
        raise InvalidRequest(f"`{name}`: only the type 'function' is supported.", name)
    function = tool.get("function") or {key: value for key, value in tool.items() if key != "type"}
    validate(Function, function, f"{name}.function")
    # The template prints the caller's own keys in the caller's order, as it would under transformers.
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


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

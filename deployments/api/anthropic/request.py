"""Converts the body of a request to Anthropic's routes to a `Request`."""

import json
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from deployments.api import limits
from deployments.api.anthropic.history import Blocks, HistoryReader, Turn
from deployments.api.body import as_object, validate
from deployments.api.call import Call
from deployments.api.conventions import MESSAGES
from deployments.api.grammars import Format
from deployments.api.messages import ChatMessage, ChatOptions, check_message_count
from deployments.api.options import BodyModel, Options
from deployments.api.thinking import Effort, Thinking, thinking_variables
from deployments.api.tools import is_hosted, numbered
from deployments.api.wire import Json
from deployments.protocol import Chat, MediaSource, Request
from deployments.protocol.errors import InvalidRequest


class Tool(BodyModel):
    # All tools are shown from the start, only the model calls them, and a call is sent once it is whole.
    ignored_keys: ClassVar = frozenset({"cache_control", "defer_loading", "allowed_callers", "eager_input_streaming"})
    ignored_values: ClassVar = {"type": ("custom",)}

    name: str = Field(min_length=1)
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = Field([])
    strict: bool = False

    def to_function(self) -> Json:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        description = "\n".join(filter(None, (self.description, *examples)))
        function = {"name": self.name, "description": description or None, "parameters": self.input_schema}
        return function | {"strict": self.strict or None}


class ToolChoice(BodyModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputConfig(BodyModel):
    effort: Effort | None = None
    format: Format | None = None


class ContextManagement(BodyModel):
    edits: list[dict[str, Any]] = Field([])

    @field_validator("edits")
    @classmethod
    def _only_keeping(cls, edits: list[Json]) -> list[Json]:
        """Claude Code sends an edit that keeps all thinking, which is to say that it edits nothing."""
        if any(edit.get("keep") not in ("all", {"type": "all"}) for edit in edits):
            raise ValueError("this server does not shorten conversations; send the messages that the model should see")
        return edits


class MessagesBody(Options):
    ignored_keys: ClassVar = frozenset(
        {"metadata", "betas", "anthropic_beta", "anthropic_version", "diagnostics", "billing_policy"}
        | {"service_tier", "speed", "inference_geo", "server_timeout_minutes", "fallbacks"}
    )
    ignored_values: ClassVar = {"mcp_servers": ([],), "resumption": ({"type": "disabled"},)}

    messages: list[Turn] = Field(min_length=1, description="If the last is the assistant's, the reply continues it.")
    system: Blocks = ""
    n: Literal[1] = 1
    tools: list[dict[str, Any]] = Field([], description="Each has a `name`, a `description` and an `input_schema`.")
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = Field(None, description="The same as `output_config.format`.")
    context_management: ContextManagement | None = None
    cache_control: dict[str, Any] | None = Field(None, description="Makes `usage` list cached tokens apart.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the chat template.")


@dataclass(frozen=True)
class Task:
    body: MessagesBody
    request: Request
    media: list[MediaSource]
    asks_for_caching: bool


def read_task(call: Call) -> Task:
    fields = as_object(call.body)
    check_message_count(fields.get("messages"), "messages", call.settings.limits)
    body = validate(MessagesBody, fields)
    history = HistoryReader(call.settings.limits)
    messages, prefilled = _with_prefill(history.read(body.system, body.messages))
    options = ChatOptions(
        tools=_functions(body),
        tool_choice=_tool_choice(body),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        chat_template_kwargs=body.chat_template_kwargs,
        continue_final_message=prefilled or None,
        documents=None,
    )
    chat, media = options.to_chat(messages, **thinking_variables(body.output_config.effort, body.thinking.enabled))
    reply_format = body.output_config.format or body.output_format
    grammar = reply_format.to_grammar(MESSAGES.grammar_param) if reply_format else None
    if grammar and prefilled:
        raise InvalidRequest("`output_config.format` holds for a whole reply, so it cannot go with a prefill.")
    request = Request(chat, body.to_parameters(), MESSAGES, stream=body.stream, grammar=grammar)
    marked = bool(body.cache_control) or any(tool.get("cache_control") for tool in body.tools)
    return Task(body, request, media, marked or history.asks_for_caching)


def read_count_task(call: Call) -> Task:
    """The context does not bound a prompt that is only counted, so its characters are limited instead."""
    task = read_task(call)
    chat = task.request.prompt
    assert isinstance(chat, Chat)
    size = _characters([chat.messages, chat.tools, chat.template_arguments])
    limits.check(call.settings.limits, "tokenize_characters", size, "characters", "messages")
    return task


def _characters(value: Any) -> int:
    """About the length of a value as text. Images are not part of it."""
    if isinstance(value, dict):
        return sum(len(key) + _characters(item) for key, item in value.items())
    if isinstance(value, list):
        return len(value) + sum(map(_characters, value))
    return len(str(value))


def _with_prefill(messages: list[ChatMessage]) -> tuple[list[ChatMessage], bool]:
    """The messages, and whether the reply goes on from the last of them."""
    last = messages[-1]
    if last.role != "assistant":
        return messages, False
    if last.tool_calls:
        raise InvalidRequest("`messages` ends with a `tool_use`. A user message with its `tool_result` must follow.")
    if not last.content and last.reasoning_content:
        raise InvalidRequest("`messages` ends with thinking. Only an assistant's text can be continued.")
    return (messages, True) if last.content else (messages[:-1], False)


def _functions(body: MessagesBody) -> list[Json]:
    functions = []
    for path, tool in numbered(body.tools, "tools"):
        if is_hosted(tool):
            continue
        if tool.get("type") not in (None, "custom"):  # Anthropic's models know these tools; others need a description
            kind = str(tool["type"])[:40]
            raise InvalidRequest(
                f"`{path}`: the type '{kind}' is not supported. Give the tool an `input_schema`.", path
            )
        functions.append(validate(Tool, tool, path).to_function())
    return functions


def _tool_choice(body: MessagesBody) -> str | Json:
    choice = body.tool_choice
    if choice.type != "tool":
        return choice.type
    hosted = (tool for tool in body.tools if is_hosted(tool) and tool.get("name") == choice.name)
    return next(hosted, {"name": choice.name})

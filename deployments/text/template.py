"""Renders a chat with the model's own template."""

import inspect
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from deployments.config import ToolFormat
from deployments.protocol import Chat, Message
from deployments.protocol.errors import InvalidRequest
from deployments.text.audit import Audit
from deployments.text.calls.base import CallFormat
from deployments.text.calls.detection import choose_format
from deployments.text.history import normalise, parts_of, spellings, text_of
from deployments.text.markers import PLAIN, learn_markers
from deployments.text.probe import Probe
from deployments.text.repairs import REPAIRS, WORST_FIRST, Conversation, Repair, describe_tools

# Of the arguments that transformers itself acts on, a request may set only these.
OPEN_ARGUMENTS = frozenset({"add_generation_prompt", "continue_final_message", "documents"})
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, processor: Any | None, placeholders: Mapping[str, str], tool_format: ToolFormat
    ) -> None:
        self.from_processor = bool(getattr(processor, "chat_template", None))
        self._owner = processor if processor is not None and self.from_processor else tokenizer
        self._placeholders = placeholders
        templates = self._owner.chat_template or ""
        self.source: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self._words = frozenset(re.findall(r"\w+", self.source))
        signature = inspect.signature(self._owner.apply_chat_template)
        own = {*signature.parameters, *tokenizer.special_tokens_map, "messages", "conversations"}
        self._reserved = own - OPEN_ARGUMENTS

        probe = Probe(templates, tokenizer.special_tokens_map)
        self.markers = learn_markers(probe, self.source) if self.source else PLAIN
        self.form = choose_format(tool_format, probe, self.markers) if self.source else None
        self._shows_tools = probe.shows_tools()
        self._efforts = [effort for effort in EFFORTS if probe.prompt(reasoning_effort=effort)]
        self._media = {
            kind: text if mark in (text := probe.media(kind)) else mark for kind, mark in placeholders.items()
        }

    def render(self, chat: Chat) -> str:
        if not chat.messages:
            raise InvalidRequest("a chat needs at least one message", "messages")
        if not chat.templated:
            return "".join(part.get("text", self._media.get(part["type"], "")) for part in parts_of(chat.messages[0]))
        tools = [] if chat.tool_choice == "none" else chat.tools
        arguments = self._arguments(chat.template_arguments)
        if not self.source:
            return self._transcript(chat.messages, tools)
        conversation = Conversation(normalise(chat.messages, (self.form or CallFormat).call_id), tools, self.form)
        if not self._shows_tools:
            conversation = describe_tools(conversation)
        try:
            conversation = self._spell(conversation, arguments)
        except InvalidRequest:
            conversation = self._repair(conversation, arguments)
        return self._apply(conversation.messages, conversation.tools, arguments)

    def _spell(self, conversation: Conversation, arguments: dict[str, Any]) -> Conversation:
        """The conversation in the first spelling from which the template drops nothing."""
        refusals = []
        for messages in spellings(conversation.messages, self._media):
            audit = Audit(messages, conversation.tools, self._placeholders)
            try:
                audit.check(self._apply(audit.messages, audit.tools, arguments))
            except InvalidRequest as refusal:
                refusals.append(refusal.args)
            else:
                return replace(conversation, messages=messages)
        raise InvalidRequest(*refusals[0])

    def _repair(self, conversation: Conversation, arguments: dict[str, Any]) -> Conversation:
        """Makes every repair, which leaves plain turns that any template takes, then undoes those not needed."""

        def repaired(repairs: Iterable[Repair]) -> Conversation:
            result = conversation
            for repair in repairs:
                result = repair(result)
            return result

        kept, plain = REPAIRS, repaired(REPAIRS)
        best = self._spell(plain, arguments)
        for needless in WORST_FIRST:
            fewer = tuple(repair for repair in kept if repair is not needless)
            with suppress(InvalidRequest):
                if (candidate := repaired(fewer)) != plain:
                    best = self._spell(candidate, arguments)
                kept, plain = fewer, candidate
        return best

    def _arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        if reserved := sorted(self._reserved & given.keys()):
            raise InvalidRequest(f"chat_template_kwargs may not set '{reserved[0]}'", "chat_template_kwargs")
        arguments: dict[str, Any] = {"add_generation_prompt": not given.get("continue_final_message")}
        if "enable_thinking" in given and "enable_thinking" not in self._words:
            arguments["thinking"] = given["enable_thinking"]  # its name in DeepSeek's and Granite 3's templates
            if "none" in self._efforts and len(self._efforts) < len(EFFORTS):  # Mistral's has only this switch
                arguments["reasoning_effort"] = "medium" if given["enable_thinking"] else "none"
        arguments |= given
        if arguments.get("reasoning_effort") in EFFORTS and self._efforts:
            arguments["reasoning_effort"] = self._nearest_effort(arguments["reasoning_effort"])
        return {key: value for key, value in arguments.items() if key in self._words | OPEN_ARGUMENTS}

    def _nearest_effort(self, wanted: str) -> str:
        """Some templates refuse all but two or three efforts. Only a request for none turns thinking off."""
        return min(
            self._efforts,
            key=lambda each: (each == "none" != wanted, abs(EFFORTS.index(each) - EFFORTS.index(wanted))),
        )

    def _apply(self, messages: list[Message], tools: list[dict[str, Any]], arguments: dict[str, Any]) -> str:
        try:
            return self._owner.apply_chat_template(messages, tools=tools or None, tokenize=False, **arguments)
        except Exception as error:  # a template is a program, and fails in any way on input that it did not expect
            raise InvalidRequest(f"this model's chat template refused the messages: {error}", "messages") from error

    def _transcript(self, messages: list[Message], tools: list[dict[str, Any]]) -> str:
        """The prompt for a model without a chat template.

        System and user messages alone are joined as they are. In a conversation with other roles, each message is
        prefixed with its role.
        """
        if tools or any(message.get("tool_calls") for message in messages):
            raise InvalidRequest("this model has no chat template, so it cannot call tools", "tools")
        turns = [(message["role"], text_of(message, self._placeholders)) for message in messages]
        if all(role in ("system", "developer", "user") for role, _ in turns):
            return "\n\n".join(text for _, text in turns if text)
        return "".join(f"{role.capitalize()}: {text}\n" for role, text in turns) + "Assistant:"

"""Renders a chat with the model's own template."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from deployments.protocol import Chat, Message
from deployments.protocol.errors import InvalidRequest
from deployments.text.audit import Audit
from deployments.text.history import arrangements, spellings, text_of

# Of the arguments that transformers itself acts on, a request may set only these.
OPEN_ARGUMENTS = frozenset({"add_generation_prompt", "continue_final_message", "documents"})


class ChatTemplate:
    def __init__(self, tokenizer: Any, processor: Any | None, placeholders: Mapping[str, str]) -> None:
        self.from_processor = bool(getattr(processor, "chat_template", None))
        self._owner = processor if processor is not None and self.from_processor else tokenizer
        self._placeholders = placeholders
        templates = self._owner.chat_template or ""
        self.source: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self._words = frozenset(re.findall(r"\w+", self.source))
        signature = inspect.signature(self._owner.apply_chat_template)
        own = {*signature.parameters, *tokenizer.special_tokens_map, "messages", "conversations"}
        self._reserved = own - OPEN_ARGUMENTS

    def render(self, chat: Chat) -> str:
        """Renders the chat in the first format of its messages from which the template drops nothing."""
        if not chat.messages:
            raise InvalidRequest("a chat needs at least one message", "messages")
        tools = [] if chat.tool_choice == "none" else chat.tools
        arguments = self._arguments(chat.template_arguments)
        if not self.source:
            return self._transcript(chat.messages, tools)
        for arrangement in arrangements(chat.messages):
            refusals = []  # reset, so that we do not report an error that rearranging the messages has fixed
            for messages in spellings(arrangement, self._placeholders):
                audit = Audit(messages, tools, self._placeholders)
                try:
                    audit.check(self._apply(audit.messages, audit.tools, arguments))
                except InvalidRequest as refusal:
                    refusals.append(refusal)
                else:
                    return self._apply(messages, tools, arguments)
        raise refusals[0]

    def _arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        if reserved := sorted(self._reserved & given.keys()):
            raise InvalidRequest(f"chat_template_kwargs may not set '{reserved[0]}'", "chat_template_kwargs")
        arguments = {"add_generation_prompt": not given.get("continue_final_message")}
        if "enable_thinking" in given and "enable_thinking" not in self._words:
            arguments["thinking"] = given["enable_thinking"]  # its name in DeepSeek's and Granite 3's templates
        return {key: value for key, value in (arguments | given).items() if key in self._words | OPEN_ARGUMENTS}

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

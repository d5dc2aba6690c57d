"""Converts Anthropic's `system` and `messages`, which are made of content blocks, to chat messages."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, ClassVar, Literal

from pydantic import Field

from deployments.api.anthropic.signatures import omitted_thinking
from deployments.api.body import validate
from deployments.api.messages import CalledFunction, ChatMessage, Part, PastCall, check_part_count
from deployments.api.options import BodyModel, Returned
from deployments.api.wire import Json
from deployments.config import Limits
from deployments.protocol.errors import InvalidRequest

Blocks = str | list[dict[str, Any]]
Placed = Iterable[tuple[str, Json]]  # each block, after its path within the body

# Claude Code opens its system prompt with this note to Anthropic's billing. It is not meant for the model, and it
# changes between requests, so it would keep every prompt out of the prefix cache.
BILLING_NOTE = "x-anthropic-billing-header:"


class Turn(BodyModel):
    # Some clients send a whole reply back as a message.
    ignored_keys: ClassVar = frozenset(
        {"id", "type", "model", "usage", "stop_reason", "stop_sequence", "stop_details", "cache_control"}
    )
    ignored_values: ClassVar = {"clear_at": ("never",)}

    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(description="A text, or blocks: text, image, document, thinking, tool_use, tool_result.")


class Text(Returned):
    text: str


class Source(Returned):
    type: Literal["base64", "url", "text", "content", "file"]
    data: str = ""
    url: str = ""
    content: Blocks = ""


class Image(Returned):
    source: Source


class Document(Returned):
    source: Source
    title: str = ""
    context: str = ""
    citations: dict[str, Any] = Field({})


class SearchResult(Returned):
    source: str
    title: str
    content: Blocks
    citations: dict[str, Any] = Field({})


class ToolReference(Returned):
    tool_name: str


class Thought(Returned):
    thinking: str = ""
    signature: str = ""


class ToolUse(Returned):
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Returned):
    tool_use_id: str
    content: Blocks = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class HistoryReader:
    """Reads one request."""

    def __init__(self, limits: Limits) -> None:
        self.asks_for_caching = False  # whether any block has `cache_control`
        self._limits = limits
        self._block_count = 0

    def read(self, system: Blocks, turns: list[Turn]) -> list[ChatMessage]:
        parts = [part for part in self._parts(self._blocks(system, "system")) if not _is_billing_note(part)]
        messages = [ChatMessage(role="system", content=_content(parts))] if parts else []
        # At Anthropic, neighbouring messages with the same role are one turn.
        for role, group in groupby(enumerate(turns), key=lambda numbered: numbered[1].role):
            blocks = [each for index, turn in group for each in self._blocks(turn.content, f"messages.{index}.content")]
            if role == "assistant":
                messages.append(self._assistant(blocks))
            elif role == "user":
                messages += self._user(blocks)
            else:
                messages.append(ChatMessage(role="system", content=_content(self._parts(blocks))))
        return messages

    def _assistant(self, blocks: Placed) -> ChatMessage:
        thinking, calls, others = "", [], []
        for path, block in blocks:
            match block.get("type"):
                case "thinking":
                    thought = validate(Thought, block, path)
                    thinking += thought.thinking or omitted_thinking(thought.signature)
                case "redacted_thinking":
                    pass  # only Anthropic can read it
                case "tool_use":
                    use = validate(ToolUse, block, path)
                    calls.append(PastCall(id=use.id, function=CalledFunction(name=use.name, arguments=use.input)))
                case _:
                    others.append((path, block))
        content = _content(self._parts(others))
        return ChatMessage(
            role="assistant", content=content, tool_calls=calls or None, reasoning_content=thinking or None
        )

    def _user(self, blocks: Placed) -> list[ChatMessage]:
        """Each tool result becomes a message of its own. They come first, since they must follow their calls."""
        messages, others = [], []
        for path, block in blocks:
            if block.get("type") == "tool_result":
                messages.append(self._result(validate(ToolResult, block, path), path))
            else:
                others.append((path, block))
        if others or not messages:
            messages.append(ChatMessage(role="user", content=_content(self._parts(others))))
        return messages

    def _result(self, result: ToolResult, path: str) -> ChatMessage:
        parts = self._parts(self._blocks(result.content, f"{path}.content"))
        if result.is_error or result.status == "failed":  # chat templates have no such flag, so the text must say it
            parts.insert(0, _text("Error:"))
        return ChatMessage(role="tool", tool_call_id=result.tool_use_id, content=_content(parts))

    def _blocks(self, content: Blocks, path: str) -> Placed:
        if isinstance(content, str):
            return [(path, {"type": "text", "text": content})] if content else []
        self._block_count += len(content)
        check_part_count(self._block_count, "messages", self._limits)
        self.asks_for_caching |= any(block.get("cache_control") for block in content)
        return [(f"{path}.{index}", block) for index, block in enumerate(content)]

    def _parts(self, blocks: Placed) -> list[Part]:
        return [part for path, block in blocks for part in self._block_parts(block, path)]

    def _block_parts(self, block: Json, path: str) -> Iterator[Part]:
        match block.get("type"):
            case "text":
                yield _text(validate(Text, block, path).text)
            case "image":
                source = validate(Image, block, path).source
                reference = {"base64": source.data, "url": source.url}.get(source.type)
                if not reference:
                    raise InvalidRequest(f"`{path}.source` needs base64 `data` or a `url`: no files are stored.", path)
                yield Part(type="image", url=reference)
            case "document":
                document = validate(Document, block, path)
                source = document.source
                if source.type not in ("text", "content"):
                    raise InvalidRequest(f"`{path}`: PDFs and stored files are not read. Send text or images.", path)
                _refuse_citations(document.citations, path)
                yield from map(_text, filter(None, (document.title, document.context, source.data)))
                yield from self._parts(self._blocks(source.content, f"{path}.source.content"))
            case "search_result":
                found = validate(SearchResult, block, path)
                _refuse_citations(found.citations, path)
                yield _text(f"{found.title} ({found.source})")
                yield from self._parts(self._blocks(found.content, f"{path}.content"))
            case "tool_reference":  # the result of the client's own tool search; the model sees every tool already
                yield _text(f"Tool found: {validate(ToolReference, block, path).tool_name}")
            case kind:
                raise InvalidRequest(f"`{path}`: a block of type '{str(kind)[:40]}' is not supported here.", path)


def _refuse_citations(citations: Json, path: str) -> None:
    if citations.get("enabled"):
        raise InvalidRequest(f"`{path}.citations` is not supported.", path)


def _is_billing_note(part: Part) -> bool:
    return part.text.startswith(BILLING_NOTE) and "\n" not in part.text.rstrip()


def _text(text: str) -> Part:
    return Part(type="text", text=text)


def _content(parts: list[Part]) -> str | list[Part]:
    """A string where there is no image, since the templates of vision models join text parts with no separator."""
    return "\n".join(part.text for part in parts) if all(part.type == "text" for part in parts) else parts

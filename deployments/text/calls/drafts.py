"""Tool calls inside a thinking block."""

from deployments.protocol import ToolCall
from deployments.text.calls.base import CallFormat, Tools
from deployments.text.calls.scanner import Block, CallScanner


class Drafts:
    """Holds back the calls that end the thinking so far, until it is clear whether the model meant them.

    Some models make a call without closing the block first. Such a call is real if it is to an offered tool and the
    reply has nothing after it. Any other call is a draft, and stays in the thinking.
    """

    def __init__(self, form: CallFormat, tools: Tools) -> None:
        self._scanner = CallScanner(form, tools)
        self._tools = tools
        self._separators = form.separators
        self._held = ""
        self._calls: list[ToolCall] = []

    def push(self, thought: str) -> str:
        """Returns what is now known to be thinking."""
        return self._sort(self._scanner.push(thought))

    def release(self) -> str:
        """Returns all that is held, as thinking. For when an answer has begun, or the reply was cut off."""
        thought = self._held + self._scanner.held
        self._held, self._scanner.held, self._calls = "", "", []
        return thought

    def finish(self) -> tuple[str, list[ToolCall]]:
        """Returns the rest of the thinking and the real calls, once the model has ended its reply."""
        thought = self._sort(self._scanner.finish(cut_off=False))
        return (thought, self._calls) if self._calls else (thought + self._held, [])

    def _sort(self, found: list[str | Block]) -> str:
        thought = ""
        for part in found:
            if isinstance(part, Block) and all(call.name in self._tools for call in part.calls):
                self._held += part.text
                self._calls += part.calls
                continue
            text = part.text if isinstance(part, Block) else part
            if words := text.rstrip(self._separators):
                thought += self._held + words
                self._held, self._calls = "", []
            self._held += text[len(words) :]
        return thought

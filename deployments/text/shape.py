"""Composes the grammar of a whole reply from the request's response format, tools and thinking."""

from dataclasses import dataclass

from deployments.protocol import Chat, Grammar
from deployments.text import thinking
from deployments.text.calls.base import CallFormat, Tools
from deployments.text.calls.splitter import Expect
from deployments.text.lark import Lark, literal, without
from deployments.text.prompt import well_formed
from deployments.text.thinking import Thinking


@dataclass(frozen=True)
class Calling:
    """The calls that a reply may or must make."""

    form: CallFormat
    tools: Tools
    required: bool
    strict: bool  # a call is optional, but must fit its schema
    parallel: bool

    @classmethod
    def of(cls, chat: Chat, form: CallFormat) -> "Calling":
        functions = [tool["function"] for tool in chat.tools if chat.forced_tool in (None, tool["function"]["name"])]
        return cls(
            form,
            {each["name"]: {"type": "object"} | (each.get("parameters") or NO_PARAMETERS) for each in functions},
            required=chat.tool_choice == "required",
            strict=any(each.get("strict") for each in functions),
            parallel=chat.parallel_tool_calls and chat.forced_tool is None,
        )


NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Shape:
    """What a reply consists of. Its grammar and its reader both follow this, so they cannot disagree."""

    answer: Grammar | None
    calling: Calling | None
    thinking: Thinking

    @property
    def constrained(self) -> bool:
        return self.answer is not None or bool(self.calling and (self.calling.required or self.calling.strict))

    @property
    def expect(self) -> Expect:
        if self.calling and self.calling.required:
            return Expect.CALLS
        return Expect.EITHER if self.answer else Expect.ANY

    def grammar(self, first_space: bool) -> str:
        lark = Lark()
        start = [literal(" ")] if first_space else []
        if self.thinking is not Thinking.OVER:
            rest = f"{lark.through(thinking.CLOSE)} {literal(thinking.GAP)}"
            start.append(rest if self.thinking is Thinking.OPEN else f"({literal(thinking.OPEN)} {rest})?")
        return well_formed(lark.text(" ".join([*start, self._body(lark)])))

    def _body(self, lark: Lark) -> str:
        if not (calling := self.calling):
            return self._answer(lark)
        lead = calling.form.lead
        calls = lark.rule(calling.form.grammar(lark, calling.tools, calling.parallel))
        if calling.required:
            return f"{literal(lead)} {calls}"
        if self.answer:
            return f"({literal(lead)} {calls} | {self._answer(lark)})"
        return f"({lark.through(lead)} {calls} | {lark.terminal(without(lead))})"

    def _answer(self, lark: Lark) -> str:
        assert self.answer is not None
        value = self.answer.value
        return lark.regex(value) if isinstance(value, str) else lark.json(value)

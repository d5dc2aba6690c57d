"""What a reply may consist of, given the request's response format, tools and thinking, and the grammar for it."""

from dataclasses import dataclass

from deployments.protocol import Chat, Grammar
from deployments.text import thinking
from deployments.text.calls.base import CallFormat, Tools
from deployments.text.calls.splitter import Expect
from deployments.text.grammar.lark import Lark, either, literal, without
from deployments.text.grammar.schema import Schema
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
            {each["name"]: _parameters(each.get("parameters")) for each in functions},
            required=chat.tool_choice == "required",
            strict=any(each.get("strict") for each in functions),
            parallel=chat.parallel_tool_calls and chat.forced_tool is None,
        )


def _parameters(schema: Schema | None) -> Schema:
    schema = {"type": "object"} | (schema or {"properties": {}})
    takes_none = schema.get("properties") == {} and not schema.get("required")
    return {"additionalProperties": False} | schema if takes_none else schema


@dataclass(frozen=True)
class ReplyFormat:
    """A reply's grammar and its reader are both built from this, so they cannot disagree."""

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
        options = []
        if self.calling:
            lead = self.calling.form.lead
            calls = lark.rule(self.calling.form.grammar(lark, self.calling.tools, self.calling.parallel))
            if self.expect is Expect.ANY:
                return either([f"{lark.through(lead)} {calls}", lark.terminal(without(lead))])
            options.append(f"{literal(lead)} {calls}")
        if self.answer and self.expect is not Expect.CALLS:
            value = self.answer.value
            options.append(lark.regex(value) if isinstance(value, str) else lark.json(value))
        return either(options)

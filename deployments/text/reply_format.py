"""What a reply may consist of, given the request's response format, tools and thinking, and the grammar for it."""

from dataclasses import dataclass, replace

from deployments.protocol import Chat, Grammar
from deployments.protocol.errors import InvalidRequest
from deployments.text.calls.base import CallFormat, Tools
from deployments.text.calls.splitter import Expect
from deployments.text.grammar.constraint import check_grammar
from deployments.text.grammar.lark import Lark, either, literal, without
from deployments.text.grammar.schema import Schema
from deployments.text.grammar.simplify import outline, simplify
from deployments.text.markers import PLAIN, Markers, Thinking
from deployments.text.prompt import well_formed


@dataclass(frozen=True)
class Calling:
    """The calls that a reply may or must make."""

    form: CallFormat
    tools: Tools
    required: bool
    strict: frozenset[str]  # the tools whose calls must fit their schemas, even where a call is optional
    parallel: bool

    @classmethod
    def of(cls, chat: Chat, form: CallFormat) -> "Calling":
        functions = [tool["function"] for tool in chat.tools if chat.forced_tool in (None, tool["function"]["name"])]
        return cls(
            form,
            {each["name"]: _parameters(each.get("parameters")) for each in functions},
            required=chat.tool_choice == "required",
            strict=frozenset(each["name"] for each in functions if each.get("strict")),
            parallel=chat.parallel_tool_calls and chat.forced_tool is None,
        )

    def enforceable(self) -> "Calling":
        """Tries each tool's schema alone, and raises for one that makes no grammar, with the tool's name.

        A tool that is not strict, beside one that is, was never meant to be enforced. It keeps only its outline.
        """
        tools = dict(self.tools)
        for name, schema in self.tools.items():
            try:
                check_grammar(ReplyFormat(None, replace(self, tools={name: schema})).grammar(first_space=False))
            except InvalidRequest as error:
                if name in self.strict or not self.strict:
                    raise InvalidRequest(f"tool '{name}': {error}", "tools") from error
                tools[name] = outline(schema)
        return replace(self, tools=tools)


def _parameters(schema: Schema | None) -> Schema:
    schema = {"type": "object"} | (schema or {"properties": {}})
    takes_none = schema.get("properties") == {} and not schema.get("required")
    return {"additionalProperties": False} | schema if takes_none else schema


@dataclass(frozen=True)
class ReplyFormat:
    """A reply's grammar and its reader are both built from this, so they cannot disagree."""

    answer: Grammar | None
    calling: Calling | None
    markers: Markers = PLAIN
    thinking: Thinking = Thinking.ANSWERING

    @property
    def constrained(self) -> bool:
        return self.answer is not None or bool(self.calling and (self.calling.required or self.calling.strict))

    @property
    def expect(self) -> Expect:
        if self.calling and self.calling.required:
            return Expect.CALLS
        return Expect.EITHER if self.answer else Expect.ANY

    def grammar(self, first_space: bool) -> str:
        lark, markers = Lark(), self.markers
        start = [literal(" ")] if first_space else []
        if self.thinking in (Thinking.POSSIBLE, Thinking.OPEN):
            rest = f"{lark.through(markers.close)} {literal(markers.gap)}?"
            start.append(rest if self.thinking is Thinking.OPEN else f"({literal(markers.open.rstrip())} {rest})?")
        try:
            # Where either of two markers may come, forcing would have the model spell their common start in pieces,
            # although each is one token.
            return well_formed(lark.text(" ".join([*start, self._body(lark)]), forcing=self.calling is None))
        except (AttributeError, TypeError, ValueError) as error:
            raise InvalidRequest(f"the schema is malformed: {error}") from error

    def _body(self, lark: Lark) -> str:
        options = []
        if self.calling:
            form = self.calling.form
            tools = {name: simplify(schema) for name, schema in self.calling.tools.items()}
            calls = lark.rule(form.grammar(lark, tools, self.calling.parallel))
            if self.expect is Expect.ANY:
                return either([f"{lark.through(form.trigger)} {calls}", lark.terminal(without(form.trigger))])
            options.append(f"{literal(form.lead)} {calls}")
        if self.answer and self.expect is not Expect.CALLS:
            value = self.answer.value
            opening = "" if self.thinking is Thinking.ANSWERING else self.markers.answer_open
            options.append(
                f"{literal(opening)}? {lark.regex(value) if isinstance(value, str) else lark.json(simplify(value))}"
            )
        return either(options)

"""The request fields with which each dialect constrains a reply to a JSON schema or a regular expression."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from deployments.api.options import BodyModel
from deployments.protocol import Grammar
from deployments.protocol.errors import InvalidRequest

Schema = dict[str, Any] | str
Choices = Annotated[list[str], Field(min_length=1)]

# `re.escape` would also escape spaces and line ends, which not every dialect of regular expressions allows.
REGEX_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$]")


class NamedSchema(BodyModel):
    ignored_keys: ClassVar = frozenset({"name", "description", "strict"})  # a schema is always enforced

    schema_: Schema | None = Field(default=None, alias="schema")


class Format(NamedSchema):
    """OpenAI's `response_format` and `text.format`, and TGI's `grammar`."""

    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    json_schema: NamedSchema | None = None
    value: Schema | None = None

    def to_grammar(self, param: str) -> Grammar | None:
        spellings = (self.json_schema and self.json_schema.schema_, self.schema_, self.value)
        value = next((value for value in spellings if value is not None), None)
        if self.type == "text":
            if value is not None:
                raise InvalidRequest(f"`{param}` has a schema, so its `type` must be 'json_schema'.", param)
            return None
        if self.type == "regex":
            if not isinstance(value, str):
                raise InvalidRequest(f"`{param}.value` must be a regular expression.", param)
            return Grammar("regex", value)
        if value is None and self.type == "json_object":
            return Grammar("json", {"type": "object"})
        schema = _parsed(value) if isinstance(value, str) else value
        if self.type == "json_schema" and isinstance(self.value, dict):
            schema = self.value.get("schema", schema)  # TGI wraps it as {"name", "schema"}
        if not isinstance(schema, dict):
            raise InvalidRequest(f"`{param}` needs a JSON schema, as an object.", param)
        return Grammar("json", schema)


class StructuredOutputs(BodyModel):
    """vLLM's way to constrain a reply."""

    # JSON is never padded here, and there is only one grammar engine to fall back on.
    ignored_keys: ClassVar = frozenset({"disable_fallback", "disable_any_whitespace"})
    ignored_values: ClassVar = {"disable_additional_properties": (False,)}

    json_: Schema | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Choices | None = None
    json_object: bool = False


class GuidedOptions(BodyModel):
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = Field(None, description="The same as `structured_outputs.json`.")
    guided_regex: str | None = Field(None, description="The same as `structured_outputs.regex`.")
    guided_choice: Choices | None = Field(None, description="The same as `structured_outputs.choice`.")

    def choose_grammar(self, reply_format: Format | None, format_param: str) -> tuple[Grammar | None, str]:
        """The request's one grammar, if it has one, and the field that gave it."""
        structured = self.structured_outputs
        formats = {
            format_param: reply_format,
            "guided_json": _format("json", self.guided_json),
            "guided_regex": _format("regex", self.guided_regex),
            "guided_choice": _format("regex", _one_of(self.guided_choice)),
            "structured_outputs.json": _format("json", structured.json_),
            "structured_outputs.regex": _format("regex", structured.regex),
            "structured_outputs.choice": _format("regex", _one_of(structured.choice)),
            "structured_outputs.json_object": Format(type="json_object") if structured.json_object else None,
        }
        given = [(grammar, param) for param, each in formats.items() if each and (grammar := each.to_grammar(param))]
        if others := [param for grammar, param in given if grammar != given[0][0]]:
            raise InvalidRequest(f"`{given[0][1]}` and `{others[0]}` both constrain the reply. Send one.", others[0])
        return given[0] if given else (None, format_param)


def _format(kind: Literal["json", "regex"], value: Schema | None) -> Format | None:
    return None if value is None else Format(type=kind, value=value)


def _one_of(choices: list[str] | None) -> str | None:
    return None if choices is None else "|".join(REGEX_SYNTAX.sub(r"\\\g<0>", choice) for choice in choices)


def _parsed(schema: str) -> Any:
    try:
        return from_json(schema)
    except ValueError:
        return None

"""The request fields with which each dialect constrains a reply to a JSON schema or a regular expression."""

from typing import Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from deployments.api.options import BodyModel
from deployments.protocol import Grammar
from deployments.protocol.errors import InvalidRequest

Schema = dict[str, Any] | str


class NamedSchema(BodyModel):
    ignored_keys: ClassVar = frozenset({"name", "description", "strict"})  # a schema is always enforced

    schema_: Schema | None = Field(None, alias="schema")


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


def _parsed(schema: str) -> Any:
    try:
        return from_json(schema)
    except ValueError:
        return None

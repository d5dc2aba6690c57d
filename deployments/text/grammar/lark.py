"""Writes grammars in llguidance's dialect of Lark."""

import copy
import json

from llguidance import regex_to_lark

from deployments.protocol.errors import InvalidRequest
from deployments.text.grammar.schema import Schema, close_objects, walk

# The only whitespace allowed is one optional space after each comma and colon, so a model cannot write it endlessly.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
ANYTHING = "/(?s:.*)/"
MAX_CHARACTERS = 2**23


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: list[str]) -> str:
    return "(" + " | ".join(options) + ")"


def without(*texts: str) -> str:
    """A terminal for any text that holds none of `texts`."""
    return f"({ANYTHING} & ~({ANYTHING} {either([literal(text) for text in texts])} {ANYTHING}))"


class Lark:
    """Collects definitions. Each method returns the name by which an expression refers to the new one."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._characters = 0

    def rule(self, expression: str) -> str:
        return self._define("rule", f": {expression}")

    def terminal(self, expression: str) -> str:
        """The lexer never backtracks, so free text and the marker that ends it must be one terminal."""
        return self._define("TERMINAL", f": {expression}")

    def through(self, marker: str) -> str:
        """Any text up to and including the first `marker`."""
        return self._define("lazy", f"[lazy]: {ANYTHING} {literal(marker)}")

    def regex(self, pattern: str) -> str:
        return self.terminal(f"/{regex_to_lark(pattern, 'dw')}/") if pattern else literal("")

    def json(self, schema: Schema, root: Schema | None = None) -> str:
        """`root` is the document that the references in `schema` point into, if that is not `schema` itself."""
        schema = copy.deepcopy(schema)
        if root is not None and any("$ref" in node for node in walk(schema)):
            schema["$defs"] = {"root": copy.deepcopy({key: value for key, value in root.items() if key != "$id"})}
            for node in walk(schema):
                if isinstance(node.get("$ref"), str) and node["$ref"].startswith("#"):
                    node["$ref"] = "#/$defs/root" + node["$ref"][1:]
        close_objects(schema)
        # This replaces the caller's own options, which could lift the bound on whitespace or ignore keywords.
        return self.rule("%json " + json.dumps(schema | {"x-guidance": JSON_OPTIONS}))

    def text(self, start: str, forcing: bool) -> str:
        """With `forcing`, text that must come next may be written only in the tokens that the tokenizer gives it."""
        options = f"%llguidance {json.dumps({'no_forcing': not forcing})}"
        return "\n".join([options, f"start: {start}", *(name + body for body, name in self._names.items())])

    def _define(self, kind: str, body: str) -> str:
        # A schema is written out again for each parameter that refers to it, so a small one can grow without bound.
        self._characters += len(body)
        if self._characters > MAX_CHARACTERS:
            raise InvalidRequest(f"the schemas make a grammar of more than {MAX_CHARACTERS} characters")
        return self._names.setdefault(body, f"{kind}_{len(self._names)}")

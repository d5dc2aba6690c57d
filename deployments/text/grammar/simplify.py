"""Rewrites the keywords that llguidance refuses but that pydantic and zod commonly write.

Every value that fits the new schema fits the original. A keyword that cannot be rewritten stays, and is an error.
"""

import copy
import re
from typing import Any

from deployments.text.grammar.schema import Schema, alternatives, literals_of, walk

# JSON Schema makes `format` an annotation, so one that llguidance does not know forbids nothing.
KNOWN_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
ANNOTATIONS = frozenset({"title", "description", "default", "examples", "format", "$comment"})
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "dependencies": ({},),
    "unevaluatedProperties": (True, {}),
    "unevaluatedItems": (True, {}),
    "not": (False,),
}
KEYWORDS_OF_TYPE = {
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": ("propertyNames", "dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"),
}
NEEDS = {"minContains": "contains", "maxContains": "contains", "then": "if", "else": "if"}
COMBINERS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "if"})
LOOK_AROUND = re.compile(r"\(\?<?[=!]")
ZOD_EMAIL_DOTS = r"(?!\.)(?!.*\.\.)"  # no dot first and no two in a row, which the `email` format forbids too
# llguidance's dates give every year a 29 February.
LEAP_YEAR = "(?:..(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)"
LARGEST_BOUND = 1e300  # zod bounds a float by the largest one there is


def simplify(schema: Schema) -> Schema:
    schema = copy.deepcopy(schema)
    for node in walk(schema):
        _drop_idle_keywords(node)
        _rewrite_format(node)
        _rewrite_property_names(node, schema)
        if "unevaluatedProperties" in node and COMBINERS.isdisjoint(node):
            node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    for node in walk(schema):
        if isinstance(node.get("anyOf"), list):
            node["anyOf"] = [branch for branch in node["anyOf"] if not _is_unwritable(branch)] or node["anyOf"]
    return schema


def _drop_idle_keywords(node: Schema) -> None:
    idle = [key for key, values in NEUTRAL_VALUES.items() if key in node and node[key] in values]
    idle += [key for key, needed in NEEDS.items() if needed not in node]
    if isinstance(node.get("type"), str):
        idle += [key for kind, keys in KEYWORDS_OF_TYPE.items() if kind != node["type"] for key in keys]
    if node.get("maxItems") in (0, 1):
        idle.append("uniqueItems")
    if "then" not in node and "else" not in node:
        idle.append("if")
    for key, sign in (("minimum", -1), ("maximum", 1)):
        if isinstance(node.get(key), float) and sign * node[key] > LARGEST_BOUND:
            idle.append(key)
    for key in idle:
        node.pop(key, None)


def _rewrite_format(node: Schema) -> None:
    name = node.get("format")
    if name == "email" and isinstance(node.get("pattern"), str):
        node["pattern"] = node["pattern"].replace(ZOD_EMAIL_DOTS, "")
    elif name in ("date", "date-time"):
        node.setdefault("pattern", f"^(?:.{{5}}(?:1|0[^2]|02-[01]|02-2[0-8])|{LEAP_YEAR}-02-29)")
    elif isinstance(name, str) and name not in KNOWN_FORMATS:
        del node["format"]
        if version := re.fullmatch("uuid([1-8])", name):  # pydantic checks the version and the variant
            node["format"] = "uuid"
            node.setdefault("pattern", f"^.{{14}}{version[1]}.{{4}}[89ab]")


def _rewrite_property_names(node: Schema, root: Schema) -> None:
    if node.get("propertyNames", False) is False:
        return
    options = alternatives(node["propertyNames"], root)
    rules = [
        {key: each[key] for key in each.keys() - ANNOTATIONS if each[key] != "string" or key != "type"}
        for each in options
    ]
    if {} in rules:
        del node["propertyNames"]
    elif "properties" not in node and "patternProperties" not in node:
        value = node.get("additionalProperties", {})
        if all(rule.keys() in ({"enum"}, {"const"}) for rule in rules):
            names = [name for rule in rules for name in literals_of(rule) or () if isinstance(name, str)]
            node["properties"] = {name: copy.deepcopy(value) for name in names}
        elif len(rules) == 1 and rules[0].keys() == {"pattern"}:
            node["patternProperties"] = {rules[0]["pattern"]: value}
        else:
            return
        node["additionalProperties"] = False
        del node["propertyNames"]


def _is_unwritable(branch: Any) -> bool:
    """zod writes `undefined` as a branch that nothing fits, and pydantic a Decimal's string with a look-ahead."""
    if not isinstance(branch, dict):
        return False
    return branch.get("not") in ({}, True) or bool(LOOK_AROUND.search(str(branch.get("pattern", ""))))


def outline(schema: Schema) -> Schema:
    """An object's schema with nothing left but the names and the types of its properties."""
    listed = schema.get("properties")
    if not (listed and isinstance(listed, dict)):
        return {"type": "object"}
    kinds = ("string", "integer", "number", "boolean", "null", "array", "object")
    properties = {}
    for name, value in listed.items():
        found = [option.get("type") for option in alternatives(value, schema)]
        properties[name] = {"type": [kind for kind in kinds if kind in found] or list(kinds)}
    return {"type": "object", "properties": properties}

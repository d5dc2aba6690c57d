"""Helpers that inspect and adjust JSON schemas, for what llguidance does not do itself."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
MAX_VISITS = 256  # references can form cycles, and unions of unions multiply


def walk(schema: Any) -> Iterator[Schema]:
    """The schema and all those inside it."""
    if isinstance(schema, list):
        for each in schema:
            yield from walk(each)
    elif isinstance(schema, dict):
        yield schema
        for key in SCHEMA_MAPS:
            if isinstance(schema.get(key), dict):
                yield from walk(list(schema[key].values()))
        for key in SUBSCHEMAS:
            yield from walk(schema.get(key))


def close_objects(schema: Schema) -> None:
    """Sets `additionalProperties: false` where it is unset, since a small model otherwise invents keys endlessly.

    Any value that is valid under the new schema is valid under the original. That would not hold where several
    subschemas describe one object, so such a schema is left unchanged.
    """
    nodes = list(walk(schema))
    if any(
        "allOf" in node
        or "oneOf" in node
        or ({"$ref", "anyOf"} & node.keys() and {"properties", "required"} & node.keys())
        for node in nodes
    ):
        return
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        if not (listed and isinstance(listed, dict) and isinstance(required, list)):
            continue
        if all(str(name) in listed for name in required) and not {"patternProperties", "minProperties"} & node.keys():
            node.setdefault("additionalProperties", False)


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Flattens a schema into a list of alternatives, by resolving references and expanding unions and type lists."""
    found = []
    pending = [schema]
    for _ in range(MAX_VISITS):
        if not pending:
            break
        node = pending.pop(0)
        node = dict(node) if isinstance(node, dict) else {}
        if node.pop("nullable", False) is True:
            pending += [node, {"type": "null"}]
        elif isinstance(node.get("$ref"), str):
            pending.append(_merge(_follow(node.pop("$ref"), root), node))
        elif isinstance(node.get("allOf"), list):
            pending.append(_merge(*node.pop("allOf"), node))
        elif union := next((key for key in ("anyOf", "oneOf") if isinstance(node.get(key), list)), None):
            pending += [_merge(node, branch) for branch in node.pop(union)]
        elif isinstance(node.get("type"), list):
            pending += [node | {"type": each} for each in node["type"]]
        else:
            found.append(node)
    return found


def properties_of(schema: Schema) -> Schema:
    """The properties that any alternative of an object's schema lists."""
    listed = [each["properties"] for each in alternatives(schema, schema) if isinstance(each.get("properties"), dict)]
    return {name: value for properties in reversed(listed) for name, value in properties.items()}


def literals_of(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def _merge(*schemas: Any) -> Schema:
    merged: Schema = {}
    for schema in schemas:
        if not isinstance(schema, dict):
            continue
        for key, value in schema.items():
            earlier = merged.get(key)
            if key == "properties" and isinstance(earlier, dict) and isinstance(value, dict):
                value = earlier | value
            elif key == "required" and isinstance(earlier, list) and isinstance(value, list):
                value = earlier + value
            merged[key] = value
    return merged


def _follow(reference: str, root: Schema) -> Any:
    """Resolves a `$ref`. Returns None, which puts no constraint on the value, if its target is not in `root`."""
    node: Any = root if reference.startswith("#") else None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): each for index, each in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node

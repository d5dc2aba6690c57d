"""Assorted schemas, each small enough for a reply to finish."""

SHORT = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


# With `oneOf` in it, a schema leaves room for any further keys, so a reply to it need not finish.
OPEN = record(pet={"oneOf": [record(kind={"const": k}, age=SMALL) | {"additionalProperties": False} for k in "ab"]})
SCHEMAS = [
    record(name=SHORT, age=SMALL),
    record(mood={"enum": ["glad", "sad", "so {so}"]}, sure={"type": "boolean"}),
    record(tags={"type": "array", "items": SHORT, "minItems": 1, "maxItems": 3}),
    record(note={"anyOf": [SHORT, {"type": "null"}]}, count={"type": ["integer", "null"], "enum": [1, 2, None]}),
    record(code={"type": "string", "pattern": "^[0-9]{3}$"}, day={"type": "string", "format": "date"}),
    record(home={"$ref": "#/$defs/Place"})
    | {"$defs": {"Place": record(city=SHORT, floor={"$ref": "#/$defs/Small"}), "Small": SMALL}},
    OPEN,
    {"type": "object", "properties": {"a": SMALL, "b": {"type": "string", "minLength": 2, "maxLength": 4}}},
]

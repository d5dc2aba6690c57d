"""Makes a valid body wrong in one place."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from deployments.api.huggingface.request import GenerateOptions
from deployments.api.openai.chat import ChatBody
from deployments.api.openai.completions import CompletionBody
from deployments.api.openai.responses import ResponseBody

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

FIELDS = sorted(
    {name for body in (GenerateOptions, ChatBody, CompletionBody, ResponseBody) for name in body.model_fields}
)
WORDS = "type text image image_url video url fps role content function name arguments schema value json_schema json"
WORDS += " regex user assistant tool function_call function_call_output reasoning call_id output format required"
words = st.sampled_from([*WORDS.split(), "inputs", "parameters", "kwargs"])
keys = words | st.sampled_from(FIELDS)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


def damage(draw, value):
    """The same value, with one thing somewhere inside it replaced or added."""
    if isinstance(value, dict) and value and draw(st.integers(0, 7)):
        key = draw(st.sampled_from(list(value)) | keys)
        return value | {key: damage(draw, value.get(key))}
    if isinstance(value, list) and value and draw(st.integers(0, 7)):
        index = draw(st.integers(0, len(value) - 1))
        return [*value[:index], damage(draw, value[index]), *value[index + 1 :]]
    return draw(values)

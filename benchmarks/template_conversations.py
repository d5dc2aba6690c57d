"""Conversations that OpenAI's API takes. Every `word` with a number must reach the prompt."""

from typing import Any

SHORT = {"type": "string", "maxLength": 40}
PARAMETERS = {
    "type": "object",
    "properties": {
        "text": SHORT | {"description": "What to write"},
        "line": {"type": "integer", "minimum": 0, "maximum": 99, "description": "Where"},
        "append": {"type": "boolean", "description": "Whether to keep the rest"},
        "owner": {"type": "object", "properties": {"name": SHORT}, "description": "Whose it is"},
    },
    "required": ["text", "line"],
}
TOOLS: list[dict[str, Any]] = [
    {"type": "function", "function": {"name": "write_file", "description": "Writes", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "tell_time"}},
    {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object", "properties": {"q": SHORT}}}},
]
ARGUMENTS = {"text": '  indented "世"\n{12}', "line": 7, "append": False, "owner": {"name": "12"}}


def says(role: str, content: Any, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


def call(identifier: str, arguments: Any) -> dict[str, Any]:
    return {"id": identifier, "type": "function", "function": {"name": "write_file", "arguments": arguments}}


def calls(*numbers: int, content: str | None = None, **fields: Any) -> dict[str, Any]:
    made = [call(f"call_{number}", f'{{"text": "word{number}"}}') for number in numbers]
    return says("assistant", content, tool_calls=made, **fields)


def result(number: int) -> dict[str, Any]:
    return says("tool", f"word{number}0", tool_call_id=f"call_{number}")


SYSTEM, FIRST, REPLY, SECOND = (
    says(role, f"word{index}") for index, role in enumerate(("system", "user", "assistant", "user"))
)
ORDINARY = {
    "a question": [FIRST],
    "a system message": [SYSTEM, FIRST],
    "two rounds": [SYSTEM, FIRST, REPLY, SECOND],
}
CONVERSATIONS = ORDINARY | {
    "parts": [says("user", [{"type": "text", "text": "word1"}, {"type": "text", "text": "word2"}])],
    "a developer": [SYSTEM, says("developer", "word4"), FIRST],
    "a late system message": [FIRST, REPLY, SYSTEM, SECOND],
    "a system message last": [FIRST, SYSTEM],
    "only a system message": [SYSTEM],
    "two user turns": [FIRST, SECOND],
    "two assistant turns": [FIRST, REPLY, says("assistant", "word4"), SECOND],
    "the assistant first": [SYSTEM, REPLY, FIRST],
    "an empty reply": [FIRST, says("assistant", ""), SECOND],
    "earlier thinking": [FIRST, REPLY | {"reasoning_content": "Hm."}, SECOND],
    "a call": [SYSTEM, FIRST, calls(5), result(5)],
    "two calls, answered out of order": [FIRST, calls(5, 6), result(6), result(5)],
    "words and thinking with a call": [FIRST, calls(5, content="word4", reasoning_content="Hm."), result(5)],
    "a finished loop": [FIRST, calls(5, content="word4"), result(5), calls(6), result(6), REPLY, SECOND],
    "a user after a result": [FIRST, calls(5), result(5), SECOND],
    "a call with no result": [FIRST, calls(5), SECOND],
    "a call that was cut off": [FIRST, says("assistant", None, tool_calls=[call("call_5", '{"a": "word5')]), result(5)],
}

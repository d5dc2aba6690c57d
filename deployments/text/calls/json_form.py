"""Granite, Qwen2 and Qwen3: <tool_call>{"name": NAME, "arguments": {...}}</tool_call>.

Other models use other tags, and some put all their calls in one list.
"""

import regex

from deployments.protocol import ToolCall
from deployments.text.calls.arguments import call_from_json, dump_json, load_json
from deployments.text.calls.base import END, JSON, CallFormat, Tools, pattern

SAMPLE = pattern(r'<(?P<tag>[\w:]+)>\s*(?P<list>\[\s*)?\{\s*"name".*</(?P=tag)>')


class JsonFormat(CallFormat):
    name = "json"
    tool_name = ".+"

    def __init__(self, sample: str) -> None:
        seen = SAMPLE.search(sample)
        tag = seen["tag"] if seen else "tool_call"
        # If the model omits the closing tag, the next opening tag or the end of the reply ends the call.
        self.call = pattern(rf"<{tag}>\s*{JSON}\s*(?:</{tag}>|(?=<{tag}>|{END}))")
        if seen and seen["list"]:
            self.lead, self.between, self.end = f"<{tag}>[", ", ", f"]</{tag}>"
            self._padding, self._closing = "", ""
        else:
            self.lead, self.between = f"<{tag}>", f"\n<{tag}>"
            self._padding, self._closing = "\n", f"\n</{tag}>"

    def parse(self, match: regex.Match[str], tools: Tools) -> list[ToolCall]:
        return read_calls(match["json"], tools)

    def frame(self, name: str) -> tuple[str, str]:
        return f'{self._padding}{{"name": {dump_json(name)}, "arguments": ', "}" + self._closing


def read_calls(text: str, tools: Tools) -> list[ToolCall]:
    """Reads an object with a name and arguments, or a list of them."""
    body = load_json(text)
    return [_read_call(each, tools) for each in (body if body and isinstance(body, list) else [body])]


def _read_call(call: object, tools: Tools) -> ToolCall:
    if not isinstance(call, dict):
        raise ValueError("a call is an object")
    keys = [key for key in ("arguments", "parameters") if key in call]
    if not keys and call.keys() - {"name", "type", "id"}:
        raise ValueError("the arguments are not under a key that we know")
    return call_from_json(call.get("name"), call[keys[0]] if keys else None, tools.get(str(call.get("name")), {}))

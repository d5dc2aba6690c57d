"""Turns the tools of a request, of every type that clients send, into the plain functions that a model is shown."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, model_validator

from deployments.api.body import as_object, validate
from deployments.api.options import Returned
from deployments.api.wire import Json
from deployments.protocol.errors import InvalidRequest

Listed = Iterable[tuple[str, Json]]  # each tool, after its path within the body

# The starts of the types of tools that the provider would run. This server runs none, so the model is not shown them.
HOSTED_TYPES = (
    *("web_search", "web_fetch", "file_search", "tool_search", "code_interpreter", "code_execution"),
    *("image_generation", "mcp", "programmatic_tool_calling", "clock", "advisor"),
)
# These concern the provider's caching and tool search. All tools are shown from the start here.
UNSHOWN_KEYS = frozenset({"type", "cache_control", "defer_loading", "allowed_callers"})
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Function(Returned):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Namespace(Returned):
    name: str = Field(min_length=1)
    description: str = ""
    tools: list[dict[str, Any]]


class InputFormat(Returned):
    syntax: str = ""
    definition: str = ""

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, data: Any) -> Any:
        return data.get("grammar", data) if isinstance(data, dict) else data


class CustomTool(Returned):
    """A tool whose input is free text. The model writes that text as the one argument of a function."""

    name: str = Field(min_length=1)
    description: str = ""
    format: InputFormat = InputFormat()

    def to_function(self) -> Json:
        description = self.description
        if self.format.definition:
            description += f"\n\nThe `input` must fit this {self.format.syntax} grammar:\n{self.format.definition}"
        return {"name": self.name, "description": description.strip(), "parameters": FREE_TEXT}


class AllowedTools(Returned):
    mode: Literal["auto", "required"] = "auto"
    tools: list[dict[str, Any]]


class Named(Returned):
    name: str
    namespace: str | None = None


@dataclass(frozen=True)
class Tool:
    """A tool as the caller knows it."""

    name: str
    namespace: str | None = None
    kind: Literal["function", "custom", "tool_search"] = "function"


@dataclass(frozen=True)
class Offer:
    """What the model is shown, and what it must do."""

    functions: list[Json]
    choice: Literal["none", "auto", "required"]
    forced: str | None = None


class Toolbox:
    """Maps between the caller's tools and the names under which the model sees them.

    A tool in a namespace keeps its own name, which is the one that prompts use, unless another tool has the same.
    """

    def __init__(self, listed: Listed, loaded: Listed = ()) -> None:
        """`loaded` are tools that were added during the conversation. They may repeat earlier ones."""
        found = [each for path, tool in listed for each in _read(tool, path)]
        functions = dict(found)
        repeated = len(functions) < len(found)
        functions.update(each for path, tool in loaded for each in _read(tool, path))
        uses = Counter(tool.name for tool in functions)
        self._tools: dict[str, Tool] = {}
        self._functions: dict[str, Json] = {}
        for tool, function in functions.items():
            name = f"{tool.namespace}__{tool.name}" if tool.namespace and uses[tool.name] > 1 else tool.name
            self._tools[name] = tool
            self._functions[name] = {"type": "function", "function": function | {"name": name}}
        if repeated or len(self._tools) < len(functions):
            raise InvalidRequest("`tools`: two tools have the same name.", "tools")
        self._names = {(tool.namespace, tool.name): name for name, tool in self._tools.items()}

    def called(self, shown_name: str) -> Tool:
        """A model that is not held to a grammar may also call a tool that it was not offered."""
        return self._tools.get(shown_name) or Tool(shown_name)

    def shown_name(self, name: str, namespace: str | None) -> str:
        return self._names.get((namespace, name), name)

    def offer(self, choice: str | Json) -> Offer:
        functions = list(self._functions.values())
        if choice in ("none", "auto"):
            return Offer(functions, "none" if choice == "none" else "auto")
        if choice in ("required", "any"):
            return _required(functions)
        if isinstance(choice, str):  # TGI's way to name a tool
            choice = {"name": choice}
        if choice.get("type") == "allowed_tools":
            allowed = validate(AllowedTools, choice.get("allowed_tools", choice), "tool_choice")
            names = {self._chosen(tool) for tool in allowed.tools if not is_hosted(tool)}
            functions = [function for name, function in self._functions.items() if name in names]
            return _required(functions) if allowed.mode == "required" else Offer(functions, "auto")
        if is_hosted(choice):
            message = f"`tool_choice` forces '{choice['type'][:40]}', a hosted tool, and this server runs none."
            raise InvalidRequest(message, "tool_choice")
        return Offer(functions, "required", self._chosen(choice))

    def _chosen(self, choice: Json) -> str:
        named = validate(Named, choice.get("function") or choice.get("custom") or choice, "tool_choice")
        name = self.shown_name(named.name, named.namespace)
        if name not in self._functions:
            raise InvalidRequest(f"`tool_choice` names '{name[:200]}', which is not in `tools`.", "tool_choice")
        return name


def numbered(tools: list[Json], path: str) -> Listed:
    return ((f"{path}.{index}", tool) for index, tool in enumerate(tools))


def is_hosted(tool: Json) -> bool:
    return isinstance(kind := tool.get("type"), str) and kind.startswith(HOSTED_TYPES)


def parse_arguments(arguments: str) -> Json:
    """For replies that hold them as an object. A number too large for a float becomes a string."""
    return json.loads(arguments, parse_float=lambda text: float(text) if math.isfinite(float(text)) else text)


def custom_input(arguments: str) -> str:
    """The text of a call to a custom tool. If the model wrote other arguments, the tool gets those as JSON."""
    text = json.loads(arguments).get("input")
    return text if isinstance(text, str) else arguments


def _required(functions: list[Json]) -> Offer:
    if not functions:
        message = "`tool_choice` requires a call, but there are no `tools` that the model can call."
        raise InvalidRequest(message, "tool_choice")
    return Offer(functions, "required")


def _read(tool: Json, path: str, namespace: str | None = None) -> Iterator[tuple[Tool, Json]]:
    kind = tool.get("type")
    if kind in (None, "function"):
        function = as_object(tool.get("function") or tool, f"{path}.function")
        name = validate(Function, function, f"{path}.function").name
        # The template prints the caller's own keys in the caller's order, as it would under transformers.
        shown = {key: value for key, value in function.items() if value is not None and key not in UNSHOWN_KEYS}
        yield Tool(name, namespace), shown
    elif kind == "custom":
        custom = validate(CustomTool, tool.get("custom") or tool, path)
        yield Tool(custom.name, namespace, "custom"), custom.to_function()
    elif kind == "namespace" and namespace is None:
        yield from _read_namespace(validate(Namespace, tool, path), path)
    elif kind == "tool_search" and tool.get("execution") == "client":
        search = validate(Function, tool | {"name": kind}, path)
        yield Tool(search.name, kind="tool_search"), search.model_dump(exclude_none=True)
    elif not is_hosted(tool):
        message = f"`{path}`: a tool of type '{str(kind)[:40]}' is not supported. Describe it as a function."
        raise InvalidRequest(message, path)


def _read_namespace(namespace: Namespace, path: str) -> list[tuple[Tool, Json]]:
    listed = numbered(namespace.tools, f"{path}.tools")
    members = [each for place, tool in listed for each in _read(tool, place, namespace.name)]
    if members and namespace.description:  # shown once, with the first of its tools
        first = members[0][1]
        about = f"Namespace {namespace.name} ({', '.join(tool.name for tool, _ in members)}): {namespace.description}"
        first["description"] = f"{first.get('description', '')}\n\n{about}".strip()
    return members

"""gpt-oss: a call is a message to `functions.NAME` whose content is JSON. OpenAI calls this format Harmony."""

import regex

from deployments.protocol import ToolCall
from deployments.text.calls.arguments import call_from_json
from deployments.text.calls.base import JSON, NAME, CallFormat, Tools, pattern

RECIPIENT = " to=functions."


class HarmonyFormat(CallFormat):
    name = "harmony"
    initials = "< "
    parallel = False  # a call ends the turn

    def __init__(self, sample: str) -> None:
        # The model names the recipient after the channel, and the template before it. ThinkingSplitter has put a
        # newline between messages.
        self.call = pattern(
            rf"(?:<\|channel\|>\w++|(?<=\A|\n)) to=functions\.(?P<name>{NAME})"
            rf"(?:[ \w]|<\|channel\|>|<\|constrain\|>){{0,40}}+<\|message\|>\s*{JSON}"
        )
        self.trailer = pattern(r"<\|call\|>")
        self.lead = "<|channel|>commentary" + RECIPIENT
        self.between = "<|end|><|start|>assistant" + self.lead

    @property
    def trigger(self) -> str:
        return RECIPIENT

    def parse(self, match: regex.Match[str], tools: Tools) -> list[ToolCall]:
        return [call_from_json(match["name"], match["json"], tools.get(match["name"], {}))]

    def frame(self, name: str) -> tuple[str, str]:
        return f"{name} <|constrain|>json<|message|>", ""

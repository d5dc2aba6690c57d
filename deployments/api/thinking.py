"""The switches with which clients ask for thinking, and the template variables that they set."""

from typing import Any, ClassVar, Literal

from deployments.api.options import BodyModel
from deployments.protocol.parameters import Count

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


class Reasoning(BodyModel):
    """OpenAI's switch."""

    ignored_keys: ClassVar = frozenset({"summary", "generate_summary"})  # the thinking is given in full
    # Every turn's thinking is passed to the chat template, which decides what to keep.
    ignored_values: ClassVar = {"context": ("auto", "all_turns"), "mode": ("standard",)}

    effort: Effort | None = None


class Thinking(BodyModel):
    """Anthropic's switch, which LiteLLM and DeepSeek's clients also send with a chat."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None  # required by the clients, but only `max_tokens` bounds the thinking here
    display: Literal["summarized", "omitted"] = "summarized"

    @property
    def enabled(self) -> bool:
        return self.type != "disabled"


def thinking_variables(effort: Effort | None, enabled: bool | None = None) -> dict[str, Any]:
    """None leaves a variable unset. Unless `enabled` says otherwise, any effort but `none` turns thinking on."""
    if enabled is None and effort is not None:
        enabled = effort != "none"
    return {"enable_thinking": enabled, "reasoning_effort": effort}

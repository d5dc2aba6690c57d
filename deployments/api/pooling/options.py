"""What the bodies of all these routes share: lists of inputs, truncation and prompts."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from deployments.api import limits
from deployments.api.call import Call
from deployments.api.options import BodyModel
from deployments.protocol import PoolingRequest, Truncation
from deployments.protocol.errors import InvalidRequest
from deployments.protocol.parameters import LARGEST, NUMERIC
from deployments.protocol.pooling import Input, PoolingTask

Side = Annotated[Literal["left", "right"], BeforeValidator(lambda side: side.lower() if type(side) is str else side)]
Inputs = dict[str, Input]  # by the field that each stands in


class PoolingOptions(BodyModel):
    model: str | None = Field(None, description="The name or the Hub id of a model. A name in the path wins.")
    truncate: bool | None = Field(None, description="Cut a text that is too long. Unset: the model's `auto_truncate`.")
    truncation: bool | None = Field(None, description="The same as `truncate`.")
    truncation_direction: Side | None = Field(None, description="Which end to cut.")
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, le=LARGEST), NUMERIC] | None = Field(
        None, description="Cut each text to this many tokens, or with -1 to the model's length."
    )
    prompt_name: str | None = Field(None, description="One of the checkpoint's prompts, such as `query`.")

    @model_validator(mode="after")
    def _check_agreement(self) -> Self:
        if self.truncate_prompt_tokens == 0:
            raise ValueError("`truncate_prompt_tokens` must be above 0, or -1")
        if {True, False} <= {self.truncate, self.truncation, self.length_asked and True}:
            raise ValueError("One option asks for truncation, and another forbids it")
        return self

    @property
    def length_asked(self) -> int | None:
        """A stated length asks for truncation too."""
        return self.truncate_prompt_tokens

    def to_truncation(self, call: Call) -> Truncation | None:
        stated = next((each for each in (self.truncate, self.truncation) if each is not None), None)
        if self.length_asked or (call.settings.models[call.model].auto_truncate if stated is None else stated):
            return Truncation(self.truncation_direction, None if self.length_asked == -1 else self.length_asked)
        return None

    def to_request(self, call: Call, task: PoolingTask, inputs: Inputs, **more: Any) -> PoolingRequest:
        more = {"truncation": self.to_truncation(call), "prompt_name": self.prompt_name} | more
        return PoolingRequest(task, list(inputs.values()), list(inputs), **more)


def read_list(call: Call, items: Any, param: str, read: Callable[[Any, str], Input]) -> Inputs:
    """`read` is given each item and its field. Pydantic would try every branch of a union on each of them."""
    if not isinstance(items, list):
        raise InvalidRequest(f"`{param}` must be a list.", param)
    if not items:
        raise InvalidRequest(f"`{param}` is empty.", param)
    limits.check(call.settings.limits, "texts", len(items), "texts", param)
    return {f"{param}.{row}": read(item, f"{param}.{row}") for row, item in enumerate(items)}


def read_one_or_list(call: Call, given: Any, param: str, read: Callable[[Any, str], Input]) -> Inputs:
    return read_list(call, given, param, read) if isinstance(given, list) else {param: read(given, param)}


def read_text(item: Any, field: str) -> str:
    if not isinstance(item, str):
        raise InvalidRequest(f"`{field}` must be a string.", field)
    return item

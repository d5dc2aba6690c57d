"""What the bodies of all dialects share: the generation parameters, under each of their spellings."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from deployments.protocol.parameters import Count, Parameters, Positive, Stops


class Shape(BaseModel):
    """A part of a body. Null means unset, and an unknown key is an error, since it may be meant to change the reply."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    harmless: ClassVar[frozenset[str]] = frozenset()  # keys that cannot change the reply
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}  # keys that we do not honour, and the values that ask nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            key: value
            for key, value in data.items()
            if value is not None and key not in cls.harmless and value not in cls.neutral.get(key, ())
        }


class Options(Shape, Parameters):
    model: str | None = Field(None, description="A name or a Hub id. A name in the path wins.")
    stream: bool = False
    n: Positive = Field(1, description="How many choices to make for each prompt.")
    max_tokens: Count | None = Field(None, description="The same as `max_new_tokens`.")
    min_tokens: Count | None = Field(None, description="The same as `min_new_tokens`.")
    stop_sequences: Stops | None = Field(None, description="The same as `stop`.")

    # Another spelling, and the parameter that it stands for. Of two that are both given, the later one wins.
    spellings: ClassVar[dict[str, str]] = {
        "max_tokens": "max_new_tokens",
        "min_tokens": "min_new_tokens",
        "stop_sequences": "stop",
    }

    def to_parameters(self) -> Parameters:
        names = self.spellings | {name: name for name in Parameters.model_fields}
        given = self.model_fields_set
        values = {name: getattr(self, spelling) for spelling, name in names.items() if spelling in given}
        if self.stop_sequences and not self.stop:  # some clients send both, one of them empty
            values["stop"] = self.stop_sequences
        return Parameters(**values)

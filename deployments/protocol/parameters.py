"""Generation parameters under their internal names, as given in a request or in a model's `defaults`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


def _listed(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


# A number may come as a string, but pydantic would also read `true` as 1.
NUMERIC = BeforeValidator(_not_boolean)
LARGEST = 2**31 - 1  # fits any integer tensor

Count = Annotated[int, Field(ge=0, le=LARGEST), NUMERIC]
Positive = Annotated[int, Field(ge=1, le=LARGEST), NUMERIC]
TokenId = Count
TokenIds = Annotated[tuple[TokenId, ...], Field(min_length=1)]
Probability = Annotated[float, Field(ge=0, le=1), NUMERIC]
Cutoff = Annotated[float, Field(ge=0, lt=1), NUMERIC]
Factor = Annotated[float, Field(ge=0.001, le=1000), NUMERIC]  # beyond these, logits can overflow
NgramSize = Annotated[int, Field(ge=0, le=128), NUMERIC]  # transformers copies the prompt this many times
Penalty = Annotated[float, Field(ge=-2, le=2), NUMERIC]
Stop = Annotated[str, Field(min_length=1)]
Stops = Annotated[tuple[Stop, ...], BeforeValidator(_listed, json_schema_input_type=Stop | list[Stop])]


class Parameters(BaseModel):
    """None means unset.

    A parameter takes its value from the first of these that sets it: the request, the model's `defaults`,
    generation_config.json, the route's default.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_new_tokens: Count | None = None
    min_new_tokens: Count | None = None
    stop: Stops | None = None
    ignore_eos: bool | None = None

    do_sample: bool | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), NUMERIC] | None = None
    temperature: Annotated[float, Field(ge=0, le=1000), NUMERIC] | None = None
    top_k: Count | None = None  # 0 turns it off
    top_p: Probability | None = None
    min_p: Probability | None = None
    typical_p: Annotated[float, Field(gt=0, le=1), NUMERIC] | None = None

    repetition_penalty: Factor | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100), NUMERIC]] | None = None

    # The other arguments of transformers' `generate` that are safe to take from a caller.
    max_length: Positive | None = None
    min_length: Count | None = None
    epsilon_cutoff: Cutoff | None = None
    eta_cutoff: Cutoff | None = None
    no_repeat_ngram_size: NgramSize | None = None
    encoder_no_repeat_ngram_size: NgramSize | None = None
    encoder_repetition_penalty: Factor | None = None
    bad_words_ids: tuple[TokenIds, ...] | None = None
    suppress_tokens: tuple[TokenId, ...] | None = None
    begin_suppress_tokens: tuple[TokenId, ...] | None = None
    eos_token_id: TokenId | TokenIds | None = None
    forced_bos_token_id: TokenId | None = None
    forced_eos_token_id: TokenId | TokenIds | None = None
    num_beams: Positive | None = None
    length_penalty: Annotated[float, Field(ge=-8, le=8), NUMERIC] | None = None
    early_stopping: bool | Literal["never"] | None = None

    @model_validator(mode="after")
    def _check_forced_tokens(self) -> Self:
        """A token that is both forced and suppressed would leave nothing to choose."""
        suppressed = {*(self.suppress_tokens or ()), *(self.begin_suppress_tokens or ())}
        for name in ("forced_bos_token_id", "forced_eos_token_id"):
            forced = getattr(self, name)
            if both := suppressed.intersection(forced if isinstance(forced, tuple) else (forced,)):
                raise ValueError(f"`{name}` forces token {min(both)}, which is also suppressed")
        return self


def token_ids(value: Any) -> list[int]:
    """The ids in None, an id, or any nesting of them."""
    if value is None or isinstance(value, int):
        return [] if value is None else [value]
    return [token for each in value for token in token_ids(each)]

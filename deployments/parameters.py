"""Generation parameters under their one internal spelling, as a request or a model's `defaults` states them."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

TokenId = Annotated[int, Field(ge=0)]


class Parameters(BaseModel):
    """None means unset: the next of request, `defaults`, generation_config.json and the route decides."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_new_tokens: int | None = Field(None, ge=0)
    min_new_tokens: int | None = Field(None, ge=0)
    stop: tuple[Annotated[str, Field(min_length=1)], ...] | None = None
    ignore_eos: bool | None = None

    do_sample: bool | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=0)  # 0 turns it off
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    typical_p: float | None = Field(None, gt=0, le=1)

    repetition_penalty: float | None = Field(None, gt=0)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = None

    # The other arguments of transformers' `generate` that are safe to take from a caller.
    max_length: int | None = Field(None, ge=1)
    min_length: int | None = Field(None, ge=0)
    epsilon_cutoff: float | None = Field(None, ge=0, lt=1)
    eta_cutoff: float | None = Field(None, ge=0, lt=1)
    no_repeat_ngram_size: int | None = Field(None, ge=0)
    encoder_no_repeat_ngram_size: int | None = Field(None, ge=0)
    encoder_repetition_penalty: float | None = Field(None, gt=0)
    bad_words_ids: tuple[Annotated[tuple[TokenId, ...], Field(min_length=1)], ...] | None = None
    suppress_tokens: tuple[TokenId, ...] | None = None
    begin_suppress_tokens: tuple[TokenId, ...] | None = None
    eos_token_id: TokenId | tuple[TokenId, ...] | None = None
    forced_bos_token_id: TokenId | None = None
    forced_eos_token_id: TokenId | tuple[TokenId, ...] | None = None
    num_beams: int | None = Field(None, ge=1)
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None

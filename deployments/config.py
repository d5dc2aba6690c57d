"""The settings under `args` in a Serve config."""

import re
from difflib import get_close_matches
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from deployments.parameters import Parameters

Family = Literal["seq2seq", "causal", "vision", "handler"]
ToolFormat = Literal["auto", "json", "xml", "llama3", "deepseek"]
MEGABYTE = 2**20


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _suggest_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                nearest = get_close_matches(str(key), list(cls.model_fields), n=1, cutoff=0)
                raise ValueError(f"unknown key '{key}'; did you mean '{nearest[0]}'?")
        return data


class Limits(Section):
    body_bytes: int = Field(64 * MEGABYTE, gt=0)
    json_depth: int = Field(64, gt=0)
    messages: int = Field(2048, gt=0)
    prompts: int = Field(256, gt=0)
    n: int = Field(32, gt=0)
    stops: int = Field(32, gt=0)
    stop_characters: int = Field(1024, gt=0)
    logprobs: int = Field(20, ge=0)
    schema_bytes: int = Field(MEGABYTE // 4, gt=0)
    new_tokens: int = Field(32768, gt=0)
    images: int = Field(32, gt=0)
    pixels: int = Field(120_000_000, gt=0)
    video_seconds: float = Field(600, gt=0)
    video_frames: int = Field(256, gt=0)
    download_bytes: int = Field(64 * MEGABYTE, gt=0)
    download_seconds: float = Field(20, gt=0)
    wait_seconds: float = Field(600, gt=0)
    request_seconds: float = Field(1800, gt=0)


class Compat(Section):
    reply: Literal["list", "object", "choices"] = "list"
    strip: bool = False
    wrap_in_chat: bool | None = None  # unset: true for the vision family
    truncate: int | None = Field(None, gt=0)
    truncation_side: Literal["left", "right"] = "left"
    cached_replies: int = Field(1024, ge=0)  # for `reply: choices`


class ModelSettings(Section):
    family: Family
    source: str = Field(min_length=1)
    revision: str | None = None
    tokenizer: str | None = None
    trust_remote_code: bool = False
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantize: Literal["int8"] | None = None
    processor: dict[str, Any] = {}
    task: Literal["text-generation", "summarization", "translation"] = "text-generation"
    tool_format: ToolFormat = "auto"

    gpus: float | None = Field(None, ge=0)
    cpus: float | None = Field(None, ge=0)
    threads: int | None = Field(None, gt=0)
    accelerator_type: str | None = None
    autoscaling: dict[str, Any] = {}

    max_batch: int = Field(32, gt=0)
    max_queue: int = Field(256, ge=0)
    max_context: int | None = Field(None, gt=1)
    step_tokens: int | None = Field(None, gt=0)  # unset: 256 on the CPU, 4096 on a GPU
    page_size: int | None = Field(None, gt=0)  # unset: 16 on the CPU, 256 on a GPU
    cache_mb: float | None = Field(None, gt=0)  # the key/value pool
    media_cache_mb: float = Field(256, ge=0)
    compile: bool = True

    defaults: Parameters = Parameters()
    compat: Compat = Compat()


class ImageSettings(Section):
    autoscaling: dict[str, Any] = {}
    cpus: float | None = Field(None, ge=0)
    fetch_urls: bool = True
    allowed_hosts: tuple[str, ...] = ()
    cache_mb: float = Field(256, ge=0)


class IngressSettings(Section):
    autoscaling: dict[str, Any] = {}
    cors_origins: tuple[str, ...] = ()


class Settings(Section):
    models: dict[str, ModelSettings] = Field(min_length=1)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    default_model: str | None = None
    ingress: IngressSettings = IngressSettings()
    images: ImageSettings = ImageSettings()
    limits: Limits = Limits()

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in self.models:
            if not re.fullmatch(r"[A-Za-z0-9._-]+", name):
                raise ValueError(f"models: the name '{name}' may hold only letters, digits, '.', '_' and '-'")
            if name in ("ingress", "images"):
                raise ValueError(f"models: the name '{name}' is reserved")
        if self.default_model is not None and self.default_model not in self.models:
            raise ValueError(f"default_model: '{self.default_model}' is not one of {', '.join(self.models)}")
        return self

    @property
    def default(self) -> str:
        return self.default_model or next(iter(self.models))

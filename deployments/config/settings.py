"""The settings under `args` in a Serve config."""

import json
import re
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from deployments.config.sources import split_source
from deployments.families import FAMILIES, Family
from deployments.protocol.parameters import Parameters

if TYPE_CHECKING:
    FamilyName = str
else:
    FamilyName = Literal[tuple(FAMILIES)]
ToolFormat = Literal[
    "auto", "json", "xml", "llama3", "deepseek", "invoke", "mistral", "gemma4", "glm", "kimi", "harmony"
]
MEGABYTE = 2**20


class ConfigError(ValueError):
    """The settings cannot be used. The message has one line for each key at fault."""


def _as_written(data: Any, model: type[BaseModel]) -> Any:
    """Refuses unknown keys, and treats a key with an empty (null) value as unset."""
    if not isinstance(data, dict):
        return data
    for key, value in data.items():
        field = model.model_fields.get(key)
        if field is None:
            nearest = get_close_matches(str(key), list(model.model_fields), n=1, cutoff=0)
            raise ValueError(f"unknown key '{key}'; did you mean '{nearest[0]}'?")
        # YAML reads yes, no, on and off as booleans, which pydantic would take for 1 and 0.
        if isinstance(value, bool) and field.annotation in (int, float, int | None, float | None):
            raise ValueError(f"'{key}' must be a number, not {str(value).lower()}")
    return {key: value for key, value in data.items() if value is not None}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _whole_number_as_text(value: Any) -> Any:
    """Converts an integer to text. A float is not converted, since its spelling is lost: YAML reads 1.10 as 1.1."""
    return str(value) if type(value) is int else value


def _locate(source: str) -> str:
    """A local path becomes absolute, since a replica may run in another directory. A Hub id stays as it is."""
    try:
        path = Path(source).expanduser()
    except RuntimeError:
        raise ValueError(f"there is no home folder for '{source}'") from None
    is_local = source.startswith(("~", ".")) or Path(split_source(source)[0]).is_dir()
    return str(path.absolute()) if is_local else source


def is_template(setting: str) -> bool:
    """Whether a `chat_template` is the template itself, and not the path of its file."""
    return "{{" in setting or "{%" in setting


def _locate_template(setting: str) -> str:
    return setting if is_template(setting) else _locate(setting if setting.startswith(("~", "/")) else f"./{setting}")


def _named_sources(adapters: Any) -> Any:
    if not isinstance(adapters, dict):
        raise ValueError(f"expected a name for each adapter, as in {{legal: ./legal}}, got {adapters!r}")
    for name, source in adapters.items():
        if source is None or isinstance(source, dict | list):
            problem = "has no source" if source is None else "takes nothing but one source"
            raise ValueError(f"'{name}' {problem}; write `{name}: FOLDER` or `{name}: HUB_ID`")
    return adapters


def _check_name(key: str, name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9._-]+", name):
        raise ValueError(
            f"{key}: the name '{name}' may hold only letters, digits, '.', '_' and '-'; "
            "a model also answers to the Hub id in its `source`"
        )
    if name in ("ingress", "images", ".", ".."):
        raise ValueError(f"{key}: the name '{name}' is reserved")


def _unquote(value: Any) -> Any:
    """Converts quoted numbers and booleans, such as "512", in free-form settings that have no declared type."""
    if isinstance(value, dict):
        return {key: _unquote(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unquote(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?", value):
        return json.loads(value)
    return value


Name = Annotated[str, BeforeValidator(_whole_number_as_text)]
Source = Annotated[str, Field(min_length=1), AfterValidator(_locate)]
Strings = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        return _as_written(data, cls)


class Autoscaling(Section):
    """The fields of Serve's `autoscaling_config`.

    What is unset here is decided in planning/plan.py, or else by Serve.
    """

    min_replicas: int | None = Field(default=None, ge=0)
    initial_replicas: int | None = Field(default=None, ge=0)
    max_replicas: int | None = Field(default=None, gt=0)
    target_ongoing_requests: float | None = Field(default=None, gt=0)
    upscale_delay_s: float | None = Field(default=None, ge=0)
    downscale_delay_s: float | None = Field(default=None, ge=0)
    downscale_to_zero_delay_s: float | None = Field(default=None, ge=0)
    upscaling_factor: float | None = Field(default=None, gt=0)
    downscaling_factor: float | None = Field(default=None, gt=0)
    look_back_period_s: float | None = Field(default=None, gt=0)
    metrics_interval_s: float | None = Field(default=None, gt=0)
    aggregation_function: Literal["mean", "max", "min"] | None = None
    policy: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        fewest = 1 if self.min_replicas is None else self.min_replicas
        if self.initial_replicas is not None and self.initial_replicas < fewest:
            raise ValueError(f"initial_replicas ({self.initial_replicas}) is below min_replicas ({fewest})")
        if self.max_replicas is not None and self.max_replicas < self.at_least:
            key = "min_replicas" if self.at_least == fewest else "initial_replicas"
            raise ValueError(f"{key} ({self.at_least}) is above max_replicas ({self.max_replicas})")
        return self

    @property
    def at_least(self) -> int:
        """The number of replicas that the cluster must have room for."""
        return max(1, self.min_replicas or 0, self.initial_replicas or 0)


class Limits(Section):
    body_bytes: int = Field(default=64 * MEGABYTE, gt=0)
    json_depth: int = Field(default=64, gt=0)
    json_items: int = Field(default=4_000_000, gt=0)
    messages: int = Field(default=2048, gt=0)
    prompts: int = Field(default=256, gt=0)
    texts: int = Field(default=2048, gt=0)
    n: int = Field(default=32, gt=0)
    beams: int = Field(default=16, gt=0)
    listed_tokens: int = Field(default=4096, gt=0)
    stops: int = Field(default=32, gt=0)
    stop_characters: int = Field(default=1024, gt=0)
    logprobs: int = Field(default=20, ge=0)
    schema_bytes: int = Field(default=MEGABYTE // 4, gt=0)
    new_tokens: int = Field(default=32768, gt=0)
    tokenize_characters: int = Field(default=MEGABYTE, gt=0)
    images: int = Field(default=32, gt=0)
    pixels: int = Field(default=120_000_000, gt=0)
    video_seconds: float = Field(default=600, gt=0)
    video_frames: int = Field(default=256, gt=0)
    media_bytes: int = Field(default=2048 * MEGABYTE, gt=0)
    download_bytes: int = Field(default=64 * MEGABYTE, gt=0)
    download_seconds: float = Field(default=20, gt=0)
    wait_seconds: float = Field(default=600, gt=0)
    request_seconds: float = Field(default=1800, gt=0)


class Compat(Section):
    reply: Literal["list", "object", "choices"] = "list"
    strip: bool = False
    wrap_in_chat: bool | None = None  # unset: true for the vision family
    truncate: int | None = Field(default=None, gt=0)
    truncation_side: Literal["left", "right"] = "left"
    cached_replies: int = Field(default=1024, ge=0)  # for `reply: choices`


class Draft(Section):
    draft: Source  # a smaller model with the same tokenizer


class ModelSettings(Section):
    family: FamilyName
    source: Source
    revision: Name | None = None
    adapters: Annotated[dict[Name, Source], BeforeValidator(_named_sources)] = {}
    tokenizer: Source | None = None
    trust_remote_code: bool = False
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantize: Literal["int8"] | None = None
    processor: Annotated[dict[str, Any], AfterValidator(_unquote)] = {}
    task: Literal["text-generation", "summarization", "translation"] = "text-generation"
    chat_template: Annotated[str, Field(min_length=1), AfterValidator(_locate_template)] | None = None
    tool_format: ToolFormat = "auto"

    gpus: float | None = Field(default=None, ge=0)
    cpus: float | None = Field(default=None, ge=0)
    threads: int | None = Field(default=None, gt=0)
    accelerator_type: str | None = None
    tensor_parallel: int = Field(default=1, gt=0)  # the ranks of one replica
    autoscaling: Autoscaling = Autoscaling()

    max_batch: int = Field(default=32, gt=0)
    max_queue: int = Field(default=256, ge=0)
    max_context: int | None = Field(default=None, gt=1)
    step_tokens: int | None = Field(default=None, gt=0)  # unset: by the family and the device
    page_size: int | None = Field(default=None, gt=0)  # unset: 16
    cache_mb: float | None = Field(default=None, gt=0)  # the size of the KV cache
    media_cache_mb: float = Field(default=256, ge=0)
    adapter_cache_mb: float = Field(default=1024, gt=0)
    compile: bool = True
    speculation: Literal["auto", "off"] | Draft = "auto"
    at_most_once: bool = False  # a handler's call that has begun is not run again when its replica is lost
    auto_truncate: bool = False  # a pooling model cuts a text that is too long, unless the request says otherwise

    defaults: Parameters = Parameters()
    compat: Compat = Compat()

    @field_validator("defaults", mode="before")
    @classmethod
    def _read_defaults(cls, data: Any) -> Any:
        data = _as_written(data, Parameters)
        return data | {"stop": _listed(data["stop"])} if isinstance(data, dict) and "stop" in data else data

    @field_validator("speculation", mode="before")
    @classmethod
    def _read_speculation(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return Draft.model_validate(value)  # or its error would come with one for each other form
        if value is False:  # YAML reads a bare off as false
            return "off"
        if not (isinstance(value, Draft) or value in ("auto", "off")):
            raise ValueError(f"expected auto, off or {{draft: SOURCE}}, got {value!r}")
        return value

    @field_validator("gpus")
    @classmethod
    def _check_gpus(cls, gpus: float | None) -> float | None:
        if gpus and (gpus < 0.01 or (gpus > 1 and gpus % 1)):
            raise ValueError(f"{gpus:g} is neither a share of one GPU, from 0.01 to 1, nor a whole number of them")
        return gpus

    @model_validator(mode="after")
    def _check_family(self) -> Self:
        self.traits.check_settings(self)
        if self.draft and self.max_batch == 1:
            raise ValueError("drafts take the free places in the batch, so `speculation` needs a `max_batch` above 1")
        return self

    @model_validator(mode="after")
    def _check_ranks(self) -> Self:
        if (ranks := self.tensor_parallel) == 1:
            return self
        if self.gpus not in (None, 0, ranks):
            raise ValueError(
                f"with `tensor_parallel: {ranks}` each rank takes one whole GPU, so `gpus` may be {ranks}, "
                f"or 0 for the CPU, but not {self.gpus:g}"
            )
        if (self.defaults.num_beams or 1) > 1:
            raise ValueError("beam search (`defaults.num_beams`) does not work with `tensor_parallel`")
        return self

    @property
    def draft(self) -> str | None:
        """The source of the draft model, if there is one."""
        return self.speculation.draft if isinstance(self.speculation, Draft) else None

    @property
    def traits(self) -> type[Family]:
        """The class of this model's family. Ask it what the model accepts and can do, rather than compare names."""
        return FAMILIES[self.family]

    def first_set_beyond(self, keys: Collection[str]) -> str | None:
        """The first of the other keys that does not have its default value."""
        fields = type(self).model_fields
        return next((key for key in fields if key not in keys and getattr(self, key) != fields[key].default), None)

    @property
    def capacity(self) -> int:
        """The requests that one replica holds, running and waiting."""
        return self.traits.concurrency(self) + self.max_queue


class ImageSettings(Section):
    autoscaling: Autoscaling = Autoscaling()
    cpus: float | None = Field(default=None, ge=0)
    fetch_urls: bool = True
    allowed_hosts: Strings = ()
    cache_mb: float = Field(default=256, ge=0)

    @field_validator("allowed_hosts")
    @classmethod
    def _check_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        for host in hosts:
            if not host or re.search(r"[/*,\s]", host):
                raise ValueError(f"'{host}' would match nothing; each entry is one host, or host:port")
        return hosts


class IngressSettings(Section):
    autoscaling: Autoscaling = Autoscaling()
    cors_origins: Strings = ()


class Settings(Section):
    models: dict[Name, ModelSettings] = Field(min_length=1)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    default_model: Name | None = None
    ingress: IngressSettings = IngressSettings()
    images: ImageSettings = ImageSettings()
    limits: Limits = Limits()
    release: Name | None = None  # any text; Serve runs the builder, which looks at the files, only when `args` changes

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        taken = dict.fromkeys(self.models, "a model")
        for name, model in self.models.items():
            _check_name("models", name)
            for adapter in model.adapters:
                _check_name(key := f"models.{name}.adapters", adapter)
                if adapter in taken:
                    raise ValueError(f"{key}: '{adapter}' is already the name of {taken[adapter]}")
                taken[adapter] = f"an adapter of '{name}'"
        if self.default_model is not None and self.default_model not in taken:
            raise ValueError(f"default_model: '{self.default_model}' is not one of {', '.join(self.sources)}")
        return self

    @property
    def sources(self) -> dict[str, str]:
        """Every name that a request may ask for, with its source. Each model is followed by its adapters."""
        return {
            name: source
            for model, settings in self.models.items()
            for name, source in ((model, settings.source), *settings.adapters.items())
        }

    def model_of(self, name: str) -> str | None:
        """The model that answers to this name, which is its own or that of one of its adapters."""
        return next((each for each, model in self.models.items() if name == each or name in model.adapters), None)

    @property
    def default(self) -> str:
        """The name of a model or an adapter."""
        return self.default_model or next(iter(self.models))


def parse_settings(args: Any) -> Settings:
    try:
        return Settings.model_validate(args)
    except ValidationError as error:
        raise ConfigError("\n".join(map(_explain, error.errors()))) from None


def _explain(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    if problem["type"] == "value_error":
        cause = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        cause = "this key is required"
    elif problem["type"] in ("model_type", "dict_type"):
        cause = f"expected keys with values, got {problem['input']!r}"
    elif problem["type"] == "string_type" and not isinstance(problem["input"], dict | list):
        cause = f"YAML reads this as {problem['input']!r}, not as text; put it in quotes"
    else:
        cause = f"{problem['msg']}, got {problem['input']!r}"
    return f"{key}: {cause}" if key else cause

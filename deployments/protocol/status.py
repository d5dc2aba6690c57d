"""What a model reports about itself."""

from dataclasses import dataclass, field
from typing import Literal

from deployments.protocol.parameters import Parameters
from deployments.protocol.pooling import ClassifierInfo

State = Literal["asleep", "loading", "ready", "failed"]
FastPath = Literal[
    "cpu_kernels",
    "compiled_step",
    "flash_attention",
    "triton_attention",
    "triton_experts",
    "triton_sampler",
    "triton_adapters",
    "fused_layers",
    "cuda_graphs",
    "adapter_graphs",
    "overlap",
    "packed_texts",
]


@dataclass(frozen=True)
class RankInfo:
    """One process of a tensor-parallel replica. Its sizes are in bytes, and 0 until it has loaded."""

    pid: int
    memory: int  # resident in the host's memory
    gpu_memory: int
    weights: int = 0  # of its part of the model
    pages: int = 0  # what its keys and values take when the cache is full


@dataclass(frozen=True)
class ModelInfo:
    """What is known only once a model is loaded."""

    engine: Literal["batched", "generate", "pooling", "handler"]
    compiled: Literal["pending", "ready", "off"] = "off"
    fast_paths: tuple[FastPath, ...] = ()  # those in use
    graph_sizes: tuple[int, ...] = ()  # the numbers of rows that have a CUDA graph
    device: str = "cpu"
    dtype: str | None = None
    max_context: int | None = None
    defaults: Parameters = field(default_factory=Parameters)  # what applies where no request says otherwise
    has_chat_template: bool = False
    calls_tools: bool = False
    thinks: bool = False
    dimensions: int | None = None  # of an embedding
    prompt_names: tuple[str, ...] = ()  # of the prompts in a checkpoint's sentence-transformers files
    classifier: ClassifierInfo | None = None


@dataclass(frozen=True)
class AdapterInfo:
    """An adapter in one replica. What follows `reason` is known once it is ready, and stands in for the model's own."""

    state: Literal["loading", "ready", "failed"]
    reason: str | None = None  # why it failed
    engine: Literal["batched", "generate"] = "batched"
    megabytes: float = 0.0
    defaults: Parameters = field(default_factory=Parameters)
    has_chat_template: bool = False
    calls_tools: bool = False
    thinks: bool = False


@dataclass(frozen=True)
class AdapterStatus:
    """An adapter, over all replicas of its model."""

    state: Literal["on_demand", "loading", "loaded", "failed"] = "on_demand"
    replicas: int = 0  # those that have it loaded
    reason: str | None = None  # why it failed
    commit: str | None = None  # on the Hub
    info: AdapterInfo | None = None  # from a replica that has it loaded

    @classmethod
    def of(cls, infos: list[AdapterInfo], commit: str | None = None) -> "AdapterStatus":
        """One that has failed on some replicas and is loaded on others counts as loaded, and has the reason too."""
        reason = next((info.reason for info in infos if info.state == "failed"), None)
        if loaded := [info for info in infos if info.state == "ready"]:
            return cls("loaded", len(loaded), reason, commit, loaded[0])
        if any(info.state == "loading" for info in infos):
            return cls("loading", commit=commit)
        return cls("failed" if infos else "on_demand", reason=reason, commit=commit)


@dataclass(frozen=True)
class ReleaseStatus:
    """A new version that has not wholly replaced the old one."""

    state: Literal["loading", "draining", "failed"]  # draining: the old one takes no more requests
    reason: str | None = None  # why it failed, or what it waits for


@dataclass(frozen=True)
class ModelStatus:
    state: State
    replicas: int = 0
    reason: str | None = None  # why it failed, or what it waits for
    info: ModelInfo | None = None
    commit: str | None = None  # on the Hub, of the version that answers
    release: ReleaseStatus | None = None
    images: "ModelStatus | None" = None  # that of the image pool, for a model that needs it
    adapters: dict[str, AdapterStatus] = field(default_factory=dict)


@dataclass(frozen=True)
class EngineLoad:
    """A replica's work at this moment."""

    waiting: int = 0
    running: int = 0
    pages_used: int = 0
    pages: int = 0
    media_hits: int = 0  # this and the rest count since the start
    media_misses: int = 0
    adapter_loads: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of the drafted ones

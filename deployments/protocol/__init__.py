"""What crosses processes: requests on the way in, events and results on the way out, and typed errors."""

from deployments.protocol.backend import Backend
from deployments.protocol.events import Batch, Event, Finish, FinishReason, Span, Token, ToolCall
from deployments.protocol.pooling import ClassifierInfo, PoolingRequest, PoolingResult, TokenizedText, Truncation
from deployments.protocol.requests import (
    AdapterSource,
    Chat,
    Conventions,
    Grammar,
    HandlerCall,
    Media,
    MediaKind,
    MediaSource,
    Message,
    PreparedMedia,
    Progress,
    Request,
)
from deployments.protocol.status import (
    AdapterInfo,
    AdapterStatus,
    EngineLoad,
    ModelInfo,
    ModelStatus,
    ReleaseStatus,
    State,
)

__all__ = [
    "AdapterInfo",
    "AdapterSource",
    "AdapterStatus",
    "Backend",
    "Batch",
    "Chat",
    "ClassifierInfo",
    "Conventions",
    "EngineLoad",
    "Event",
    "Finish",
    "FinishReason",
    "Grammar",
    "HandlerCall",
    "Media",
    "MediaKind",
    "MediaSource",
    "Message",
    "ModelInfo",
    "ModelStatus",
    "PoolingRequest",
    "PoolingResult",
    "PreparedMedia",
    "Progress",
    "ReleaseStatus",
    "Request",
    "Span",
    "State",
    "Token",
    "TokenizedText",
    "ToolCall",
    "Truncation",
]

"""Builds the OpenAPI document for /docs. Routes parse their own bodies, so FastAPI cannot generate it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from inspect import getdoc
from typing import Any, Literal

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from deployments.api import info
from deployments.api.anthropic import routes as anthropic
from deployments.api.anthropic.request import MessagesBody
from deployments.api.error_replies import KINDS, Dialect, dialect_of
from deployments.api.huggingface import routes as huggingface
from deployments.api.huggingface.request import GenerateOptions
from deployments.api.messages import ChatMessage
from deployments.api.names import PLACEHOLDERS
from deployments.api.openai.chat import ChatBody, chat_completions
from deployments.api.openai.completions import CompletionBody, completions
from deployments.api.openai.responses import ResponseBody, responses
from deployments.api.pooling import cohere, hub, tei
from deployments.api.pooling.openai import EmbeddingsBody, embeddings
from deployments.api.wire import Json
from deployments.config import Settings
from deployments.families.base import Interface

Route = tuple[str, str, Callable[..., Any]]
QUESTION = "What is the capital of France?"
OPENING = "one, two, three,"  # not a question: without its chat template, a chat model may reply with nothing
ASK: Json = {"messages": [{"role": "user", "content": QUESTION}]}
DOCUMENTS = ["The Seine flows north.", "Paris is the capital of France."]
GREEDY = {"temperature": 0}
KEY_HEADERS = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class GenerateBody(GenerateOptions):
    """`prompt` may stand for `inputs`, and DSP's `kwargs` for `parameters`."""

    inputs: str | list[str] | list[ChatMessage]
    parameters: GenerateOptions | None = None


class HuggingFaceError(BaseModel):
    error: str
    error_type: str


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAiError(BaseModel):
    error: ErrorDetail


class AnthropicErrorDetail(BaseModel):
    type: str
    message: str


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: AnthropicErrorDetail


ERRORS: dict[Dialect, type[BaseModel]] = {
    "Hugging Face": HuggingFaceError,
    "OpenAI": OpenAiError,
    "Anthropic": AnthropicError,
}


@dataclass(frozen=True)
class Body:
    shape: type[BaseModel]
    example: Json
    streams: bool = True
    interface: Interface = "generate"


GENERATE = Body(GenerateBody, {"inputs": OPENING, "parameters": {"max_new_tokens": 8}})
BODIES: dict[Callable[..., Any], Body] = {
    chat_completions: Body(ChatBody, ASK | {"max_tokens": 20} | GREEDY),
    completions: Body(CompletionBody, {"prompt": OPENING, "max_tokens": 8} | GREEDY),
    responses: Body(ResponseBody, {"input": QUESTION, "max_output_tokens": 20} | GREEDY),
    anthropic.messages: Body(MessagesBody, ASK | {"max_tokens": 20} | GREEDY),
    anthropic.count_tokens: Body(MessagesBody, ASK, streams=False),
    huggingface.predict: GENERATE,
    huggingface.generate: GENERATE,
    huggingface.generate_stream: GENERATE,
    huggingface.tokenize: Body(huggingface.TokenizeBody, {"inputs": QUESTION}, streams=False),
    huggingface.predict_as_tei: GENERATE,
    embeddings: Body(EmbeddingsBody, {"input": DOCUMENTS}, False, "embed"),
    tei.embed: Body(tei.EmbedBody, {"inputs": DOCUMENTS}, False, "embed"),
    hub.extract_features: Body(hub.FeatureBody, {"inputs": DOCUMENTS}, False, "embed"),
    hub.compare_sentences: Body(
        hub.FeatureBody, {"inputs": {"source_sentence": QUESTION, "sentences": DOCUMENTS}}, False, "embed"
    ),
    cohere.rerank: Body(cohere.RerankBody, {"query": QUESTION, "documents": DOCUMENTS}, False, "classify"),
    tei.rerank: Body(tei.TeiRerankBody, {"query": QUESTION, "texts": DOCUMENTS}, False, "classify"),
}


def document(routes: Iterable[Route], settings: Settings, has_key: bool) -> Json:
    paths: Json = {}
    for method, path, endpoint in routes:
        interface = BODIES[endpoint].interface if endpoint in BODIES else "generate"
        # The document is served without authentication, so it must not reveal the models' names if a key is set.
        model = PLACEHOLDERS[0] if has_key else _example_model(settings, interface)
        operation = _operation(path, endpoint, model)
        if has_key and endpoint is not info.health:
            operation["security"] = [{name: []} for name in KEY_HEADERS]
        paths[path.replace(":path", "")] = {method.lower(): operation}
    shapes: list[type[BaseModel]] = [*ERRORS.values(), *(body.shape for body in BODIES.values())]
    _, schemas = models_json_schema([(shape, "validation") for shape in shapes], ref_template=_reference("{model}"))
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "modelyard",
            "version": info.VERSION,
            "description": f"A request that names no model, or `{PLACEHOLDERS[0]}`, goes to the default model.",
        },
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": KEY_HEADERS},
    }


def _example_model(settings: Settings, interface: Interface) -> str:
    """A model of the right kind. Among those that generate, the one that is most likely to have a chat template."""

    def drawbacks(name: str) -> tuple[bool, ...]:
        traits = settings.models[settings.model_of(name) or name].traits
        return traits.interface != interface, traits.encoder_decoder, traits.reads_media

    return min([settings.default, *settings.models], key=drawbacks)


def _operation(path: str, endpoint: Callable[..., Any], model: str) -> Json:
    dialect = dialect_of(path)
    summary, _, description = (getdoc(endpoint) or "").partition("\n\n")
    error = _json(ERRORS[dialect])
    statuses = sorted({kind.status if dialect == "Hugging Face" else kind.openai_status for kind in KINDS.values()})
    replies: Json = {"application/json": {}}
    operation = {
        "tags": [dialect + (", for one model" if "{name}" in path else "")],
        "summary": summary,
        "description": description,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}, "example": model}
            for name in ("name", "id")
            if "{" + name in path
        ],
        "responses": {
            "200": {"description": "The reply.", "content": replies},
            "default": {"description": f"An error: {', '.join(map(str, statuses))}.", "content": error},
        },
    }
    if body := BODIES.get(endpoint):
        example = body.example if "{name}" in path else {"model": model} | body.example
        operation["requestBody"] = {"required": True, "content": _json(body.shape, example=example)}
        if body.streams:
            replies["text/event-stream"] = {}
    return operation


def _json(shape: type[BaseModel], **rest: Any) -> Json:
    return {"application/json": {"schema": {"$ref": _reference(shape.__name__)}, **rest}}


def _reference(name: str) -> str:
    return f"#/components/schemas/{name}"

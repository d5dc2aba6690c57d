"""The routes that each kind of model answers, for the error that a request to another kind gets."""

from deployments.config import Settings
from deployments.families.base import Interface
from deployments.protocol.errors import InvalidRequest

_ANSWERS: dict[Interface, str] = {
    "generate": "generates text, and answers POST /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, "
    "/generate and /models/{model}",
    "embed": "is an embedding model, and answers POST /v1/embeddings, /embed and /models/{model}",
    "classify": "is a classifier, and answers POST /v1/rerank, /rerank, /predict and /models/{model}",
    "handler": "runs its own handler.py, and answers only POST /models/{model}",
}
_LISTED_MODELS = 10


def models_with(settings: Settings, interface: Interface) -> list[str]:
    return [name for name, model in settings.models.items() if model.traits.interface == interface]


def check_interface(settings: Settings, model: str, needed: Interface) -> None:
    if (own := settings.models[model].traits.interface) == needed:
        return
    message = f"'{model}' {_ANSWERS[own].format(model=model)}."
    if fitting := models_with(settings, needed):
        message += f" For this route, set `model` to: {', '.join(fitting[:_LISTED_MODELS])}."
    raise InvalidRequest(message, "model")

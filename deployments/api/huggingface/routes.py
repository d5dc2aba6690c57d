"""The Inference API's POST to a model's root, and TGI's /generate, /generate_stream and /tokenize."""

import time
from typing import ClassVar

from starlette.responses import Response

from deployments.api import limits
from deployments.api.body import as_object, validate
from deployments.api.call import Batches, Call, CurrentCall
from deployments.api.choices import collect
from deployments.api.huggingface import reply
from deployments.api.huggingface.cache import ReplyCache
from deployments.api.huggingface.handler import call_handler
from deployments.api.huggingface.request import Task, read_task
from deployments.api.options import BodyModel
from deployments.api.pooling import hub, tei
from deployments.api.wire import EventStream, Json, JsonReply
from deployments.config import Compat
from deployments.protocol.errors import InvalidRequest

TEXT_KEYS = {"text-generation": "generated_text", "summarization": "summary_text", "translation": "translation_text"}


class TokenizeBody(BodyModel):
    ignored_keys: ClassVar = frozenset({"parameters"})  # TGI's clients send the body of /generate

    model: str | None = None
    inputs: str
    add_special_tokens: bool = True


async def predict(call: CurrentCall) -> Response:
    """Generate, embed or classify, in the style of the Inference API.

    The model's `compat` and `task` settings shape a generated reply. A raw image or video may be the body, with the
    question as `prompt` in the query string. A model of the `handler` family gets the body as it is. An embedding
    model does feature-extraction and sentence-similarity, and a classifier text-classification and, with
    `candidate_labels`, zero-shot-classification.
    """
    model = call.settings.models[call.model]
    match model.traits.interface:
        case "handler":
            return await call_handler(call)
        case "embed":
            return await hub.extract_features(call)
        case "classify":
            return await hub.classify(call)
    compat = model.compat
    if compat.wrap_in_chat is None:
        compat = compat.model_copy(update={"wrap_in_chat": model.traits.reads_media})
    task = read_task(call, compat)
    if task.options.stream:
        return _stream(call, task)
    if compat.reply == "choices":
        return JsonReply(await _choices(call, task))
    if compat.reply == "object":
        return JsonReply(await _one_output(call, task, TEXT_KEYS[model.task]))
    return JsonReply(await _outputs(call, task, TEXT_KEYS[model.task]))


async def predict_as_tei(call: CurrentCall) -> Response:
    """Classify a text or a pair, in the style of TEI. Any other model answers as it does at its root."""
    classifies = call.settings.models[call.model].traits.interface == "classify"
    return await (tei.predict(call) if classifies else predict(call))


async def generate(call: CurrentCall) -> Response:
    """Generate one reply, in the style of TGI."""
    task = read_task(call, Compat())
    if task.options.stream:
        return _stream(call, task)
    return JsonReply(await _one_output(call, task, "generated_text"))


async def generate_stream(call: CurrentCall) -> Response:
    """Generate one reply as server-sent events, one for each token."""
    return _stream(call, read_task(call, Compat(), stream=True))


async def tokenize(call: CurrentCall) -> Response:
    """List the tokens of a text, each with its place in it."""
    call.require("generate")
    body = validate(TokenizeBody, as_object(call.body))
    limits.check(call.settings.limits, "tokenize_characters", len(body.inputs), "characters", "inputs")
    spans = await call.tokenize(body.inputs, body.add_special_tokens)
    return JsonReply([vars(span) for span in spans])


def _generate(call: Call, task: Task) -> Batches:
    return call.generate_list(task.requests, task.media, "inputs")


def _stream(call: Call, task: Task) -> Response:
    return EventStream(reply.stream(task, _generate(call, task)))


async def _outputs(call: Call, task: Task, text_key: str) -> list[Json]:
    return reply.outputs(task, await collect(_generate(call, task)), text_key)


async def _one_output(call: Call, task: Task, text_key: str) -> Json:
    if len(task.requests) * task.options.choices > 1:
        raise InvalidRequest("The reply here is one object: no list of `inputs`, and no `n` above 1.", "n")
    return (await _outputs(call, task, text_key))[0]


async def _choices(call: Call, task: Task) -> Json:
    """The reply of a DSP server."""
    if len(task.requests) > 1:
        raise InvalidRequest("This model takes one `prompt` at a time.", "prompt")
    start = time.perf_counter()
    cache: ReplyCache = call.reply_caches[call.model]
    outputs = cache.get(task)
    if outputs is None:
        # While another version of the model still answers, a reply may be one that the new version would not give.
        settled = cache.settled = cache.settled or (await call.backend.status(call.model)).release is None
        choices = await collect(_generate(call, task))
        outputs = reply.outputs(task, choices, "text")
        if settled:
            cache.put(task, choices, outputs)
    return {"prompt": "".join(task.texts), "choices": outputs, "latency": (time.perf_counter() - start) * 1000}

"""The routes of Hugging Face's Text Embeddings Inference (TEI): /embed, /rerank and /predict."""

from typing import Annotated, Any

from pydantic import Field
from starlette.responses import Response

from deployments.api.body import as_object, validate
from deployments.api.call import Call, CurrentCall
from deployments.api.pooling import cohere
from deployments.api.pooling.options import Inputs, PoolingOptions, read_list, read_one_or_list, read_text
from deployments.api.pooling.replies import NumbersReply, activate, best_first, predictions
from deployments.api.wire import JsonReply
from deployments.protocol.errors import InvalidRequest
from deployments.protocol.parameters import Positive
from deployments.protocol.pooling import Input


class EmbedBody(PoolingOptions):
    inputs: Annotated[Any, Field(description="A text, or a list of texts.")]
    normalize: bool = True
    dimensions: Positive | None = None


class TeiRerankBody(PoolingOptions):
    query: str
    texts: Annotated[Any, Field(description="A list of texts.")]
    raw_scores: bool = Field(False, description="Logits, without the sigmoid.")
    return_text: bool = False


class PredictBody(PoolingOptions):
    inputs: Any
    raw_scores: bool = False


async def embed(call: CurrentCall) -> Response:
    """Embed a text or several, in the style of TEI."""
    call.choose_pooling_model("embed")
    body = validate(EmbedBody, as_object(call.body))
    inputs = read_one_or_list(call, body.inputs, "inputs", read_text)
    request = body.to_request(call, "embed", inputs, normalize=body.normalize, dimensions=body.dimensions)
    return NumbersReply((await call.pool(request)).values.tolist())


async def rerank(call: CurrentCall) -> Response:
    """Sort texts by their relevance to a query, in the style of TEI.

    A body with `documents` in place of `texts` is answered as on /v1/rerank, as vLLM does.
    """
    call.choose_pooling_model("classify")
    if "documents" in as_object(call.body):
        return await cohere.rerank(call)
    body = validate(TeiRerankBody, call.body)
    texts = read_list(call, body.texts, "texts", read_text)
    pairs: Inputs = {field: (body.query, str(text)) for field, text in texts.items()}
    result = await call.pool(body.to_request(call, "rerank", pairs))
    scores = activate(result.values[:, 0], "none" if body.raw_scores else "sigmoid")
    return JsonReply(
        [
            {"index": row, "score": float(scores[row])} | ({"text": body.texts[row]} if body.return_text else {})
            for row in best_first(scores)
        ]
    )


async def predict(call: Call) -> Response:
    """A list of two strings is one pair. A batch is a list of lists, each with one text or a pair."""
    body = validate(PredictBody, as_object(call.body))
    is_batch = isinstance(body.inputs, list) and bool(body.inputs) and isinstance(body.inputs[0], list)
    inputs = read_list(call, body.inputs, "inputs", _read) if is_batch else {"inputs": _read(body.inputs, "inputs")}
    rows = predictions(await call.pool(body.to_request(call, "classify", inputs)), "none" if body.raw_scores else None)
    return JsonReply(rows if is_batch else rows[0])


def _read(item: Any, field: str) -> Input:
    match item:
        case str(text) | [str(text)]:
            return text
        case [str(first), str(second)]:
            return first, second
    raise InvalidRequest(f'`{field}` must be a text or a pair of texts. A batch is written [["a"], ["b"]].', field)

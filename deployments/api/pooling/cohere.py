"""/v1/rerank and /v2/rerank, in the spelling that Cohere, Jina and vLLM share."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field
from starlette.responses import Response

from deployments.api.body import as_object, validate
from deployments.api.call import CurrentCall
from deployments.api.ids import new_id
from deployments.api.pooling.options import Inputs, PoolingOptions, read_list
from deployments.api.pooling.replies import activate, best_first, usage
from deployments.api.wire import JsonReply
from deployments.protocol.errors import InvalidRequest
from deployments.protocol.parameters import Count, Positive


class RerankBody(PoolingOptions):
    ignored_keys: ClassVar = frozenset({"user", "priority"})
    ignored_values: ClassVar = {"rank_fields": (["text"],), "return_embeddings": (False,)}

    query: str
    documents: Annotated[Any, Field(description="A list of texts, or of objects with a `text`.")]
    top_n: Count = Field(0, description="Return only the best this many; 0 returns all.")
    return_documents: bool = True
    max_tokens_per_doc: Positive | None = Field(None, description="Cut each document to this many tokens.")

    @property
    def length_asked(self) -> int | None:
        return self.truncate_prompt_tokens or (self.max_tokens_per_doc and -1)


async def rerank(call: CurrentCall) -> Response:
    """Sort documents by their relevance to a query.

    The scores are those of sentence-transformers' CrossEncoder, so some checkpoints give logits.
    """
    call.choose_pooling_model("classify")
    body = validate(RerankBody, as_object(call.body))
    documents = read_list(call, body.documents, "documents", _read_document)
    pairs: Inputs = {field: (body.query, str(text)) for field, text in documents.items()}
    truncation = (asked := body.to_truncation(call)) and replace(asked, second_length=body.max_tokens_per_doc)
    result = await call.pool(body.to_request(call, "rerank", pairs, truncation=truncation))
    assert result.classifier
    scores, texts = activate(result.values[:, 0], result.classifier.rerank_activation), list(documents.values())
    results = [
        {"index": row, "relevance_score": float(scores[row])}
        | ({"document": {"text": texts[row]}} if body.return_documents else {})
        for row in best_first(scores)[: body.top_n or None]
    ]
    return JsonReply({"id": new_id("rerank-"), "model": call.name, "results": results, "usage": usage(result)})


def _read_document(item: Any, field: str) -> str:
    """As at Cohere, an object's other keys, such as an id, are not ranked."""
    text = item.get("text") if isinstance(item, dict) else item
    if not isinstance(text, str):
        raise InvalidRequest(f"`{field}` must be a string, or an object with a string as its `text`.", field)
    return text

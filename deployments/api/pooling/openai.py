"""OpenAI's /v1/embeddings."""

import base64
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field
from starlette.responses import Response

from deployments.api.body import as_object, validate
from deployments.api.call import CurrentCall
from deployments.api.openai.completions import is_token_ids
from deployments.api.pooling.options import PoolingOptions, read_one_or_list
from deployments.api.pooling.replies import NumbersReply, usage
from deployments.protocol.errors import InvalidRequest
from deployments.protocol.parameters import Positive
from deployments.protocol.pooling import Input


class EmbeddingsBody(PoolingOptions):
    ignored_keys: ClassVar = frozenset({"user", "priority"})

    input: Annotated[Any, Field(description="A text, a list of token ids, or a list of either.")]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = Field(None, description="Keep the first this many of each vector.")
    normalize: bool | None = Field(None, description="Scale each vector to length 1. Unset: as the checkpoint says.")
    add_special_tokens: bool | None = Field(None, description="Unset: texts get them, and token ids must bring them.")


async def embeddings(call: CurrentCall) -> Response:
    """Embed a text, or several."""
    call.choose_pooling_model("embed")
    body = validate(EmbeddingsBody, as_object(call.body))
    if isinstance(body.input, list) and body.input and type(body.input[0]) is int:
        inputs = {"input": _read(body.input, "input")}
    else:
        inputs = read_one_or_list(call, body.input, "input", _read)
    options = body.model_dump(include={"dimensions", "normalize", "add_special_tokens"})
    result = await call.pool(body.to_request(call, "embed", inputs, **options))
    vectors = map(_as_base64, result.values) if body.encoding_format == "base64" else result.values.tolist()
    data = [{"object": "embedding", "index": row, "embedding": vector} for row, vector in enumerate(vectors)]
    return NumbersReply({"object": "list", "data": data, "model": call.name, "usage": usage(result)})


def _read(item: Any, field: str) -> Input:
    if not (isinstance(item, str) or is_token_ids(item)):
        raise InvalidRequest(f"`{field}` must be a text or a list of token ids.", field)
    return item


def _as_base64(vector: np.ndarray) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()

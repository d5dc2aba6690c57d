"""Passes a request's body to a repository's own handler.py in the same form as Inference Endpoints does."""

from typing import Any

from pydantic_core import from_json
from starlette.responses import Response

from deployments.api.body import Binary
from deployments.api.call import Call
from deployments.protocol import HandlerCall
from deployments.protocol.errors import InvalidRequest


async def call_handler(call: Call) -> Response:
    body = call.body
    query = {key: _typed(value) for key, value in call.http.query_params.items() if key != "model"}
    if query and (not isinstance(body, dict) or body.get("parameters") is not None):
        raise InvalidRequest("A handler gets the query string only with a JSON object that has no `parameters`.")
    if isinstance(body, Binary):
        # A video container such as WebM or MP4 may hold only audio, so it is passed as audio, which is not decoded.
        handler_call = HandlerCall("image" if body.kind == "image" else "audio", body.data)
    else:
        handler_call = HandlerCall("json", body | {"parameters": query} if query else body)
    return Response(await call.backend.call_handler(call.model, handler_call), media_type="application/json")


def _typed(text: str) -> Any:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return text
    return value if isinstance(value, int | float) else text

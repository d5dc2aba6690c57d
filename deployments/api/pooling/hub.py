"""The Inference API's tasks for these models. All are a POST to the model's root, so the body tells them apart."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import BeforeValidator, Field
from starlette.responses import Response

from deployments.api import limits
from deployments.api.body import as_object, validate
from deployments.api.call import Call, CurrentCall
from deployments.api.options import BodyModel
from deployments.api.pooling.options import PoolingOptions, read_list, read_one_or_list, read_text
from deployments.api.pooling.replies import NumbersReply, activate, labelled, predictions
from deployments.api.wire import Json, JsonReply
from deployments.protocol.errors import InvalidRequest
from deployments.protocol.parameters import Positive
from deployments.protocol.pooling import Activation, Input


def _split_at_commas(labels: Any) -> Any:
    return [label.strip() for label in labels.split(",") if label.strip()] if isinstance(labels, str) else labels


class HubOptions(PoolingOptions):
    """These options may be given in `parameters`, at the top level of the body, or in the query string."""

    ignored_keys: ClassVar = frozenset({"options", "use_cache", "wait_for_model", "padding", "batch_size"})

    inputs: Any
    max_length: Positive | None = Field(None, description="Cut each text to this many tokens.")

    @property
    def length_asked(self) -> int | None:
        return self.max_length or self.truncate_prompt_tokens


class FeatureBody(HubOptions):
    ignored_values: ClassVar = {"encoding_format": ("float",)}

    normalize: bool | None = None
    dimensions: Positive | None = None


class Sentences(BodyModel):
    source_sentence: str
    sentences: Any


class ClassificationBody(HubOptions):
    top_k: Positive | None = None
    function_to_apply: Activation | None = None


class ZeroShotBody(HubOptions):
    candidate_labels: Annotated[tuple[str, ...], BeforeValidator(_split_at_commas), Field(min_length=1)]
    hypothesis_template: str = "This example is {}."
    multi_label: bool = False


async def extract_features(call: CurrentCall) -> Response:
    """Embed a text or a list of them. An object as `inputs` asks for sentence-similarity."""
    call.choose_pooling_model("embed")
    body = validate(FeatureBody, _flatten(call))
    if isinstance(body.inputs, dict):
        return await compare_sentences(call)
    inputs = read_one_or_list(call, body.inputs, "inputs", read_text)
    request = body.to_request(call, "embed", inputs, normalize=body.normalize, dimensions=body.dimensions)
    vectors = (await call.pool(request)).values
    return NumbersReply((vectors if isinstance(body.inputs, list) else vectors[0]).tolist())


async def compare_sentences(call: CurrentCall) -> Response:
    """Give the cosine between a `source_sentence` and each of the `sentences`."""
    call.choose_pooling_model("embed")
    body = validate(FeatureBody, _flatten(call))
    given = validate(Sentences, body.inputs, "inputs")
    others = read_list(call, given.sentences, "inputs.sentences", read_text)
    inputs = {"inputs.source_sentence": given.source_sentence} | others
    request = body.to_request(call, "embed", inputs, normalize=True, dimensions=body.dimensions)
    vectors = (await call.pool(request)).values
    return NumbersReply((vectors[1:] * vectors[0]).sum(axis=1).tolist())


async def classify(call: Call) -> Response:
    fields = _flatten(call)
    if fields.get("candidate_labels") is not None:
        return await _zero_shot(call, validate(ZeroShotBody, fields))
    body = validate(ClassificationBody, fields)
    inputs = read_one_or_list(call, body.inputs, "inputs", _read_text_or_pair)
    result = await call.pool(body.to_request(call, "classify", inputs))
    return JsonReply(predictions(result, body.function_to_apply, body.top_k))


async def _zero_shot(call: Call, body: ZeroShotBody) -> Response:
    """Asks an NLI model whether the text entails each label's hypothesis, as transformers' pipeline does."""
    labels, texts = body.candidate_labels, read_one_or_list(call, body.inputs, "inputs", read_text)
    limits.check(call.settings.limits, "texts", len(texts) * len(labels), "pairs of a text and a label", "inputs")
    opening, place, closing = body.hypothesis_template.partition("{}")
    if not place or "{}" in closing:
        raise InvalidRequest("`hypothesis_template` needs one {} for the label.", "hypothesis_template")
    limits.check(call.settings.limits, "body_bytes", len(labels) * len(opening + closing), "characters", "parameters")
    hypotheses = [opening + label + closing for label in labels]
    truncation = (asked := body.to_truncation(call)) and replace(asked, strategy="only_first")
    request = replace(
        body.to_request(call, "zero_shot", {}, truncation=truncation),
        inputs=[(str(text), hypothesis) for text in texts.values() for hypothesis in hypotheses],
        fields=[field for field in texts for _ in labels],
    )
    result = await call.pool(request)
    assert result.classifier and result.classifier.entailment is not None
    logits = result.values.reshape(len(texts), len(labels), -1)
    scores = _label_scores(logits, result.classifier.entailment, body.multi_label)
    rows = [labelled(labels, row) for row in scores]
    return JsonReply(rows if isinstance(body.inputs, list) else rows[0])


def _label_scores(logits: np.ndarray, entailment: int, multi_label: bool) -> np.ndarray:
    """[texts, labels], from logits of [texts, labels, classes]. Labels compete, or each is set against its opposite."""
    if multi_label or logits.shape[1] == 1:
        contradiction = -1 if entailment == 0 else 0
        return activate(logits[..., [contradiction, entailment]], "softmax")[..., 1]
    return activate(logits[..., entailment], "softmax")


def _flatten(call: Call) -> Json:
    """The more deeply nested option wins."""
    body = {key: value for key, value in as_object(call.body).items() if value is not None}
    parameters = as_object(body.pop("parameters", {}), "parameters")
    return dict(call.http.query_params) | body | {key: value for key, value in parameters.items() if value is not None}


def _read_text_or_pair(item: Any, field: str) -> Input:
    match item:
        case str(text) | {"text": str(text)} if isinstance(item, str) or len(item) == 1:
            return text
        case {"text": str(first), "text_pair": str(second), **rest} if not rest:
            return first, second
        case [str(first), str(second)]:
            return first, second
    raise InvalidRequest(f"`{field}` must be a string, or a pair of them as `text` and `text_pair`.", field)

"""Loads an embedding model or a classifier, and checks its batched path."""

from dataclasses import dataclass
from typing import Any

import torch

from deployments.config import ModelSettings
from deployments.engine.pooling.heads import ClassifierHead, EmbeddingHead, Head
from deployments.engine.pooling.layouts import padding_position
from deployments.engine.pooling.runner import PoolingRunner
from deployments.loading.files import fetch
from deployments.loading.model import load_model
from deployments.loading.sentence_config import SentenceConfig, read_sentence_config
from deployments.loading.sentence_layers import load_layers
from deployments.loading.tokenizers import load_tokenizer
from deployments.protocol import ClassifierInfo, PoolingRequest, Truncation
from deployments.protocol.errors import LoadFailed
from deployments.protocol.pooling import Activation, Input
from deployments.text.pooling import PoolingCodec

_DEFAULT_CONTEXT = 512  # where nothing states a length, as for T5, which has relative positions
_UNSTATED = 10**9  # a tokenizer without a length reports one beyond this
_PROBE = "The ferry left the harbour at 7:45, although the wind had been rising since noon and few were on board. "
_ACTIVATIONS: dict[str, Activation] = {"Identity": "none", "Sigmoid": "sigmoid"}


@dataclass(frozen=True)
class LoadedPoolingModel:
    model: Any
    config: SentenceConfig
    context: int
    codec: PoolingCodec
    runner: PoolingRunner
    classifier: ClassifierInfo | None

    @property
    def dimensions(self) -> int:
        return min(self.runner.width, self.config.dimensions or self.runner.width)


@torch.no_grad()
def load(name: str, settings: ModelSettings, device: str, gpu_share: float) -> LoadedPoolingModel:
    embeds = settings.traits.interface == "embed"
    model = load_model(settings, device, gpu_share)
    model.config.use_cache = False
    config = read_sentence_config(fetch(settings), embeds=embeds)
    tokenizer = load_tokenizer(settings)
    context = _context(model, tokenizer, config, settings.max_context)
    vocab_size, num_types = model.get_input_embeddings().weight.shape[0], getattr(model.config, "type_vocab_size", 0)
    codec = PoolingCodec(tokenizer, config, context, vocab_size, num_types or 0)
    head: Head = EmbeddingHead(model, config.pooling, load_layers(config.layers)) if embeds else ClassifierHead(model)

    inputs: list[Input] = [_PROBE, "Yes.", _PROBE * 3]  # the short one is padded, or has a neighbour on each side
    if not embeds and codec.takes_pairs:
        inputs += [("Who left?", _PROBE), (_PROBE * 2, "It was calm.")]
    request = PoolingRequest(
        "embed" if embeds else "classify", inputs, ["a text of the self-check"] * len(inputs), Truncation()
    )
    runner = PoolingRunner(name, model, head, context, [codec.encode(request, row) for row in range(len(inputs))])
    return LoadedPoolingModel(model, config, context, codec, runner, None if embeds else _describe(model, config))


def _context(model: Any, tokenizer: Any, config: SentenceConfig, wanted: int | None) -> int:
    """A checkpoint often states less than its positions allow: the length that it was trained on."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or -1
    if (padding := padding_position(model)) is not None:
        positions -= padding + 1
    if wanted and wanted > positions > 0:
        raise LoadFailed(f"max_context is {wanted}, but the model has positions for {positions} tokens")
    lengths = (wanted or config.max_length or tokenizer.model_max_length, positions)
    return min((length for length in lengths if 0 < length < _UNSTATED), default=_DEFAULT_CONTEXT)


def _describe(model: Any, sentence_config: SentenceConfig) -> ClassifierInfo:
    config = model.config
    labels = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    activation: Activation = "softmax"
    if config.problem_type == "regression":
        activation = "none"
    elif config.problem_type == "multi_label_classification" or len(labels) == 1:
        activation = "sigmoid"
    stated = (sentence_config.activation or "Sigmoid").rpartition(".")[2]
    if len(labels) == 1 and stated not in _ACTIVATIONS:
        raise LoadFailed(f"the cross-encoder's activation is {stated}, and only Identity and Sigmoid are supported")
    entailment = next((index for index, label in enumerate(labels) if label.lower().startswith("entail")), None)
    return ClassifierInfo(labels, activation, _ACTIVATIONS.get(stated, "none"), entailment)

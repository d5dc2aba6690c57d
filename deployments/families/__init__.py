"""The kinds of model that a config can name: one file for each, with its description and its Serve class."""

from deployments.families.base import Family
from deployments.families.causal import CausalModel
from deployments.families.classifier import ClassifierModel
from deployments.families.embedding import EmbeddingModel
from deployments.families.handler import HandlerModel
from deployments.families.seq2seq import Seq2SeqModel
from deployments.families.vision import VisionModel

FAMILIES: dict[str, type[Family]] = {
    each.name: each for each in (Seq2SeqModel, CausalModel, VisionModel, EmbeddingModel, ClassifierModel, HandlerModel)
}

__all__ = ["FAMILIES", "Family"]

"""The kinds of model that a config can name: one file for each, with its description and its Serve class."""

from deployments.families.base import Family
from deployments.families.causal import CausalModel
from deployments.families.handler import HandlerModel
from deployments.families.seq2seq import Seq2SeqModel
from deployments.families.vision import VisionModel

# A checkpoint belongs to the first family that can load it. Several vision models would also load as causal ones,
# without their image encoder, so the order matters.
FAMILIES: dict[str, type[Family]] = {each.name: each for each in (VisionModel, Seq2SeqModel, CausalModel, HandlerModel)}

__all__ = ["FAMILIES", "Family"]

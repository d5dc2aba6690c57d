"""A checkpoint's files, configuration, tokenizer and processor: all that can be had without building the model."""

from deployments.checkpoints.configs import find_family
from deployments.checkpoints.files import fetch
from deployments.checkpoints.tokenizers import load_processor, load_tokenizer

__all__ = ["fetch", "find_family", "load_processor", "load_tokenizer"]

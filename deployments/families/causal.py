"""Decoder-only text models, such as Llama and DeepSeek."""

from deployments.families.generative import GenerativeModel


class CausalModel(GenerativeModel):
    name = "causal"
    auto_class = "AutoModelForCausalLM"
    auto_mapping = "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"
    pipeline_tag = "text-generation"

"""Encoder-decoder text models, such as T5."""

from deployments.families.generative import GenerativeModel


class Seq2SeqModel(GenerativeModel):
    name = "seq2seq"
    auto_class = "AutoModelForSeq2SeqLM"
    auto_mapping = "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"
    pipeline_tag = "text2text-generation"
    encoder_decoder = True

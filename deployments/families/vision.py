"""Vision-language models, such as Qwen3.5 and SmolVLM, which read images and video beside text."""

from deployments.families.generative import GenerativeModel


class VisionModel(GenerativeModel):
    name = "vision"
    auto_class = "AutoModelForImageTextToText"
    auto_mapping = "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"
    pipeline_tag = "image-text-to-text"
    reads_media = True

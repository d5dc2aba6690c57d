"""Models that turn a text into a vector: encoders such as BERT, and decoders pooled at their last token."""

from deployments.families.pooling import PoolingModel


class EmbeddingModel(PoolingModel):
    name = "embedding"
    interface = "embed"
    auto_class = "AutoModel"
    pipeline_tag = "feature-extraction"

"""Models that score a text or a pair of texts: sequence classifiers, and cross-encoders for reranking."""

from deployments.families.pooling import PoolingModel


class ClassifierModel(PoolingModel):
    name = "classifier"
    interface = "classify"
    auto_class = "AutoModelForSequenceClassification"
    pipeline_tag = "text-classification"

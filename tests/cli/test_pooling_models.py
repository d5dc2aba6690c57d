"""What `init` and `check` make of embedding models and classifiers."""

import json
from pathlib import Path

import pytest

from deployments.config.file import read_settings
from deployments.loading.configs import find_family
from tests.support.pooling import MINILM, RERANKER, SST2


def saved(model_type, architecture, **more):
    return {"config.json": {"model_type": model_type, "architectures": [architecture]} | more}


def modules(*kinds):
    names = [kind if "." in kind else f"sentence_transformers.models.{kind}" for kind in kinds]
    return {"modules.json": [{"type": name, "path": f"part{i}" if i else ""} for i, name in enumerate(names)]}


BERT = saved("bert", "BertModel")
JUDGE = saved("bert", "BertForSequenceClassification")
POOLED = BERT | modules("Transformer", "Pooling")


def test_init_finds_the_published_ones(modelyard):
    result = modelyard("init", MINILM, RERANKER, f"mood={SST2}")
    assert result.returncode == 0, result.stderr
    (settings,) = read_settings(Path("serve_config.yaml"))
    assert [model.family for model in settings.models.values()] == ["embedding", "classifier", "classifier"]
    assert modelyard("check", "serve_config.yaml", "--sources").returncode == 0


@pytest.mark.parametrize(
    ("files", "family"),
    [
        (BERT, "embedding"),
        (saved("llama", "LlamaModel"), "embedding"),
        (saved("t5", "T5EncoderModel"), "embedding"),
        (saved("mpnet", "MPNetForMaskedLM") | modules("Transformer", "Pooling"), "embedding"),
        (saved("qwen3", "Qwen3ForCausalLM") | modules("Transformer", "Pooling"), "embedding"),
        (JUDGE | modules("Transformer"), "classifier"),
        (saved("qwen3", "Qwen3ForSequenceClassification"), "classifier"),
        (saved("bart", "BartForSequenceClassification", is_encoder_decoder=True), "classifier"),
    ],
)
def test_the_family_follows_from_the_files_unless_there_is_a_handler(checkpoint, files, family):
    source = checkpoint("model", files)
    assert find_family(source).name == family
    Path(source, "handler.py").touch()
    assert find_family(source).name == "handler"


@pytest.mark.parametrize(
    ("files", "family", "cause"),
    [
        (JUDGE, "embedding", "set `family: classifier`, not embedding"),
        (JUDGE, "causal", "does not generate text; set `family: classifier`"),
        (POOLED, "classifier", "is a BertModel, with no head that classifies a text; set `family: embedding`"),
        (saved("bert", "BertForTokenClassification"), "classifier", "serve it with `family: handler`"),
        (saved("big_bird", "BigBirdModel", attention_type="block_sparse"), "embedding", "its sparse attention"),
        (saved("vit", "ViTModel"), "embedding", "which is not a model of text alone (vit)"),
        (saved("wav2vec2", "Wav2Vec2ForSequenceClassification"), "classifier", "not a model of text alone"),
        (saved("bart", "BartModel", is_encoder_decoder=True), "embedding", "an encoder-decoder (bart)"),
        ({"adapter_config.json": {"base_model_name_or_path": "org/base"}}, "classifier", "merged into its base first"),
        (BERT | modules("StaticEmbedding"), "embedding", "modules.json lists StaticEmbedding"),
        (BERT | modules("custom_st.Transformer", "Pooling"), "embedding", "lists custom_st.Transformer, Pooling"),
        (JUDGE | modules("Transformer", "LogitScore"), "classifier", "this family runs Transformer alone"),
        (POOLED | {"part1/config.json": None}, "embedding", "names part1, but its config.json is missing"),
        (POOLED | {"part1/config.json": {"pooling_mode": "median"}}, "embedding", "its pooling mode is median"),
        (POOLED | {"sentence_bert_config.json": {"config_args": {"x": 1}}}, "embedding", "files set x"),
        (POOLED | {"config_sentence_transformers.json": {"default_prompt_name": "q"}}, "embedding", "no prompt for"),
        (BERT | {"modules.json": [{"type": "x", "path": "../up"}]}, "embedding", "a folder outside the checkpoint"),
        (BERT | {"modules.json": {"a": 1}}, "embedding", "cannot load modules.json"),
    ],
)
def test_check_names_what_would_not_load(modelyard, config, checkpoint, files, family, cause):
    source = checkpoint("model", {name: content for name, content in files.items() if "/" not in name})
    if pooling := files.get("part1/config.json", {"pooling_mode": "mean"}):
        Path(source, "part1").mkdir()
        Path(source, "part1/config.json").write_text(json.dumps(pooling))
    result = modelyard("check", config({"m": {"family": family, "source": source}}))
    assert result.returncode == 1
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"family": "embedding", "defaults": {"top_k": 1}}, "'defaults' would have no effect on the embedding family"),
        ({"family": "classifier", "compat": {"truncate": 9}}, "to cut long texts, set `auto_truncate: true`"),
        ({"family": "classifier", "adapters": {"a": "org/a"}}, "'adapters' would have no effect"),
        ({"family": "causal", "auto_truncate": True}, "see `compat.truncate`"),
    ],
)
def test_a_setting_of_another_family_is_an_error(modelyard, config, model, cause):
    assert cause in modelyard("check", config({"m": {"source": "org/m"} | model})).stderr

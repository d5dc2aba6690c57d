import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from deployments.cli.init import new_config
from deployments.config.file import read_settings
from deployments.loading.configs import find_family

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def written():
    (settings,) = read_settings(Path("serve_config.yaml"))
    return settings.models


def folder(name, files):
    Path(name).mkdir(parents=True)
    for file, content in files.items():
        Path(name, file).write_text(json.dumps(content))
    return name


def test_it_finds_each_family(modelyard, standins):
    vision = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    handler = folder("classifier", {"config.json": {"model_type": "vit"}, "handler.py": ""})
    adapter = folder("lora", {"adapter_config.json": {"base_model_name_or_path": CHAT}, "adapter_model.bin": ""})
    page = "https://huggingface.co/google/flan-t5-small"
    result = modelyard("init", CHAT, page, vision, standins / "deepseek", standins / "qwen3_5", handler, adapter)
    assert result.returncode == 0, result.stderr
    assert {name: (model.family, model.source) for name, model in written().items()} == {
        "SmolLM2-135M-Instruct": ("causal", CHAT),
        "flan-t5-small": ("seq2seq", "google/flan-t5-small"),
        "SmolVLM2-256M-Video-Instruct": ("vision", vision),
        "deepseek": ("causal", str(standins / "deepseek")),
        "qwen3_5": ("vision", str(standins / "qwen3_5")),
        "classifier": ("handler", str(Path("classifier").absolute())),
        "lora": ("causal", str(Path("lora").absolute())),
    }
    assert not any(model.trust_remote_code for model in written().values())
    assert "classifier: handler; serving it runs its own code" in result.stderr
    assert result.stderr.endswith("modelyard serve serve_config.yaml\n")
    assert yaml.safe_load(Path("serve_config.yaml").read_text())["http_options"]["host"] == "127.0.0.1"
    assert modelyard("check", "serve_config.yaml").returncode == 0


def test_any_folder_gets_a_usable_name(modelyard):
    names = ["a/final", "b/final", "my model (v2)/", "images", "1.10", "no", "模型"]
    assert modelyard("init", *(folder(name, {"handler.py": ""}) for name in names)).returncode == 0
    assert list(written()) == ["final", "final-2", "my-model-v2", "images-2", "1.10", "no", "model"]


def test_no_file_is_replaced_unasked(modelyard):
    source = folder("one", {"handler.py": ""})
    Path("serve_config.yaml").write_text("mine")
    refused = modelyard("init", source)
    assert (refused.returncode, "--force" in refused.stderr) == (1, True)
    printed = modelyard("init", source, "--output", "-")
    assert Path("serve_config.yaml").read_text() == "mine"
    modelyard("init", source, "--force")
    assert Path("serve_config.yaml").read_text() == printed.stdout
    assert "cannot write gone/a.yaml" in modelyard("init", source, "-o", "gone/a.yaml").stderr


def test_a_tokenizer_that_lives_elsewhere(modelyard, standins):
    refused = modelyard("init", standins / "extended-llama")
    assert (refused.returncode, "--tokenizer" in refused.stderr) == (1, True)
    modelyard("init", standins / "extended-llama", "--tokenizer", standins / "extended-tokenizer")
    assert written()["extended-llama"].tokenizer == str(standins / "extended-tokenizer")


def test_remote_code_needs_consent(modelyard, standins):
    described = {"model_type": "novel", "auto_map": {"AutoModelForCausalLM": "novel.Model"}}
    source = folder("novel", {"config.json": described, "model.safetensors": ""})
    shutil.copytree(standins / "extended-tokenizer", source, dirs_exist_ok=True)
    refused = modelyard("init", source)
    assert (refused.returncode, "--trust-remote-code" in refused.stderr) == (1, True)
    modelyard("init", source, "--trust-remote-code")
    assert written()["novel"].trust_remote_code


@pytest.mark.parametrize(
    ("files", "source", "cause"),
    [
        ({}, "./gone", "the folder 'gone' does not exist"),
        ({}, "model", "has no config.json"),
        ({}, "s3://bucket/model", "neither a Hub id nor a folder"),
        ({"config.json": {}}, "model/config.json", "is a file"),
        ({"config.json": {"model_type": "llama"}}, "model", "holds no weights"),
        ({"config.json": {"model_type": "vit"}}, "model", "does not generate text"),
    ],
)
def test_what_cannot_be_served_is_one_line_and_no_file(modelyard, files, source, cause):
    folder("model", files)
    result = modelyard("init", source)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert cause in line
    assert not Path("serve_config.yaml").exists()


def test_names_can_be_given(modelyard):
    for name in ("a/final", "b/final", "lr=0.1"):
        folder(name, {"handler.py": ""})
    sources = ["a/final", "final=b/final", "lr=0.1", "slow=lr=0.1", "1.10=./a/final"]
    assert modelyard("init", *sources).returncode == 0
    assert [(name, str(Path(model.source).relative_to(Path.cwd()))) for name, model in written().items()] == [
        ("final-2", "a/final"),
        ("final", "b/final"),
        ("lr-0.1", "lr=0.1"),
        ("slow", "lr=0.1"),
        ("1.10", "a/final"),
    ]
    text = Path("serve_config.yaml").read_text()
    assert text.startswith("# Start it with `modelyard serve FILE`")
    assert yaml.safe_load(text) == new_config(sources, None, False)


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        (["my model=one"], "the name 'my model' may hold only letters"),
        (["=one"], "the name '' may hold only letters"),
        (["ingress=one"], "the name 'ingress' is reserved"),
        (["a="], "names no source"),
        (["runs/lr=0.2"], "'runs/lr=0.2' is neither a folder nor NAME=SOURCE"),
        (["a=one", "a=one"], "the name 'a' is given twice"),
    ],
)
def test_a_bad_name_is_one_line_and_no_file(modelyard, sources, cause):
    folder("one", {"handler.py": ""})
    result = modelyard("init", *sources)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, cause in line) == (1, True)
    assert not Path("serve_config.yaml").exists()


def test_a_trainers_output_points_to_its_checkpoints(modelyard, config):
    for name in ("checkpoint-500", "checkpoint-1000", "checkpoint-90", "runs"):
        folder(f"out/{name}", {})
    cause = (
        "'out' holds only a Trainer's checkpoints; "
        "name one of its subfolders: checkpoint-1000, checkpoint-500, checkpoint-90\n"
    )
    assert modelyard("init", "out").stderr == f"modelyard: {cause}"
    checked = modelyard("check", config({"tuned": {"family": "causal", "source": "out"}}))
    assert checked.stderr == f"modelyard: models.tuned.source: {cause}"


def saved(model_type, architecture, **more):
    return {"config.json": {"model_type": model_type, "architectures": architecture and [architecture]} | more}


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        (saved("bert", "BertForPreTraining"), "an encoder (bert)"),
        (saved("xlm-roberta", None), "an encoder (xlm-roberta)"),
        (saved("qwen2_vl", "Qwen2VLForConditionalGeneration") | {"modules.json": []}, "a sentence-transformers model"),
        (saved("whisper", "WhisperForConditionalGeneration"), "a speech or audio model"),
        (saved("musicgen", "MusicgenForConditionalGeneration"), "a speech or audio model"),
        (saved("qwen2_audio", "Qwen2AudioForConditionalGeneration", audio_config={}), "a speech or audio model"),
        (saved("vision-encoder-decoder", "VisionEncoderDecoderModel"), "a model that takes only an image"),
        (saved("qwen2_vl", "Qwen2VLModel"), "a Qwen2VLModel without"),
        ({"adapter_config.json": {"base_model_name_or_path": "./base", "task_type": "SEQ_CLS"}}, "an adapter for"),
    ],
)
def test_a_model_for_another_task_needs_a_handler(modelyard, checkpoint, files, kind):
    checkpoint("base")
    refused = modelyard("init", source := checkpoint("model", files))
    assert refused.returncode == 1
    assert refused.stderr.startswith(f"modelyard: 'model' is {kind}")
    Path(source, "handler.py").touch()
    modelyard("init", source)
    assert written()["model"].family == "handler"


@pytest.mark.parametrize(
    ("files", "family"),
    [
        (saved("gpt2", "GPT2LMHeadModel"), "causal"),
        (saved("llama", "LLaMAForCausalLM"), "causal"),
        (saved("llama", "MyTunedModel"), "causal"),
        (saved("bert", "BertLMHeadModel", is_decoder=True), "causal"),
        (saved("bart", "BartForConditionalGeneration"), "seq2seq"),
        (saved("marian", "MarianMTModel"), "seq2seq"),
        (saved("t5", "T5WithLMHeadModel"), "seq2seq"),
        (saved("gemma3n", "Gemma3nForConditionalGeneration", audio_config={}), "vision"),
    ],
)
def test_generative_models_of_unusual_classes_keep_their_family(checkpoint, files, family):
    assert find_family(checkpoint("model", files)).name == family


# In each layout, what stands between « and » is what --add must insert.
BLOCK = """\
# Mine, café
applications:
  - name: modelyard
    import_path: deployments.app:build
    args:
      models:
        zeta: &usual   # the default
          family: 'causal'
          source: org/zeta
        alpha:
          <<: *usual  # the same

          # gpus: 1«
        new:
          family: handler
          source: SOURCE»

      # Limits
      limits: {n: 2}
"""
WIDE = """\
applications:
-   import_path: other:app
-   import_path: deployments.app:build
    args:
        models:
            old:
                family: causal
                source: org/old
                revision:«
            new:
                family: handler
                source: SOURCE»"""
START = "applications:\n- import_path: deployments.app:build\n  args:\n    models:"
OLD = "{family: causal, source: org/old}"
NEW_BLOCK = "«\n      new:\n        family: handler\n        source: SOURCE»"
NEW_FLOW = "new: {family: handler, source: SOURCE}"
LAYOUTS = {
    "comments": BLOCK,
    "windows": "\ufeff" + BLOCK.replace("\n", "\r\n"),
    "wide, without a final newline": WIDE,
    "alias last": f"x-old: &old {OLD}\n{START}\n      old: *old{NEW_BLOCK}\n...\n",
    "folded last": f"{START}\n      old:\n        family: causal\n        source: >-\n          org/old{NEW_BLOCK}\n",
    "anchored": f"x-models: &models\n      old: {OLD}{NEW_BLOCK}\n{START} *models\n",
    "flow": f"{START} {{old: {OLD}«, {NEW_FLOW}»}}  # all\n",
    "flow on lines": f"{START} {{\n      old: {OLD}«,»  # mine«\n      {NEW_FLOW}»\n    }}\n",
    "flow with a last comma": f"{START} {{\n      old: {OLD},  # mine«\n      {NEW_FLOW},»\n    }}\n",
    "json": '{"applications": [{"import_path": "deployments.app:build", "args": {"models": '
    '{"old": {"family": "causal", "source": "org/old"}«, "new": {"family": "handler", "source": "SOURCE"}»}}}]}',
}


def without_new(layout):
    return re.sub("«[^»]*»", "", layout).encode()


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_adding_keeps_every_byte_of_the_file(modelyard, layout):
    source = Path(folder("new", {"handler.py": ""})).absolute()
    Path("serve_config.yaml").write_bytes(without_new(layout))
    result = modelyard("init", "--add", "new")
    assert result.stderr.endswith("modelyard apply serve_config.yaml\n")
    assert Path("serve_config.yaml").read_bytes() == re.sub("[«»]", "", layout).replace("SOURCE", str(source)).encode()


def test_adding_keeps_a_link_and_the_files_mode(modelyard):
    real = Path("real.yaml")
    real.write_bytes(without_new(BLOCK))
    real.chmod(0o640)
    Path("serve_config.yaml").symlink_to(real)
    source = folder("a: b, #c", {"handler.py": ""})
    assert modelyard("init", "--add", f"no={source}", source).returncode == 0
    assert list(written()) == ["zeta", "alpha", "no", "a-b-c"]
    assert (Path("serve_config.yaml").is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)
    assert {path.name for path in Path().iterdir()} == {"real.yaml", "serve_config.yaml", source}


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        (BLOCK, ["alpha=zeta"], "already has a model named 'alpha'"),
        (BLOCK, ["zeta"], "already has a model named 'zeta'"),
        (BLOCK, ["good=zeta", "./gone"], "does not exist"),
        (BLOCK, ["new=zeta", "-o", "-"], "--add needs a file"),
        (BLOCK, ["new=zeta", "-o", "gone.yaml"], "cannot read gone.yaml"),
        ("a: [", ["zeta"], "not valid YAML"),
        (BLOCK + BLOCK.partition("applications:\n")[2].replace("usual", "other"), ["new=zeta"], "several modelyard"),
        (f"{START}\n      old:\n        family: causal\n        source: |+\n          a/b\n\n", ["zeta"], "laid out"),
    ],
)
def test_a_refused_addition_leaves_the_file_alone(modelyard, content, arguments, cause):
    folder("zeta", {"handler.py": ""})
    Path("serve_config.yaml").write_bytes(without_new(content))
    result = modelyard("init", "--add", *arguments)
    assert (result.returncode, cause in result.stderr.splitlines()[-1]) == (1, True)
    assert Path("serve_config.yaml").read_bytes() == without_new(content)

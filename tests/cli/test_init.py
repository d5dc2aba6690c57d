import json
import shutil
from pathlib import Path

import pytest
import yaml

from deployments.config.file import read_settings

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
    assert result.stderr.endswith("serve run serve_config.yaml\n")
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

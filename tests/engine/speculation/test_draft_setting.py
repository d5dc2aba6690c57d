"""A draft model that cannot work is refused by name, and one that can is part of its model's version."""

import json
import shutil

import pytest
import yaml

from deployments.cli.check import source_problems
from deployments.config import ConfigError, parse_settings
from deployments.loading.stamps import read_stamps
from deployments.protocol.errors import LoadFailed
from tests.support.architectures import write_text_model
from tests.support.oracle import working


def model_with(text, source="org/model"):
    model = {"family": "causal", "source": str(source)} | yaml.safe_load(text)
    return parse_settings({"models": {"chat": model}}).models["chat"]


@pytest.mark.parametrize("written", ["off", "'off'", "false"])
def test_off_may_be_written_bare(written):
    assert model_with(f"speculation: {written}").speculation == "off"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("speculation: org/small", r"speculation: expected auto, off or \{draft: SOURCE\}, got 'org/small'$"),
        ("speculation: {drfat: org/small}", "speculation: unknown key 'drfat'; did you mean 'draft'"),
        ("{speculation: {draft: org/small}, max_batch: 1}", "needs a `max_batch` above 1"),
        ("{speculation: {draft: org/small}, family: embedding}", "'speculation' would have no effect"),
    ],
)
def test_a_setting_that_cannot_work(text, message):
    with pytest.raises(ConfigError, match=message):
        model_with(text)


@pytest.mark.parametrize(
    ("model", "draft", "message"),
    [
        ("llama", "mt5", "the draft model: 'mt5' is a seq2seq model, and cannot draft for a causal one"),
        ("llama", "bloom", "the draft model runs only through transformers' generate"),
        ("bloom", "llama", "the model runs through transformers' generate, which takes no drafts"),
    ],
)
def test_a_pair_that_cannot_work(model, draft, message, llama, tmp_path):
    [other] = {model, draft} - {"llama"}
    folders = {"llama": llama, other: tmp_path / other}
    write_text_model(other, folders[other])
    with (
        pytest.raises(LoadFailed, match=message),
        working("causal", folders[model], speculation={"draft": str(folders[draft])}),
    ):
        pass


def test_a_draft_with_another_tokenizer(llama, tmp_path):
    file = shutil.copytree(llama, tmp_path / "draft") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(tokenizer))
    with (
        pytest.raises(LoadFailed, match=r"the draft model has another tokenizer: its token \d+ is 'b', not 'a'"),
        working("causal", llama, speculation={"draft": str(file.parent)}),
    ):
        pass


def test_the_drafts_files_are_checked_and_stamped(llama, tmp_path):
    draft = shutil.copytree(llama, tmp_path / "draft")
    model = model_with(f"speculation: {{draft: {draft}}}", llama)
    before = read_stamps(model, {})
    assert source_problems("chat", model, hub=False) == []
    (draft / "model.safetensors").unlink()
    assert read_stamps(model, {}) != before
    [problem] = source_problems("chat", model, hub=False)
    assert problem.startswith("models.chat.speculation.draft: 'draft' holds no weights")

from pathlib import Path

import pytest

CHAT = {"family": "causal", "source": "org/chat"}


def test_the_shipped_config_is_checked_without_ray_or_torch(installed, pytestconfig):
    result = installed("check", pytestconfig.rootpath / "serve_config.yaml", PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0
    assert "is valid. On this machine with" in result.stdout
    deployments = [line.split(":")[0].strip() for line in result.stdout.splitlines() if line.startswith("  ")]
    assert deployments == ["ingress", "images", "t5", "chat", "vision"]
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"ray", "torch", "transformers"}


def test_it_shows_each_models_cpus_and_gpus(modelyard, config):
    path = config({"a": CHAT, "b": CHAT, "small": CHAT | {"gpus": 0, "cpus": 2}}, default_model="b")
    result = modelyard("check", path, "--cpus", 8, "--gpus", 1)
    assert result.stdout.splitlines() == [
        "config.yaml is valid. On 1 node with 8 CPUs and 1 GPU:",
        "",
        "  ingress: 1 replica with 0 CPU",
        "  a: 1 replica with 0.1 CPU and 0.5 GPU (causal, org/chat)",
        "  b: 1 replica with 0.1 CPU and 0.5 GPU (causal, org/chat)",
        "  small: 1 replica with 2 CPU (causal, org/chat)",
        "",
        "Models run on GPUs. Requests that name no model go to 'b'.",
    ]


def test_it_plans_for_a_cluster_and_warns_of_what_cannot_start(modelyard, config):
    path = config({"a": CHAT | {"accelerator_type": "L4", "source": "/mnt/there/only"}, "b": CHAT | {"gpus": 4}})
    result = modelyard("check", path, "--nodes", 3, "--cpus", 8, "--gpus", 2, "--accelerator-type", "L4")
    assert result.returncode == 0
    assert "a: 1 to 6 replicas with 0.1 CPU and 1 GPU of type L4" in result.stdout
    assert "warning: b: no node has 0.1 CPU and 4 GPU" in result.stdout


@pytest.mark.parametrize(
    ("model", "line"),
    [
        (CHAT | {"max_bach": 4}, "models.chat: unknown key 'max_bach'; did you mean 'max_batch'?"),
        ({"family": "causal"}, "models.chat.source: this key is required"),
        (CHAT | {"tokenizer": "./gone"}, "models.chat.tokenizer: the folder {here}/gone does not exist"),
    ],
)
def test_a_mistake_is_one_line(modelyard, config, model, line):
    result = modelyard("check", config({"chat": model}))
    assert (result.returncode, result.stdout, result.stderr) == (1, "", f"modelyard: {line.format(here=Path.cwd())}\n")


@pytest.mark.parametrize("command", ["check", "fetch"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot read"), (b"a: [", "not valid YAML"), (b"\xff\x00\xfe", "not in UTF-8"), (b"", "no application")],
)
def test_a_file_that_is_no_config(modelyard, command, content, cause):
    if content is not None:
        Path("config.yaml").write_bytes(content)
    result = modelyard(command, "config.yaml")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert cause in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "COMMAND"), (["serve"], "'serve'"), (["init"], "SOURCE"), (["check", "a.yaml", "--gpus", "-1"], "--gpus")],
)
def test_wrong_arguments(modelyard, arguments, cause):
    result = modelyard(*arguments)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert cause in line

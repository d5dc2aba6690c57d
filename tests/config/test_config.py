import re
from pathlib import Path

import pytest
import yaml
from pydantic import BaseModel
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from deployments.config import ConfigError, parse_settings
from deployments.config import settings as config
from deployments.config.file import read_settings
from tests.support.server import ROOT

MODEL = {"family": "causal", "source": "org/model"}


def model(**keys):
    return parse_settings({"models": {"m": MODEL | keys}}).models["m"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_bach": 4}, "models.m: unknown key 'max_bach'; did you mean 'max_batch'?"),
        ({"defaults": {"temprature": 1}}, "models.m.defaults: unknown key 'temprature'; did you mean 'temperature'?"),
        ({"defaults": {"max_tokens": 9}}, "did you mean 'max_new_tokens'?"),
        ({"autoscaling": {"min_replica": 1}}, "autoscaling: unknown key 'min_replica'; did you mean 'min_replicas'?"),
        ({"autoscaling": {"min_replicas": 3, "max_replicas": 2}}, "min_replicas (3) is above max_replicas (2)"),
        ({"autoscaling": {"initial_replicas": 0}}, "initial_replicas (0) is below min_replicas (1)"),
        ({"autoscaling": 3}, "models.m.autoscaling: expected keys with values, got 3"),
        ({"defaults": {"top_p": 2}}, "models.m.defaults.top_p: Input should be less than or equal to 1, got 2"),
        (
            {"family": "chat"},
            "models.m.family: Input should be 'seq2seq', 'causal', 'vision', 'embedding', 'classifier' or 'handler', "
            "got 'chat'",
        ),
        ({"source": None}, "models.m.source: this key is required"),
        ({"source": "~nobody-has-this-name/model"}, "models.m.source: there is no home folder"),
        ({"tensor_parallel": 0}, "models.m.tensor_parallel: Input should be greater than 0"),
        ({"tensor_parallel": 2, "gpus": 1}, "each rank takes one whole GPU, so `gpus` may be 2, or 0 for the CPU"),
        ({"tensor_parallel": 2, "gpus": 4}, "`gpus` may be 2, or 0 for the CPU, but not 4"),
        ({"tensor_parallel": 2, "defaults": {"num_beams": 2}}, "(`defaults.num_beams`) does not work with `tensor_"),
        ({"tensor_parallel": 2, "family": "seq2seq"}, "'tensor_parallel' is for causal and vision models"),
        ({"tensor_parallel": 2, "family": "embedding"}, "'tensor_parallel' would have no effect on the embedding"),
        ({"tensor_parallel": 2, "family": "handler"}, "'tensor_parallel' would have no effect on a handler"),
        ({"gpus": 1.5}, "models.m.gpus: 1.5 is neither a share of one GPU"),
        ({"gpus": "0,5"}, "models.m.gpus: Input should be a valid number"),
        ({"max_batch": True}, "'max_batch' must be a number, not true"),
        ({"revision": 1.10}, "models.m.revision: YAML reads this as 1.1, not as text; put it in quotes"),
        ({"family": "handler", "defaults": {"top_k": 1}}, "'defaults' would have no effect on a handler"),
        ({"processor": {"size": 1}}, "'processor' is for the vision family"),
        ({"family": "handler", "adapters": {"a": "./a"}}, "'adapters' would have no effect on a handler"),
        ({"adapters": ["./a"]}, "models.m.adapters: expected a name for each adapter, as in {legal: ./legal}"),
        ({"adapters": "./a"}, "models.m.adapters: expected a name for each adapter"),
        ({"adapters": {"a": None}}, "models.m.adapters: 'a' has no source; write `a: FOLDER` or `a: HUB_ID`"),
        ({"adapters": {"a": {"source": "./a"}}}, "models.m.adapters: 'a' takes nothing but one source"),
        ({"adapters": {"a": ["./a", "./b"]}}, "models.m.adapters: 'a' takes nothing but one source"),
        ({"adapters": {"a": " "}}, "models.m.adapters.a: String should have at least 1 character"),
        ({"adapters": {False: "./a"}}, "YAML reads this as False, not as text; put it in quotes"),
        ({"adapters": {"org/a": "org/a"}}, "models.m.adapters: the name 'org/a' may hold only"),
        ({"adapters": {"ingress": "./a"}}, "models.m.adapters: the name 'ingress' is reserved"),
        ({"adapters": {"m": "./a"}}, "models.m.adapters: 'm' is already the name of a model"),
        ({"adapter_cache_mb": 0}, "models.m.adapter_cache_mb: Input should be greater than 0"),
    ],
)
def test_an_error_names_the_key_and_the_cause(keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        model(**keys)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({}, "models: this key is required"),
        ({"models": [MODEL]}, "models: expected keys with values"),
        ({"models": {"org/model": MODEL}}, "the name 'org/model' may hold only"),
        ({"models": {"images": MODEL}}, "the name 'images' is reserved"),
        ({"models": {3.5: MODEL}}, "models.3.5: YAML reads this as 3.5"),
        (
            {"models": {name: MODEL | {"adapters": {"a": "./a"}} for name in "mn"}},
            "models.n.adapters: 'a' is already the name of an adapter of 'm'",
        ),
        ({"models": {"m": MODEL}, "default_model": "x"}, "default_model: 'x' is not one of m"),
        ({"models": {"m": MODEL}, "images": {"allowed_hosts": ["http://a/"]}}, "'http://a/' would match nothing"),
    ],
)
def test_errors_outside_a_model(args, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        parse_settings(args)


def test_every_fault_gets_its_own_line():
    with pytest.raises(ConfigError) as caught:
        model(max_batch=0, max_queue=-1)
    assert [line.split(":")[0] for line in str(caught.value).splitlines()] == [
        "models.m.max_batch",
        "models.m.max_queue",
    ]


def test_numbers_in_quotes_are_numbers():
    settings = model(
        family="vision",
        gpus="0.5",
        autoscaling={"max_replicas": "4"},
        defaults={"temperature": "0.7"},
        processor={"size": {"longest_edge": "512"}, "do_resize": "false", "mode": "007"},
    )
    assert (settings.gpus, settings.autoscaling.max_replicas, settings.defaults.temperature) == (0.5, 4, 0.7)
    assert settings.processor == {"size": {"longest_edge": 512}, "do_resize": False, "mode": "007"}


def test_empty_keys_are_unset():
    assert model(defaults=None, autoscaling=None, max_batch=None, compat={"reply": None}) == model()


@pytest.mark.parametrize(("stop", "expected"), [("\n", ("\n",)), ([" END", "x"], (" END", "x"))])
def test_stop_is_a_string_or_a_list_and_keeps_its_whitespace(stop, expected):
    assert model(defaults={"stop": stop}).defaults.stop == expected


def test_an_adapter_is_located_as_a_source_is_and_may_be_the_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    models = {"m": MODEL | {"adapters": {"a": "here", 2: "./later", "c": "org/c"}}, "n": MODEL | {"adapters": None}}
    settings = parse_settings({"models": models, "default_model": 2})
    assert list(settings.sources.items()) == [
        ("m", "org/model"),
        ("a", str(tmp_path / "here")),
        ("2", str(tmp_path / "later")),
        ("c", "org/c"),
        ("n", "org/model"),
    ]
    assert [settings.model_of(name) for name in (settings.default, "n", "org/c")] == ["m", "n", None]


@pytest.mark.parametrize(
    ("source", "is_local"),
    [("a.gguf", True), ("files/a.gguf", True), ("files:Q4_0", True), ("org/repo:Q4_0", False), ("o/r/a.gguf", False)],
)
def test_a_gguf_source_is_located(tmp_path, monkeypatch, source, is_local):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "files").mkdir()
    (tmp_path / "files/a.gguf").touch()
    assert model(source=source).source == (str(tmp_path / source) if is_local else source)


def test_folders_become_absolute_and_hub_ids_stay(tmp_path, monkeypatch):
    (tmp_path / "models/mine").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for spelling in ("models/mine", "./models/mine/", "~/models/mine"):
        assert model(source=spelling).source == model(tokenizer=spelling).tokenizer == str(tmp_path / "models/mine")
    assert model(source="./absent").source == str(tmp_path / "absent")
    assert model(source="models/other").source == "models/other"


def test_names_with_dots_and_digits_and_one_source_twice():
    settings = parse_settings({"models": {"qwen3.5-9b": MODEL, 7: MODEL}, "default_model": 7})
    assert (list(settings.models), settings.default) == (["qwen3.5-9b", "7"], "7")


def test_a_file_with_a_byte_order_mark_and_crlf(tmp_path):
    shipped = ROOT / "serve_config.yaml"
    (tmp_path / "c.yaml").write_bytes(b"\xef\xbb\xbf" + shipped.read_bytes().replace(b"\n", b"\r\n"))
    assert read_settings(tmp_path / "c.yaml") == read_settings(shipped)
    assert yaml.safe_load((tmp_path / "c.yaml").read_text()) == yaml.safe_load(shipped.read_text())  # as Serve reads


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "is not valid YAML"),
        ("a: 1\nb:\xa02\nc: 3", "line 2 has a no-break space"),
        ("", "has no application"),
        ("applications: [1]", "has no application"),
    ],
)
def test_a_file_that_is_no_config(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_settings(tmp_path / "c.yaml")
    with pytest.raises(ConfigError, match="cannot read"):
        read_settings(Path(tmp_path / "absent.yaml"))


@pytest.mark.parametrize(
    ("written", "instead", "message"),
    [
        ("        vision:", "        chat:", "chat: this key stands twice, on lines 16 and 19"),
        ("http_options:", "http_option:", "http_option: Serve would ignore this key; did you mean 'http_options'?"),
        ("  host:", "  hosts:", "http_options.hosts: Serve would ignore this key; did you mean 'host'?"),
        ("    args:", "    device: cpu\n    args:", "applications.device: Serve would ignore this key here"),
    ],
)
def test_what_serve_would_drop_in_silence_is_refused(tmp_path, written, instead, message):
    (tmp_path / "c.yaml").write_text((ROOT / "serve_config.yaml").read_text().replace(written, instead))
    with pytest.raises(ConfigError, match=re.escape(message)):
        read_settings(tmp_path / "c.yaml")


def test_all_of_serves_own_keys_pass_and_so_do_anchors(tmp_path):
    def keys(schema):
        return ", ".join(f"{key}: null" for key in schema.model_fields if key not in stated)

    stated = ("applications", "http_options", "import_path", "args")
    (tmp_path / "c.yaml").write_text(f"""{{
        common: &common {{family: causal, source: org/model, max_batch: 4}},
        {keys(ServeDeploySchema)}, http_options: {{{keys(HTTPOptionsSchema)}}},
        applications: [{{{keys(ServeApplicationSchema)}, import_path: "deployments.app:build",
            args: {{models: {{a: *common, b: {{<<: *common, max_batch: 8}}}}}}}}]
    }}""")
    [settings] = read_settings(tmp_path / "c.yaml")
    assert [model.max_batch for model in settings.models.values()] == [4, 8]


def test_an_encoding_that_serve_cannot_read_is_named(tmp_path):
    (tmp_path / "c.yaml").write_text((ROOT / "serve_config.yaml").read_text(), encoding="utf-16")
    with pytest.raises(ConfigError, match="is not in UTF-8"):
        read_settings(tmp_path / "c.yaml")


def test_autoscaling_has_serves_own_fields():
    assert set(config.Autoscaling.model_fields) == {
        name for name in AutoscalingConfig.model_fields if "smoothing" not in name
    }


SECTIONS = {
    "Top level": config.Settings,
    "A model": config.ModelSettings,
    "`compat`": config.Compat,
    "`autoscaling`": config.Autoscaling,
    "`images`": config.ImageSettings,
    "`ingress`": config.IngressSettings,
}


@pytest.mark.parametrize("heading", SECTIONS)
def test_the_reference_lists_every_key_with_its_default(heading):
    text = (ROOT / "docs/configuration.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    documented = dict(re.findall(r"^\| `(\w+)` \| ([^|]*?) ?\|", text, re.MULTILINE))
    fields = SECTIONS[heading].model_fields
    assert set(documented) == set(fields)
    for key, field in fields.items():
        if field.is_required():
            assert documented[key] == "required"
        elif field.default is None or field.default in ({}, ()) or isinstance(field.default, BaseModel):
            assert not documented[key].startswith("`"), key  # described in words
        else:
            assert yaml.safe_load(documented[key].strip("`")) == field.default, key

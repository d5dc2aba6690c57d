"""What a rank reads of a checkpoint, and what is refused before it reads any."""

import json

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from deployments.config import ModelSettings
from deployments.loading.checks import find_problems
from deployments.loading.model import load_model
from deployments.loading.sharding.cuts import Shard
from deployments.loading.sharding.plan import plan_shard
from deployments.protocol.errors import LoadFailed
from deployments.worker.sharded import ShardedWorker
from tests.support.architectures import ARCHITECTURES, LAYERS
from tests.support.checkpoints import edit_json


@given(st.integers(1, 8), st.integers(1, 8), st.data())
def test_every_query_head_finds_its_own_keys(shared, group, data):
    heads = shared * group
    size = data.draw(st.sampled_from([size for size in range(1, heads + 1) if heads % size == 0]))
    read = []
    for rank in range(size):
        own = Shard(rank, size).shared_heads(heads, shared)
        read += [head for head in own for _ in range(heads // size // len(own))]
        if shared % size == 0 or size % shared == 0:
            assert len(own) == max(shared // size, 1)
    assert read == [head // group for head in range(heads)]


@given(st.integers(1, 16), st.integers(16, 5000))
def test_the_parts_make_up_the_whole(size, total):
    parts = [Shard(rank, size).part(total) for rank in range(size)]
    assert [index for part in parts for index in part] == list(range(total))
    assert max(map(len, parts)) - min(map(len, parts)) <= (8 if total % size else 0) and all(parts)


def save(name, folder, **options):
    model_type, _, stated = ARCHITECTURES[name]
    config = hf.AutoConfig.for_model(model_type, **stated | {"vocab_size": 128} | options)
    (model := hf.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return model


def shards_of(folder, size):
    settings = ModelSettings(family="causal", source=str(folder), tensor_parallel=size)
    return [load_model(settings, "cpu", shard=Shard(rank, size)) for rank in range(size)]


@pytest.mark.parametrize("stored", ["as transformers saves it", "stacked", "pickled", "tied"])
@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3.5-moe", "deepseek-v3"])
def test_a_rank_holds_its_part_of_each_weight_and_no_more(name, stored, tmp_path):
    whole = save(name, tmp_path, tie_word_embeddings=stored == "tied")
    if stored == "stacked":
        whole.save_pretrained(tmp_path, save_original_format=False)
    elif stored == "pickled":
        (tmp_path / "model.safetensors").unlink()
        torch.save(whole.state_dict(), tmp_path / "pytorch_model.bin")
    for model in shards_of(tmp_path, 2):
        cuts = model.sharding.plan.cuts
        assert {"lm_head.weight", "model.layers.1.mlp.experts.down_proj"} <= cuts.keys()
        for key, weight in whole.named_parameters(remove_duplicate=False):
            own = model.get_parameter(key)
            assert torch.equal(own, cuts[key].take(weight) if key in cuts else weight), key
            if key in cuts and (key, stored) != ("lm_head.weight", "tied"):
                assert own.untyped_storage().nbytes() == own.nbytes < weight.nbytes or "in_proj_qkv" in key, key


def test_shared_experts_are_cut_although_transformers_plan_leaves_them_whole():
    with torch.device("meta"):
        model = hf.Qwen2MoeForCausalLM(hf.Qwen2MoeConfig(**LAYERS))
    plan = plan_shard(model, Shard(0, 2))
    assert {"model.layers.0.mlp.experts", "model.layers.0.mlp.shared_expert.down_proj"} <= set(plan.partial)
    assert sorted(plan.blocks)[:2] == ["model.layers.0.mlp", "model.layers.0.self_attn"]


def test_a_weight_that_is_larger_than_the_config_says_is_not_cut_to_fit(tmp_path):
    save("llama", tmp_path)
    edit_json(tmp_path / "config.json", intermediate_size=64)
    with pytest.raises(LoadFailed, match=r"shapes that config\.json implies: model\.layers\.0\.mlp"):
        shards_of(tmp_path, 2)


LLAMA = LAYERS | {"model_type": "llama"}
LINEAR = ARCHITECTURES["qwen3.5-moe"][2] | {"model_type": "qwen3_5_moe_text"}
OWN_CODE = {"model_type": "own", "auto_map": {"AutoModelForCausalLM": "own.Model", "AutoConfig": "own.Config"}}
GPTQ = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32}}
NO_PLAN = "no plan for {} that gives each rank its own heads and features, so the only tensor_parallel that works is 1"


@pytest.mark.parametrize(
    ("config", "ranks", "cause"),
    [
        (LLAMA, 3, "the model's 4 attention heads do not divide among 3 ranks; tensor_parallel may be 1, 2, 4"),
        (LLAMA, 8, "tensor_parallel may be 1, 2, 4"),
        (LINEAR, 4, "and 2 heads of linear attention do not divide among 4 ranks; tensor_parallel may be 1, 2"),
        ({"model_type": "gpt2"}, 2, NO_PLAN.format("gpt2")),
        (LAYERS | {"model_type": "phi3"}, 2, NO_PLAN.format("phi3")),
        (LLAMA | GPTQ, 2, "tensor_parallel does not work with a quantized checkpoint"),
        (OWN_CODE, 2, "tensor_parallel does not work with a model that runs its own code"),
    ],
)
def test_check_and_the_replica_refuse_it_from_the_config_alone(config, ranks, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = ModelSettings(family="causal", source=str(tmp_path), tensor_parallel=ranks, trust_remote_code=True)
    assert cause in dict(find_problems(settings, hub=False))["tensor_parallel"]
    with pytest.raises(LoadFailed) as failure:
        ShardedWorker("model", settings, None, [])
    assert cause in failure.value.message


def test_an_adapter_as_the_source_is_refused_with_what_to_do(llama, tmp_path):
    described = {"peft_type": "LORA", "base_model_name_or_path": str(llama), "r": 4, "target_modules": ["q_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(described))
    settings = ModelSettings(family="causal", source=str(tmp_path), tensor_parallel=2)
    assert "list it under `adapters`" in dict(find_problems(settings, hub=False))["tensor_parallel"]

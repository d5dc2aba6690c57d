"""A model on real gloo ranks gives what `generate` gives for the whole of it."""

import asyncio
import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import transformers as hf

from deployments.engine.parallel.remote_runner import RemoteRunner
from deployments.engine.scheduler import Scheduler
from deployments.protocol import AdapterSource
from deployments.protocol.errors import InvalidRequest, LoadFailed, Unavailable
from deployments.protocol.requests import Grammar
from tests.support.adapters import base_model, peft_model, write_adapter
from tests.support.architectures import EXPERTS, LAYERS, LENGTHS, write_text_model
from tests.support.checkpoints import BASE_TOKENIZER
from tests.support.drafts import always_draft, assert_some_accepted_and_some_not, write_pair
from tests.support.mixed_adapters import standin
from tests.support.oracle import (
    assert_parity,
    chat_case,
    events_of,
    expected,
    picture,
    reference_model,
    token_cases,
    tokens_of,
    working,
)
from tests.support.ranks import (
    RankPool,
    from_the_cache,
    traffic,
    with_a_norm_in_each_mlp,
    with_steps_by_the_rank,
    with_whole_shared_experts,
    without_compiler,
    without_name_server,
    without_room_for_adapters,
)

pytestmark = pytest.mark.slow

KERNELS = {"compile": True, "within": [without_compiler]}
CASES = token_cases((33, 1, 17))


@pytest.fixture(scope="module")
def pool():
    yield (pool := RankPool(4))
    pool.close()


@pytest.fixture(scope="module")
def odd_llama(tmp_path_factory):
    """On three ranks, one's heads read both key/value heads, and neither the MLP nor the vocabulary divides evenly."""
    folder, tokenizer = tmp_path_factory.mktemp("odd"), hf.AutoTokenizer.from_pretrained(BASE_TOKENIZER)
    sizes = {"hidden_size": 96, "num_attention_heads": 12, "intermediate_size": 100, "vocab_size": len(tokenizer) + 2}
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**LAYERS | sizes, attention_bias=True, mlp_bias=True))
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            bias.data.normal_(std=0.2)
    model.save_pretrained(folder, max_shard_size="10MB")
    tokenizer.save_pretrained(folder)
    return folder


async def tuned(worker):
    while worker.info().compiled == "pending":
        await asyncio.sleep(0.05)
    return worker.info().fast_paths


def cache_mb(source, tokens, ranks):
    """What this many tokens take if each rank stores its own key/value heads, and at least one."""
    config = hf.AutoConfig.from_pretrained(source).get_text_config()
    layers = config.num_hidden_layers - (getattr(config, "layer_types", None) or []).count("linear_attention")
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return tokens * layers * max(config.num_key_value_heads, ranks) * 2 * width * 4 / 2**20


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3-moe", "gemma3", "qwen3_5"])
async def test_ranks_match_generate_with_staggered_arrivals_and_preemption(name, ranks, pool, standins, tmp_path):
    """Two ranks run on the kernels. Four run on plain PyTorch, and have fewer key/value heads than ranks."""
    cases = token_cases(LENGTHS)
    if name == "qwen3_5":
        family, source = "vision", standins / name
        cases.append(await chat_case(source, hf.AutoProcessor.from_pretrained(source), "What?", [picture(1)]))
    else:
        family, source = write_text_model(name, tmp_path), tmp_path
    settings = {"step_tokens": 20, "page_size": 4, "cache_mb": cache_mb(source, 84, ranks)}
    with (
        patch.object(Scheduler, "_preempt", autospec=True, side_effect=Scheduler._preempt) as preempt,
        pool.working(family, source, ranks, **settings, **KERNELS if ranks == 2 else {}) as worker,
    ):
        assert await tuned(worker) == (("cpu_kernels",) if ranks == 2 else ())
        assert worker.load().pages == 84 / 4
        await assert_parity(worker, model := reference_model(family, source), cases, alone=0)
        preempt.reset_mock()
        outgrowing = [replace(case, new_tokens=32) for case in token_cases((15, 16), seed=1)]  # 84 tokens hold only one
        await assert_parity(worker, model, outgrowing, alone=0, at_once=True)
    assert preempt.called


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["gemma3", "deepseek-v3", "qwen3.5-moe"])
async def test_the_compiled_step_holds_the_collectives(name, pool, tmp_path):
    with pool.working(write_text_model(name, tmp_path), tmp_path, 2, compile=True) as worker:
        assert await tuned(worker) == ("cpu_kernels", "compiled_step")
        await assert_parity(worker, reference_model("causal", tmp_path), token_cases(LENGTHS))


async def test_uneven_parts_and_biases_from_the_checkpoint_and_then_from_the_cache(pool, odd_llama):
    for within in ([without_compiler], [without_compiler, from_the_cache]):
        with pool.working("causal", odd_llama, 3, within, compile=True) as worker:
            assert await tuned(worker) == ("cpu_kernels",)
            await assert_parity(worker, reference_model("causal", odd_llama), CASES, alone=0)


@pytest.mark.parametrize(("name", "settings"), [("deepseek", KERNELS), ("qwen3_5", {})])
async def test_eight_adapters_share_a_batch(name, settings, pool, standins, tmp_path):
    mixed = await standin(standins / name, tmp_path)
    with pool.working(mixed.family, mixed.base, 2, **settings) as worker:
        await tuned(worker)
        await mixed.load_all(worker)
        await assert_parity(worker, mixed.oracle, mixed.on_one_prompt, alone=0, at_once=True)


async def test_an_adapter_of_gemmas_embeddings_is_scaled_as_they_are(pool, tmp_path):
    family = write_text_model("gemma3", base := tmp_path / "base")
    folder = write_adapter(family, base, tmp_path / "adapter", 0, target_modules=["embed_tokens"])
    oracle, adapter = peft_model(family, base, folder), AdapterSource("default", str(folder))
    with pool.working(family, base, 2) as worker:
        await assert_parity(worker, oracle, [replace(CASES[0], adapter=adapter)], alone=0)


async def test_a_draft_model_runs_on_the_first_rank(pool, tmp_path):
    family, speculation = write_pair("qwen3.5-moe", tmp_path)
    with pool.working(family, tmp_path / "model", 2, speculation=speculation) as worker:
        always_draft(worker)
        await assert_parity(worker, reference_model(family, tmp_path / "model"), CASES)
        assert_some_accepted_and_some_not(worker)


async def test_int8_is_as_close_to_the_model_as_it_is_without_ranks(pool, llama, reference):
    async def error(worker):
        [event] = await events_of(worker, prompt, request={"echo": True, "logprobs": 0}, max_new_tokens=0)
        return (torch.tensor([token.logprob for token in event.prompt[1:]]) - exact).norm()

    prompt = CASES[0].prompt
    exact = reference(torch.tensor([prompt])).logits[0].log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
    with working("causal", llama, quantize="int8") as whole, pool.working("causal", llama, 2, quantize="int8") as ranks:
        assert 1e-3 < await error(ranks) < 1.5 * await error(whole)


def test_a_block_that_is_no_sum_of_its_parts_is_refused(pool, llama):
    with (
        pytest.raises(LoadFailed, match="its blocks' outputs are not the sums of the ranks' parts"),
        pool.working("causal", llama, 2, [with_a_norm_in_each_mlp]),
    ):
        pass


def test_in_16_bits_the_check_passes_a_mixture_and_notices_an_expert_that_counts_twice(pool, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(BASE_TOKENIZER)
    config = hf.Qwen2MoeConfig(**LAYERS, **EXPERTS, shared_expert_intermediate_size=32, vocab_size=len(tokenizer))
    torch.manual_seed(0)
    hf.Qwen2MoeForCausalLM(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pool.working("causal", tmp_path, 2, dtype="bfloat16") as worker:
        assert worker.info().dtype == "bfloat16"
    with (
        pytest.raises(LoadFailed, match="its blocks' outputs are not the sums of the ranks' parts"),
        pool.working("causal", tmp_path, 2, [with_whole_shared_experts], dtype="bfloat16"),
    ):
        pass


async def test_ranks_that_would_choose_different_steps_finish_an_image_together(pool, standins):
    source = standins / "qwen3_5"
    case = await chat_case(source, hf.AutoProcessor.from_pretrained(source), "What?", [picture(1, (256, 256))])
    with pool.working("vision", source, 2, [with_steps_by_the_rank]) as worker:
        assert worker.loaded.engine.scheduler.step_tokens == 8
        await assert_parity(worker, reference_model("vision", source), [replace(case, new_tokens=3)], alone=0)


async def test_an_adapter_that_one_rank_cannot_hold_fails_alone(pool, llama, reference, tmp_path):
    adapter = AdapterSource("large", str(write_adapter("causal", llama, tmp_path, 0)))
    with pool.working("causal", llama, 2) as worker:
        pool.processes[1].enter(without_room_for_adapters)
        with pytest.raises(Unavailable, match="a rank cannot hold the adapter: OutOfMemoryError"):
            await tokens_of(worker, [5], request={"adapter": adapter})
        await assert_parity(worker, reference, CASES[1:], alone=0)


class TestRequests:
    @pytest.fixture(scope="class")
    @staticmethod
    def worker(pool, llama):
        """With any address but 127.0.0.1 the ranks meet over TCP, as those of a cluster do."""
        with pool.working("causal", llama, 2, [without_name_server], host="127.0.0.2") as worker:
            yield worker

    async def test_a_seed_gives_the_text_of_generate(self, worker, reference):
        stated = {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "top_k": 0, "repetition_penalty": 1.3}
        torch.manual_seed(7)
        tokens, _ = expected(reference, case := CASES[0], worker.loaded.decoding.vocab_size, **stated)
        assert await tokens_of(worker, case.prompt, max_new_tokens=len(tokens), seed=7, **stated) == tokens

    async def test_log_probabilities_of_the_prompt_and_the_reply(self, worker, reference):
        prompt = CASES[0].prompt
        events = await events_of(worker, prompt, request={"echo": True, "logprobs": 2}, max_new_tokens=4)
        found = [*events[0].prompt[1:], *(event.token for event in events)]
        ids = [prompt[0], *(token.id for token in found)]
        exact = reference(torch.tensor([ids])).logits[0].log_softmax(1)[range(len(found)), ids[1:]]
        torch.testing.assert_close(torch.tensor([token.logprob for token in found]), exact, atol=1e-3, rtol=0)

    async def test_a_grammar_holds(self, worker):
        schema = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
        request = {"grammar": Grammar("json", schema | {"additionalProperties": False})}
        events = await events_of(worker, "Say", request=request, max_new_tokens=200, do_sample=True, seed=0)
        assert json.loads("".join(event.text for event in events)) in ({"sure": True}, {"sure": False})

    async def test_a_prefix_is_reused_and_a_step_is_one_call_to_each_rank(self, worker, pool, reference):
        [case] = token_cases([40], seed=5)
        tokens, _ = expected(reference, replace(case, new_tokens=1), worker.loaded.decoding.vocab_size)
        await tokens_of(worker, case.prompt, max_new_tokens=1)
        before = pool.processes[1].run(traffic).result()
        with patch.object(RemoteRunner, "call", autospec=True, side_effect=RemoteRunner.call) as call:
            assert await tokens_of(worker, case.prompt, max_new_tokens=1) == tokens
        steps = [each.args[1:3] for each in call.call_args_list[:3]]
        assert steps == [(0, "start"), (1, "start"), (0, "sample")]
        # Two sums in each layer for the 8 tokens after the two cached pages, and half the logits of one token.
        made = [now - then for now, then in zip(pool.processes[1].run(traffic).result(), before, strict=True)]
        assert made == [2 * 2 + 1, 4 * (2 * 2 * 8 * 64 + reference.config.vocab_size // 2)]

    async def test_beam_search_is_refused_by_name(self, worker):
        with pytest.raises(InvalidRequest, match=r"beam search \(2 beams\) does not work with tensor_parallel"):
            await tokens_of(worker, [5], num_beams=2)

    async def test_an_adapter_whose_output_layer_was_trained_is_refused(self, worker, llama, tmp_path):
        """Only the second rank has the row that differs."""
        model = base_model("causal", llama)
        model.lm_head.weight.data[-1] += 1
        folder = write_adapter("causal", llama, tmp_path, 0, model=model, target_modules=["lm_head"])
        with pytest.raises(Unavailable, match="an adapter with trained embeddings"):
            await tokens_of(worker, [5], request={"adapter": AdapterSource("trained", str(folder))})

"""Vectors and logits against sentence-transformers and transformers, alone and among other requests."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from deployments.protocol import Truncation
from deployments.protocol.errors import InvalidRequest, LoadFailed
from tests.support.checkpoints import BASE_TOKENIZER
from tests.support.pooling import (
    LAYERS,
    MINILM,
    NLI,
    PAIRS,
    RERANKER,
    SENTENCE,
    SST2,
    TEXTS,
    check_in_any_company,
    pool,
    pooling_worker,
    write_random,
)

PACKED, PADDED, ALONE = "Packed", "Padded", "Alone"
DECODER = LAYERS | {"num_key_value_heads": 2, "head_dim": 16, "tokenizer": BASE_TOKENIZER}
LONGROPE = {
    "original_max_position_embeddings": 40,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
}
BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
RANDOM = {
    "qwen3": ("qwen3", PACKED, DECODER),
    "llama-without-padding": ("llama", PACKED, DECODER | {"pad_token_id": None}),
    "gpt2": ("gpt2", PACKED, {"n_embd": 32, "n_layer": 2, "n_head": 4, "tokenizer": BASE_TOKENIZER}),
    "xlm-roberta": ("xlm-roberta", PACKED, LAYERS | {"tokenizer": NLI, "max_position_embeddings": 514}),
    "mistral-with-a-long-window": ("mistral", PADDED, DECODER | {"sliding_window": 100}),
    "modernbert": ("modernbert", PADDED, LAYERS | {"local_attention": 16, "cls_token_id": 101, "sep_token_id": 102}),
    "deberta": ("deberta-v2", PADDED, LAYERS | {"relative_attention": True, "pooler_hidden_size": 32}),
    "xlnet": ("xlnet", PADDED, {"d_model": 32, "n_layer": 2, "n_head": 4, "d_inner": 32, "initializer_range": 0.2}),
    "phi3-longrope": ("phi3", ALONE, LAYERS | LONGROPE | {"tokenizer": BASE_TOKENIZER}),
    "convbert": ("convbert", ALONE, LAYERS | {"embedding_size": 32}),  # its convolutions read the padding
}
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
LONG = SENTENCE * 40
on_both_paths = pytest.mark.parametrize("kernels", [False, True], ids=["plain", "kernels"])


def layout_of(worker):
    return type(worker.loaded.runner.layout).__name__


def one_by_one(source, inputs, head="AutoModelForSequenceClassification"):
    model, tokenizer = getattr(hf, head).from_pretrained(source), hf.AutoTokenizer.from_pretrained(source)
    encoded = [tokenizer(*([each] if isinstance(each, str) else each), return_tensors="pt") for each in inputs]
    with torch.no_grad():
        return [model(**each)[0][0].numpy() for each in encoded]


@pytest.mark.parametrize(
    ("source", "layout"),
    [(MINILM, PACKED), ("intfloat/e5-small-v2", PACKED), ("sentence-transformers/all-mpnet-base-v2", PADDED)],
)
async def test_published_embedding_models(source, layout, two_threads):
    oracle = SentenceTransformer(source, device="cpu")
    expected = oracle.encode([*TEXTS, "", LONG])
    for kernels in (False, True):
        with pooling_worker("embedding", source, compile=kernels) as worker:
            assert (layout_of(worker), worker.info().max_context) == (layout, oracle.max_seq_length)
            assert ("PackedLinearGelu" in str(worker.loaded.model)) == kernels
            await check_in_any_company(worker, [*TEXTS, ""], expected[:-1])
            np.testing.assert_allclose(await pool(worker, [LONG], truncation=Truncation()), expected[-1:], atol=1e-4)


@on_both_paths
async def test_the_published_cross_encoder(kernels, two_threads):
    oracle = CrossEncoder(RERANKER, device="cpu")
    with pooling_worker("classifier", RERANKER, compile=kernels) as worker:
        assert layout_of(worker) == PACKED
        await check_in_any_company(worker, PAIRS, oracle.predict(PAIRS)[:, None])
        cut = await pool(worker, [("Bees?", LONG)], truncation=Truncation())
        np.testing.assert_allclose(cut[0], oracle.predict([("Bees?", LONG)]), atol=1e-4)


@on_both_paths
async def test_the_published_classifier(kernels, two_threads):
    inputs = [*TEXTS, PAIRS[0]]
    with pooling_worker("classifier", SST2, compile=kernels) as worker:
        assert layout_of(worker) == PACKED
        await check_in_any_company(worker, inputs, one_by_one(SST2, inputs))


@pytest.mark.parametrize("name", RANDOM)
async def test_random_embedding_models(name, tmp_path):
    model_type, layout, options = RANDOM[name]
    source = write_random(tmp_path, model_type, **options)
    last_token = model_type in ("qwen3", "llama", "gpt2", "mistral", "phi3")
    expected = [each[-1] if last_token else each.mean(axis=0) for each in one_by_one(source, TEXTS, "AutoModel")]
    for kernels in (False, True):
        with pooling_worker("embedding", source, compile=kernels) as worker:
            assert layout_of(worker) == layout
            await check_in_any_company(worker, TEXTS, expected)


@pytest.mark.parametrize("name", [*RANDOM, "bart"])
async def test_random_classifiers(name, tmp_path):
    model_type, layout, options = RANDOM.get(name) or ("bart", PADDED, BART | {"tokenizer": NLI, "init_std": 0.2})
    source = write_random(tmp_path, model_type, head="AutoModelForSequenceClassification", num_labels=3, **options)
    layout = ALONE if name == "xlnet" else layout  # its head reads the last position, which may be padding
    inputs = [*TEXTS, *PAIRS[:2], "It ends in padding <|im_end|>"]
    with pooling_worker("classifier", source, compile=True) as worker:
        assert layout_of(worker) == layout
        await check_in_any_company(worker, inputs, one_by_one(source, inputs))


@pytest.mark.parametrize("template", [None, TEMPLATE], ids=["plain", "chat-template"])
async def test_a_decoder_saved_by_sentence_transformers(template, tmp_path):
    base = write_random(tmp_path / "base", "qwen3", head="AutoModelForCausalLM", chat_template=template, **DECODER)
    oracle = SentenceTransformer(base, device="cpu", prompts={"query": "Find a passage: "})
    with pooling_worker("embedding", base) as worker:
        await check_in_any_company(worker, TEXTS, oracle.encode(TEXTS))
    oracle.max_seq_length = 200
    oracle.append(modules.Normalize()).save(saved := str(tmp_path / "saved"), create_model_card=False)
    with pooling_worker("embedding", saved, compile=True) as worker:
        assert layout_of(worker) == PACKED
        options = {"prompt_name": "query", "truncation": Truncation()}
        await check_in_any_company(worker, [*TEXTS, LONG], oracle.encode_query([*TEXTS, LONG]), **options)


@pytest.mark.parametrize("include_prompt", [True, False])
async def test_every_pooling_mode_and_layer(include_prompt, tmp_path):
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    parts = [
        modules.Transformer(write_random(tmp_path / "base", "bert", **LAYERS)),
        modules.Pooling(32, modes, include_prompt=include_prompt),
        modules.Dense(6 * 32, 48, use_residual=True),
        modules.Dropout(0.5),
        modules.LayerNorm(48),
        modules.Normalize(),
        modules.Dense(48, 24, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    prompts = {"prompts": {"query": "Ask this: ", "document": "text: "}, "default_prompt_name": "document"}
    oracle = SentenceTransformer(modules=parts, device="cpu", truncate_dim=16, **prompts)
    oracle.save(saved := str(tmp_path / "saved"), create_model_card=False, safe_serialization=include_prompt)
    with pooling_worker("embedding", saved) as worker:
        assert (worker.info().dimensions, worker.info().prompt_names) == (16, ("document", "query"))
        await check_in_any_company(worker, TEXTS, oracle.encode(TEXTS))
        await check_in_any_company(worker, TEXTS, oracle.encode_query(TEXTS), prompt_name="query")
        shorter = oracle.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
        np.testing.assert_allclose(await pool(worker, TEXTS, dimensions=8), shorter, atol=1e-4)


async def test_an_older_checkpoint_with_the_encoder_of_t5_and_lower_case(tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}
    source = write_random(tmp_path, "t5", head="AutoModelForTextEncoding", tokenizer="google/flan-t5-small", **sizes)
    (tmp_path / "1_Pooling").mkdir()
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    files = {
        "modules.json": [
            {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
            {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
        ],
        "sentence_bert_config.json": {"max_seq_length": 160, "do_lower_case": True},
        "1_Pooling/config.json": {"word_embedding_dimension": 32} | flags,
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    with pooling_worker("embedding", source, compile=True) as worker:
        expected = SentenceTransformer(source, device="cpu").encode([*TEXTS, LONG])
        await check_in_any_company(worker, [*TEXTS, LONG], expected, truncation=Truncation())


async def test_a_cross_encoder_saved_by_sentence_transformers(tmp_path):
    base = write_random(tmp_path / "base", "bert", head="AutoModelForSequenceClassification", num_labels=1, **LAYERS)
    prompts = {"prompts": {"query": "Ask: "}, "default_prompt_name": "query"}
    oracle = CrossEncoder(base, device="cpu", max_length=64, activation_fn=torch.nn.Identity(), **prompts)
    oracle.save(saved := str(tmp_path / "saved"), create_model_card=False)
    with pooling_worker("classifier", saved) as worker:
        assert (worker.info().max_context, worker.info().classifier.rerank_activation) == (64, "none")
        await check_in_any_company(worker, PAIRS, oracle.predict(PAIRS)[:, None], truncation=Truncation())


async def test_a_chat_template_is_for_reranking_and_only_if_it_shows_the_pair(tmp_path):
    options = DECODER | {"head": "AutoModelForSequenceClassification", "num_labels": 1}
    source = write_random(tmp_path / "pairs", "qwen3", chat_template=TEMPLATE, **options)
    expected = CrossEncoder(source, device="cpu", activation_fn=torch.nn.Identity()).predict(PAIRS)
    with pooling_worker("classifier", source) as worker:
        await check_in_any_company(worker, PAIRS, expected[:, None], task="rerank")
        await check_in_any_company(worker, TEXTS, one_by_one(source, TEXTS))
    only_users = TEMPLATE.replace("in messages", "in messages if m.role == 'user'")
    source = write_random(tmp_path / "chats", "qwen3", chat_template=only_users, **options)
    with pooling_worker("classifier", source) as worker:
        await check_in_any_company(worker, PAIRS, one_by_one(source, PAIRS), task="rerank")


async def test_a_classifier_without_a_second_type_id_refuses_only_pairs(tmp_path):
    source = write_random(tmp_path, "roberta", head="AutoModelForSequenceClassification", type_vocab_size=1, **LAYERS)
    with pooling_worker("classifier", source) as worker:
        await check_in_any_company(worker, TEXTS, one_by_one(source, TEXTS))
        with pytest.raises(InvalidRequest, match="is a pair of texts, and this model reads only one"):
            await pool(worker, PAIRS)


async def test_a_masked_model_is_averaged_and_has_no_use_for_its_positions_before_padding(tmp_path):
    options = LAYERS | {"tokenizer": NLI, "max_position_embeddings": 66}
    source = write_random(tmp_path, "roberta", head="AutoModelForMaskedLM", **options)
    oracle = SentenceTransformer(source, device="cpu")
    oracle.max_seq_length = 64
    with pooling_worker("embedding", source) as worker:
        await check_in_any_company(worker, [*TEXTS, LONG], oracle.encode([*TEXTS, LONG]), truncation=Truncation())
    with pytest.raises(LoadFailed, match="max_context is 65, but the model has positions for 64"):
        pooling_worker("embedding", source, max_context=65).__enter__()


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantize": "int8", "compile": True}])
async def test_narrower_weights_stay_batched_and_close(settings):
    with pooling_worker("embedding", MINILM, **settings) as worker:
        assert layout_of(worker) == PACKED
        found = await pool(worker, TEXTS)
    assert (found * SentenceTransformer(MINILM, device="cpu").encode(TEXTS)).sum(axis=1).min() > 0.995

"""The routes of embedding models and classifiers, over real models and beside the libraries that define the results."""

import json

import httpx
import numpy as np
import pytest
from huggingface_hub import InferenceClient, constants
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

from tests.api.damage import damage, seeded
from tests.api.scripted import MODELS, USER, connect
from tests.support.local import serve_locally
from tests.support.pooling import LAYERS, MINILM, NLI, PAIRS, RERANKER, SENTENCE, SST2, TEXTS, write_random

QUERY, LONG = PAIRS[0][0], SENTENCE * 40 + "The end."
LABELS = ["insects", "cinema", "weather"]
CLASSIFY = "AutoModelForSequenceClassification"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    def random(**options):
        return write_random(tmp_path_factory.mktemp("random"), "bert", **LAYERS, **options)

    return {
        "embedder": MINILM,
        "bare": random(),
        "reranker": RERANKER,
        "sentiment": SST2,
        "nli": NLI,
        "tags": random(head=CLASSIFY, num_labels=3, problem_type="multi_label_classification"),
        "regression": random(head=CLASSIFY, num_labels=1, problem_type="regression"),
    }


@pytest.fixture(scope="module")
def served(sources):
    families = {"embedder": "embedding", "bare": "embedding"}
    models = {name: {"family": families.get(name, "classifier"), "source": each} for name, each in sources.items()}
    models["cutting"] = models["bare"] | {"auto_truncate": True, "max_context": 16}
    with serve_locally({"models": models, "limits": {"texts": 40}}) as url, httpx.Client(base_url=url) as client:
        client.timeout = 120
        yield client


@pytest.fixture(scope="module")
def post(served):
    def send(path, body, status=200):
        reply = served.post(path, json=body)
        assert reply.status_code == status, reply.text
        return reply.json()

    return send


@pytest.fixture
def hub(served, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)  # offline, the hub's client refuses loopback too
    return lambda name: InferenceClient(str(served.base_url.join(f"/models/{name}")), api_key="unused")


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def assert_same_labels(found, expected):
    assert [each["label"] for each in found] == [each["label"] for each in expected]
    assert_close([each["score"] for each in found], [each["score"] for each in expected])


def test_each_route_normalizes_as_its_dialect_does(post, sources):
    plain = SentenceTransformer(sources["bare"], device="cpu").encode(TEXTS)
    unit = plain / np.linalg.norm(plain, axis=1, keepdims=True)
    assert_close(post("/models/bare/embed", {"inputs": TEXTS}), unit)
    assert_close(post("/embed", {"model": "bare", "inputs": TEXTS[0], "normalize": False}), plain[:1])
    assert_close(post("/models/bare", {"inputs": TEXTS}), plain)
    assert_close(
        post("/models/bare/pipeline/feature-extraction?normalize=true&truncate_prompt_tokens=-1", {"inputs": TEXTS[0]}),
        unit[0],
    )
    reply = post("/v1/embeddings", {"model": "bare", "input": TEXTS, "dimensions": 8})
    assert_close([item["embedding"] for item in reply["data"]], plain[:, :8])
    compared = {"inputs": {"source_sentence": TEXTS[0], "sentences": TEXTS}}
    assert_close(post("/models/bare/pipeline/sentence-similarity", compared), unit @ unit[0])


@pytest.mark.parametrize("name", ["sentiment", "reranker", "tags", "regression"])
def test_text_classification_is_that_of_the_pipeline(post, hub, sources, name):
    oracle = pipeline("text-classification", sources[name], device="cpu")
    inputs = [*TEXTS, {"text": QUERY, "text_pair": ""}, {"text": QUERY, "text_pair": SENTENCE}]
    expected = oracle(inputs, top_k=None)
    batch = post(f"/models/{name}/predict", {"inputs": [*([text] for text in TEXTS), [QUERY, ""], [QUERY, SENTENCE]]})
    for found in (post(f"/models/{name}", {"inputs": inputs}), batch):
        for row, labels in zip(found, expected, strict=True):
            assert_same_labels(row, labels)
    assert_same_labels(hub(name).text_classification(TEXTS[0]), expected[0])
    assert_same_labels(post("/predict", {"model": name, "inputs": [QUERY, SENTENCE]}), expected[-1])
    raw = oracle([TEXTS[0]], top_k=None, function_to_apply="none")[0]
    assert_same_labels(hub(name).text_classification(TEXTS[0], top_k=1, function_to_apply="none"), raw[:1])
    assert_same_labels(post(f"/models/{name}/predict", {"inputs": TEXTS[0], "raw_scores": True}), raw)


def test_zero_shot_is_that_of_the_pipeline(post, hub):
    oracle = pipeline("zero-shot-classification", NLI, device="cpu")

    def expected(text, labels, **options):
        result = oracle(text, labels, **options)
        return [{"label": name, "score": score} for name, score in zip(result["labels"], result["scores"], strict=True)]

    cases = [(LABELS, {}), (LABELS[:1], {}), (LABELS, {"multi_label": True, "hypothesis_template": "It is about {}."})]
    for labels, options in cases:
        found = hub("nli").zero_shot_classification(SENTENCE, labels, **options)
        assert_same_labels(found, expected(SENTENCE, labels, **options))
    body = {"inputs": [TEXTS[0], LONG], "parameters": {"candidate_labels": "insects, cinema", "truncation": True}}
    for text, found in zip(body["inputs"], post("/models/nli", body), strict=True):
        assert_same_labels(found, expected(text, LABELS[:2]))


def test_reranking_in_each_spelling(post):
    oracle = CrossEncoder(RERANKER, device="cpu")
    logits = oracle.predict(PAIRS)
    order = np.argsort(-logits).tolist()
    body = {"model": "reranker", "query": QUERY, "documents": [TEXTS[0], *({"text": each} for each in TEXTS[1:])]}
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        results = post(path, body)["results"]
        assert [(each["index"], each["document"]["text"]) for each in results] == [(i, TEXTS[i]) for i in order]
        assert_close([each["relevance_score"] for each in results], logits[order])
    [best] = post("/v1/rerank", body | {"top_n": 1, "return_documents": False})["results"]
    assert best.keys() == {"index", "relevance_score"}

    ranks = post("/models/reranker/rerank", {"query": QUERY, "texts": TEXTS, "return_text": True})
    assert [(each["index"], each["text"]) for each in ranks] == [(row, TEXTS[row]) for row in order]
    assert_close([each["score"] for each in ranks], 1 / (1 + np.exp(-logits[order])))
    raw = post("/models/reranker/rerank", {"query": QUERY, "texts": TEXTS, "raw_scores": True})
    assert_close([each["score"] for each in raw], logits[order])
    [cut] = post("/v2/rerank", body | {"documents": [LONG], "max_tokens_per_doc": 5})["results"]
    assert_close(cut["relevance_score"], oracle.predict((QUERY, "Bees find their way home")))
    from_end = {"documents": [LONG], "max_tokens_per_doc": 3, "truncation_direction": "left"}
    assert_close(
        post("/v2/rerank", body | from_end)["results"][0]["relevance_score"], oracle.predict((QUERY, "The end."))
    )
    assert_close(
        post("/v2/rerank", body | {"documents": [""]})["results"][0]["relevance_score"], oracle.predict((QUERY, ""))
    )


@pytest.mark.parametrize(
    ("model", "options", "kept"),
    [
        ("cutting", {}, slice(14)),
        ("cutting", {"truncation_direction": "Left"}, slice(-14, None)),
        ("bare", {"truncate": True}, slice(510)),
        ("bare", {"truncate_prompt_tokens": -1}, slice(510)),
        ("bare", {"truncate_prompt_tokens": 10}, slice(8)),
    ],
)
def test_truncation_keeps_the_special_tokens_of_texts_and_of_ids(post, model, options, kept):
    def embed(given, **more):
        return post("/v1/embeddings", {"model": model, "input": given} | more)["data"][0]["embedding"]

    words = ["one", "two", "three", "four", "five", "six", "seven"] * 100
    ids = [2028, 2048, 2093, 2176, 2274, 2416, 2698] * 100
    expected = embed(" ".join(words[kept]))
    assert_close(embed(" ".join(words), **options), expected)
    assert_close(embed(" ".join(words * 500), **options), expected)  # only its start or its end is tokenized
    assert_close(embed([101, *ids, 102], **options), expected)
    assert_close(embed(ids, add_special_tokens=True, **options), expected)


ZERO_SHOT = {"inputs": "a", "candidate_labels": ["x", "y"]}
REFUSED = [
    ("embedder/v1/embeddings", {"input": ["a", LONG]}, "`input.1` has 725 tokens, but this model's maximum context"),
    ("embedder/v1/embeddings", {"input": [[101, *[5] * 300, 102]]}, "`input.0` has 302 tokens"),
    ("embedder/embed", {"inputs": ["a", "b", LONG]}, "`inputs.2` has 725 tokens"),
    ("embedder/embed", {"inputs": LONG * 100}, "`inputs` has more than 256 tokens"),
    ("embedder/embed", {"inputs": " " * 70_000 + "a", "truncate": True}, "`inputs` has 70001 characters"),
    ("embedder", {"inputs": {"source_sentence": "a", "sentences": [LONG]}}, "`inputs.sentences.0` has 725 tokens"),
    ("cutting/embed", {"inputs": LONG, "truncate": False}, "maximum context length is 16"),
    ("reranker/v1/rerank", {"query": "a", "documents": ["b", LONG]}, "`documents.1` has 727 tokens"),
    ("reranker/rerank", {"query": "a", "texts": [LONG]}, "`texts.0` has 727 tokens"),
    ("sentiment/predict", {"inputs": [["a"], [LONG]]}, "`inputs.1` has 725 tokens"),
    ("nli", ZERO_SHOT | {"inputs": ["a", LONG]}, "`inputs.1` has"),
    ("nli", {"inputs": "a", "candidate_labels": [LONG], "truncate": True}, "`inputs` cannot be cut to 512 tokens"),
    ("embedder/embed", {"inputs": "a b c", "truncate_prompt_tokens": 1}, "cannot be cut to 1 tokens"),
    ("embedder/embed", {"inputs": "a b c", "truncate_prompt_tokens": 2}, "cannot be cut to 2 tokens"),
    ("embedder/embed", {"inputs": "a", "truncate_prompt_tokens": 9, "truncate": False}, "another forbids it"),
    ("embedder/embed", {"inputs": "a", "truncate_prompt_tokens": 0}, "must be above 0, or -1"),
    ("embedder/pipeline/sentence-similarity", {"inputs": "a"}, "`inputs`: Input should be an object"),
    ("embedder/v1/embeddings", {"input": [[9906, 1917]]}, "set `check_embedding_ctx_length=False`"),
    ("embedder/v1/embeddings", {"input": [101, 40_000, 102]}, "has the token 40000, but the model has 30522"),
    ("embedder/v1/embeddings", {"input": "", "add_special_tokens": False}, "`input` is empty"),
    ("embedder/v1/embeddings", {"input": []}, "`input` is empty"),
    ("embedder/v1/embeddings", {"input": ["a", None]}, "`input.1` must be a text or a list of token ids"),
    ("embedder/v1/embeddings", {"input": ["a"] * 41}, "41 texts, but the limit is 40 (limits.texts)"),
    ("embedder/v1/embeddings", {"input": "a", "dimensions": 385}, "`dimensions` is 385, but 'embedder' has 384"),
    ("embedder/v1/embeddings", {"input": "a", "prompt_name": "query"}, "no prompt 'query'. It has none"),
    ("embedder/v1/embeddings", {"input": "a", "temperature": 1}, "`temperature` is not a parameter"),
    ("reranker/v1/rerank", {"query": "a", "documents": [{"title": "b"}]}, "`documents.0` must be a string, or"),
    ("reranker/v1/rerank", {"query": "a", "documents": "b"}, "`documents` must be a list"),
    ("sentiment/v1/rerank", {"query": "a", "documents": ["b"]}, "has 2 labels (NEGATIVE, POSITIVE). It answers"),
    ("sentiment/predict", {"inputs": ["a", "b", "c"]}, 'A batch is written [["a"], ["b"]]'),
    ("sentiment", {"inputs": [{"text": "a", "pair": "b"}]}, "`inputs.0` must be a string, or a pair"),
    ("sentiment", ZERO_SHOT, "needs an NLI model, with an entailment label; 'sentiment' has NEGATIVE, POSITIVE"),
    ("nli", ZERO_SHOT | {"hypothesis_template": "{0.__class__}"}, "needs one {} for the label"),
    ("nli", ZERO_SHOT | {"inputs": ["a"] * 21}, "42 pairs of a text and a label, but the limit is 40"),
]


@pytest.mark.parametrize(("path", "body", "cause"), REFUSED, ids=[cause[:40] for *_, cause in REFUSED])
def test_a_bad_request_is_told_its_cause(post, path, body, cause):
    error = post(f"/models/{path}", body, 400 if "/v1/" in path else 422)["error"]
    assert cause in (error["message"] if "/v1/" in path else error)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (
            "/v1/embeddings",
            {"model": "chat"},
            ["'chat' generates text", "/v1/chat/completions", "set `model` to: vectors"],
        ),
        ("/v1/rerank", {"model": "vectors"}, ["is an embedding model", "/v1/embeddings, /embed", "to: judge"]),
        ("/embed", {"model": "judge"}, ["'judge' is a classifier", "/v1/rerank, /rerank, /predict"]),
        ("/rerank", {"model": "custom"}, ["handler.py", "only POST /models/custom"]),
        ("/v1/chat/completions", {"model": "vectors", "messages": USER}, ["/v1/embeddings", "to: chat, eyes"]),
        ("/v1/completions", {"model": "judge", "prompt": "a"}, ["is a classifier"]),
        ("/v1/responses", {"model": "judge", "input": "a"}, ["is a classifier"]),
        ("/v1/messages", {"model": "judge", "messages": USER}, ["is a classifier"]),
        ("/v1/messages/count_tokens", {"model": "judge", "messages": USER}, ["is a classifier"]),
        ("/models/vectors/generate", {"inputs": "a"}, ["is an embedding model"]),
        ("/models/vectors/tokenize", {"inputs": "a"}, ["is an embedding model"]),
    ],
)
async def test_a_model_of_another_kind_names_its_own_routes(backend, path, body, words):
    reply = await connect(backend).post(path, json=body)
    assert (reply.status_code, backend.calls) == (400 if path.startswith("/v1") else 422, [])
    assert all(each in reply.text for each in words), reply.text


async def test_a_request_without_a_model_gets_the_only_one_that_fits(backend):
    assert (await connect(backend).post("/embed", json={"inputs": "a"})).status_code == 200
    assert backend.calls[0][0] == "vectors"
    two = connect(backend, models=MODELS | {"more": MODELS["vectors"]})
    assert "set `model` to: vectors, more" in (await two.post("/embed", json={"inputs": "a"})).text


def test_what_the_models_say_of_themselves(served):
    cards = {card["id"]: card for card in served.get("/v1/models").json()["data"]}
    assert (cards["embedder"]["dimensions"], cards["embedder"]["max_model_len"]) == (384, 256)
    assert (cards["sentiment"]["labels"], cards["sentiment"]["dimensions"]) == (["NEGATIVE", "POSITIVE"], None)
    info = served.get("/models/embedder/info").json()
    assert (info["engine"], info["fast_paths"], info["max_input_tokens"]) == ("pooling", ["packed_texts"], 256)


CUT = {"truncate_prompt_tokens": 9, "truncation_direction": "left"}
VALID = {
    "bare/v1/embeddings": {"input": ["a", [101, 102]], "dimensions": 2, "add_special_tokens": True} | CUT,
    "bare": {"inputs": {"source_sentence": "a", "sentences": ["b"]}, "parameters": {"max_length": 5}},
    "bare/embed": {"inputs": ["a"], "normalize": False},
    "regression/v1/rerank": {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, "max_tokens_per_doc": 2},
    "regression/rerank": {"query": "a", "texts": ["b"], "return_text": True} | CUT,
    "tags/predict": {"inputs": [["a"], ["b", "c"]]},
    "tags": {"inputs": ["a", {"text": "b", "text_pair": "c"}], "parameters": {"top_k": 2}},
    "nli": {"inputs": ["a"], "parameters": {"candidate_labels": ["x"], "hypothesis_template": "{}"}},
}


@pytest.mark.parametrize("path", VALID)
def test_the_undamaged_bodies_are_valid(post, path):
    assert post(f"/models/{path}", VALID[path])


@pytest.mark.parametrize("path", VALID)
@settings(seeded, max_examples=60)
@given(data=st.data())
def test_a_damaged_body_gets_an_answer_or_a_stated_error(served, path, data):
    reply = served.post(f"/models/{path}", content=json.dumps(damage(data.draw, VALID[path])))
    assert reply.status_code in (200, 400, 422), reply.text

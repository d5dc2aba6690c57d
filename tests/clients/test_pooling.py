"""The clients of embedding models and rerankers, and the retrieval example of the docs, against real models."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError

from deployments.api.weight import POOLED_TEXTS
from tests.clients.common import AUTHORIZATION, KEY
from tests.support.pooling import MINILM, PAIRS, RERANKER, SENTENCE, TEXTS
from tests.support.server import ROOT

QUERY = PAIRS[0][0]


@pytest.fixture(scope="module")
def oracle():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MINILM, device="cpu")


@pytest.fixture(scope="module")
def vectors(oracle):
    return oracle.encode(TEXTS)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def test_openai(sdk, oracle, vectors):
    def embed(given, **options):
        return [item.embedding for item in sdk.embeddings.create(model="embedder", input=given, **options).data]

    ids = oracle.tokenizer(TEXTS)["input_ids"]
    for given, options in ((TEXTS, {}), (TEXTS, {"encoding_format": "float"}), (ids, {})):  # base64 is its default
        assert_close(embed(given, **options), vectors)
    assert_close(embed(TEXTS[0], user="me") + embed(ids[1]), vectors[:2])
    assert_close(embed(TEXTS, dimensions=64), oracle.encode(TEXTS, truncate_dim=64, normalize_embeddings=True))
    reply = sdk.embeddings.create(model=MINILM, input=TEXTS)
    assert (reply.model, reply.usage.prompt_tokens) == ("embedder", sum(map(len, ids)))
    with pytest.raises(openai.BadRequestError) as refused:
        embed(["short", SENTENCE * 40])
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "input.1")


def test_many_callers_at_once_and_a_list_that_is_offloaded(sdk, vectors):
    long_list = TEXTS[2:3] * POOLED_TEXTS + TEXTS[:1]
    with ThreadPoolExecutor(16) as pool:
        listed, *replies = pool.map(lambda x: sdk.embeddings.create(model="embedder", input=x), [long_list, *TEXTS * 4])
    assert_close([reply.data[0].embedding for reply in replies], np.tile(vectors, (4, 1)))
    assert_close([item.embedding for item in listed.data], vectors[[2] * POOLED_TEXTS + [0]])


def test_huggingface_hub(url, oracle, vectors):
    client = InferenceClient(f"{url}/models/embedder", api_key=KEY)
    assert_close(client.feature_extraction(TEXTS[0]), vectors[0])
    assert_close(client.feature_extraction(TEXTS, normalize=True), vectors)
    assert_close(client.sentence_similarity(TEXTS[0], TEXTS[1:]), oracle.similarity(vectors[:1], vectors[1:])[0])
    long = SENTENCE * 40
    assert_close(client.feature_extraction(long, truncate=True, truncation_direction="right"), oracle.encode(long))
    with pytest.raises(HfHubHTTPError, match=r"`inputs` has \d+ tokens"):
        client.feature_extraction(long)


def test_the_retrieval_example_of_the_docs(url, capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/embeddings.md").read_text(), re.DOTALL)
    exec(example.replace("http://127.0.0.1:8000", url).replace('"unused"', repr(KEY)), variables := {})
    assert variables["best"] == "On Saturdays the library closes at 2 pm."
    assert "2 pm" in capsys.readouterr().out


def test_a_spreadsheet_is_embedded_although_one_row_is_too_long(url, vectors, tmp_path):
    (tmp_path / "in.csv").write_text(f'\ufeffid;text\r\n7;"{TEXTS[0]}"\r\n8;{SENTENCE * 40}\r\n9;no\r\n', newline="")
    command = [sys.executable, "-c", "from deployments.cli.main import main; raise SystemExit(main())", "batch"]
    command += [tmp_path / "in.csv", tmp_path / "out.jsonl", "--url", url, "--model", "embedder"]
    done = subprocess.run(command, env={"MODELYARD_API_KEY": KEY}, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    first, second, third = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert_close([first["output"], third["output"]], vectors[[0, 2]])
    assert (second["custom_id"], second["error"]["code"]) == ("8", "context_length_exceeded")


@pytest.mark.slow
def test_langchain(ray_url, vectors):
    from langchain_huggingface import HuggingFaceEndpointEmbeddings
    from langchain_openai import OpenAIEmbeddings

    options = {"base_url": f"{ray_url}/v1", "api_key": KEY, "model": "embedder", "check_embedding_ctx_length": False}
    from_hub = HuggingFaceEndpointEmbeddings()
    from_hub.client = InferenceClient(f"{ray_url}/models/embedder", api_key=KEY)
    for embeddings in (OpenAIEmbeddings(**options), from_hub):
        assert_close(embeddings.embed_documents(TEXTS), vectors)
        assert_close(embeddings.embed_query(TEXTS[0]), vectors[0])


@pytest.mark.slow
@pytest.mark.parametrize("version", ["Client", "ClientV2"])
def test_cohere(ray_url, version):
    import cohere
    from sentence_transformers import CrossEncoder

    expected = CrossEncoder(RERANKER, device="cpu").rank(QUERY, TEXTS, top_k=3)
    client = getattr(cohere, version)(api_key=KEY, base_url=ray_url)
    results = client.rerank(model="reranker", query=QUERY, documents=TEXTS, top_n=3).results
    assert [result.index for result in results] == [each["corpus_id"] for each in expected]
    assert_close([result.relevance_score for result in results], [each["score"] for each in expected])
    with pytest.raises(cohere.BadRequestError, match="is an embedding model"):
        client.rerank(model="embedder", query=QUERY, documents=TEXTS)


@pytest.mark.slow
def test_a_pooling_model_reports_like_the_others(ray_server):
    with httpx.Client(base_url=ray_server.url, headers=AUTHORIZATION, timeout=300) as client:
        reply = client.post("/models/reranker/rerank", json={"query": QUERY, "texts": TEXTS})
        info = client.get("/models/reranker/info").json()
    assert {"queue", "prefill"} <= set(re.findall(r"(\w+);dur", reply.headers["server-timing"]))
    assert (info["state"], info["engine"], info["labels"]) == ("ready", "pooling", ["LABEL_0"])
    assert re.fullmatch("[0-9a-f]{40}", info["model_sha"])
    wanted = ['requests_total{.*outcome="ok"', 'tokens_total{.*kind="prompt"', "queue_size", "memory_bytes"]

    def is_all_there():
        lines = "\n".join(line for line in ray_server.metrics().splitlines() if 'model="reranker"' in line)
        return all(re.search(f"ray_modelyard_{name}", lines) for name in wanted)

    ray_server.wait_for(is_all_there, 120)

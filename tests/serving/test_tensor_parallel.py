"""Groups of ranks on three nodes with one logical GPU each. Their ranks compute on the CPU, and meet over gloo."""

import psutil
import pytest
import torch
from transformers import AutoTokenizer

from tests.serving.cluster import local_cluster
from tests.serving.operating import Operator
from tests.serving.traffic import Stream, complete, load, text_of
from tests.support.oracle import Case, expected, reference_model
from tests.support.server import kill_tree, running_server, still_running

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = 6  # of 8 tokens. Each of SmolLM2's two requests grows to four, so one is preempted if they overlap.
STREAMED = 300  # tokens


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(3) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def server(cluster, tiny_model):
    common = {"family": "causal", "threads": 1, "speculation": "off"}
    sleepy = {"min_replicas": 0, "look_back_period_s": 2, "upscale_delay_s": 0, "downscale_to_zero_delay_s": 3}
    cache = {"page_size": 8, "cache_mb": PAGES * 8 * 30 * 2 * 3 * 64 * 4 / 2**20}
    models = {
        "tiny": common | {"source": str(tiny_model), "tensor_parallel": 2},
        "smol": common | cache | {"source": SMOLLM, "tensor_parallel": 3, "gpus": 0, "autoscaling": sleepy},
    }
    with running_server({"models": models}, cluster.environment) as server:
        yield server


def ranks_of(server, model):
    """The processes of its one replica's ranks."""
    [group] = Operator(server).report()["models"][model]["ranks"]
    return [psutil.Process(rank["pid"]) for rank in group]


def test_smollm_wakes_on_three_ranks_matches_generate_and_leaves_no_rank_as_it_sleeps(server):
    tokenizer, model = AutoTokenizer.from_pretrained(SMOLLM), reference_model("causal", SMOLLM)
    prompts = [tokenizer(text).input_ids for text in ("The capital of France is", "Once upon a time there was")]
    assert (server.info("smol")["state"], server.info("smol")["tensor_parallel"]) == ("asleep", 3)
    first = Stream(server, "smol", 26, prompt=prompts[0], logprobs=5)
    second = Stream(server, "smol", 24, prompt=prompts[1], logprobs=5)
    assert not first.reading.done()
    ranks = ranks_of(server, "smol")
    assert len(ranks) == 3 and server.info("smol")["max_model_len"] == PAGES * 8
    for stream, prompt, count in zip((first, second), prompts, (26, 24), strict=True):
        tokens, logits = expected(model, Case(prompt, {"input_ids": torch.tensor([prompt])}, [], count), len(tokenizer))
        assert stream.texts()[0] == tokenizer.decode(tokens)
        scored = [choice["logprobs"] for event in stream.events[:-1] for choice in event["choices"]]
        best = [sorted(top.values(), reverse=True) for each in scored if each for top in each["top_logprobs"]]
        torch.testing.assert_close(torch.tensor(best), logits.log_softmax(1).topk(5).values, atol=1e-3, rtol=0)
    server.wait_for(lambda: server.info("smol")["state"] == "asleep" and not still_running(ranks), 120)


def test_a_replica_spans_two_nodes_and_losing_a_rank_or_a_node_loses_no_request(server, cluster):
    assert "tiny   ready   -        1 (2 ranks each)" in Operator(server).status().stdout
    plain, whole = text_of(complete(server, "tiny")), text_of(complete(server, "tiny", max_tokens=STREAMED))
    for lost in ("rank", "node"):
        ranks = ranks_of(server, "tiny")
        nodes = {rank.ppid() for rank in ranks}
        assert len(nodes) == 2 and nodes < cluster.gpu_nodes
        with load(lambda: text_of(complete(server, "tiny")), 2) as texts:
            stream = Stream(server, "tiny", STREAMED)
            kill_tree(ranks[1].pid if lost == "rank" else ranks[1].ppid())
            assert not stream.reading.done()
            assert stream.texts()[0] == whole
        assert set(texts) == {plain}
        assert not still_running(ranks)

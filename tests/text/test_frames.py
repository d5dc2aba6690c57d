"""Our framing and cutting of pairs gives the tokenizer's own result."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from deployments.loading.sentence_config import SentenceConfig
from deployments.protocol import PoolingRequest, Truncation
from deployments.text.pooling import PoolingCodec
from tests.support.checkpoints import BASE_TOKENIZER
from tests.support.pooling import MINILM, NLI, SENTENCE

texts = st.integers(1, 30).map(lambda count: " ".join((SENTENCE * 2).split()[:count]))


@cache
def codec_and_oracle(source):
    tokenizer = AutoTokenizer.from_pretrained(source)
    return PoolingCodec(tokenizer, SentenceConfig(), 512, len(tokenizer), 2), AutoTokenizer.from_pretrained(source)


@pytest.mark.parametrize("source", [MINILM, NLI, BASE_TOKENIZER, "google/flan-t5-small"])
@settings(max_examples=60)
@given(first=texts, second=texts, length=st.integers(6, 60), side=st.sampled_from(["left", "right"]))
def test_a_cut_pair(source, first, second, length, side):
    codec, oracle = codec_and_oracle(source)
    oracle.truncation_side = side
    expected = oracle(first, second, truncation="longest_first", max_length=length)
    found = codec.encode(PoolingRequest("rerank", [(first, second)], ["pair"], Truncation(side, length)), 0)
    assert (found.token_ids, found.type_ids) == (expected["input_ids"], expected.get("token_type_ids"))


def test_a_long_query_is_tokenized_once_and_nothing_is_built_of_what_is_cut_off(monkeypatch):
    codec, _ = codec_and_oracle(MINILM)
    calls, tokenize = [], type(codec._tokenizer).__call__
    monkeypatch.setattr(type(codec._tokenizer), "__call__", lambda *a, **k: calls.append(a[1:]) or tokenize(*a, **k))
    pairs = [("a " * 10_000, f"{row} " * 10_000) for row in range(9)]
    request = PoolingRequest("rerank", pairs, ["pair"] * 9, Truncation(length=8))
    assert [len(codec.encode(request, row)) for row in range(9)] == [8] * 9
    assert calls == [(pairs[0][0],), *((document,) for _, document in pairs)]

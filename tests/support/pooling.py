"""Embedding models and classifiers, real and random, and texts to give them."""

import asyncio
from contextlib import closing, contextmanager

import numpy as np
import torch
import transformers as hf

from deployments.config import ModelSettings
from deployments.protocol import PoolingRequest
from deployments.worker.pooling import PoolingWorker
from tests.support.server import wait_until

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NLI = "cross-encoder/nli-MiniLM2-L6-H768"
SENTENCE = "Bees find their way home by the sun, and tell each other where the flowers are. "
TEXTS = [
    "A wonderful, moving film.",
    SENTENCE * 6,
    "no",
    "  Ünïcödé, 世界 and 🙂 with\nspaces around  ",
    "It spells out [SEP], [PAD], <pad> and </s>.",
    SENTENCE,
    "I want those two hours of my life back.",
]
PAIRS = [("How do bees navigate?", text) for text in TEXTS]
LAYERS = {
    "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
    "initializer_range": 0.2,
}  # fmt: skip


def write_random(folder, model_type, *, head=None, tokenizer=MINILM, chat_template=None, **options):
    """`head` names a class of transformers. By default the model has none."""
    words = hf.AutoTokenizer.from_pretrained(tokenizer)
    words.chat_template = chat_template
    special = {f"{name}_token_id": getattr(words, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    config = hf.AutoConfig.for_model(model_type, **{"vocab_size": len(words)} | special | options)
    torch.manual_seed(0)
    getattr(hf, head or "AutoModel").from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


@contextmanager
def pooling_worker(family, source, device="cpu", **settings):
    """With `compile=True`, it yields once the kernels are in use."""
    model = ModelSettings(family=family, source=str(source), **{"compile": False} | settings)
    with closing(PoolingWorker("model", model, device)) as worker:
        wait_until(lambda: worker.info().compiled != "pending", 600)
        assert worker.info().compiled == ("ready" if model.compile else "off")
        yield worker


async def pool(worker, inputs, task=None, **options):
    task = task or ("classify" if worker.loaded.classifier else "embed")
    request = PoolingRequest(task, inputs, [f"inputs.{row}" for row in range(len(inputs))], **options)
    return (await worker.pool(request)).values


async def check_in_any_company(worker, inputs, expected, **options):
    """Each input alone, all in one request, and each as its own request beside a list and the others."""
    alone = np.concatenate([await pool(worker, [each], **options) for each in inputs])
    listed = await pool(worker, inputs, **options)
    requests = [inputs[::-1], *([each] for each in inputs)]
    backwards, *crowded = await asyncio.gather(*(pool(worker, each, **options) for each in requests))
    for found in (alone, listed, backwards[::-1], np.concatenate(crowded)):
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)

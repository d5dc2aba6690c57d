import pytest

from tests.support.server import ROOT, has_traceback, running_server


@pytest.fixture(scope="module")
def shipped():
    """serve_config.yaml under the real `serve run`, with every model ready. Its whole log must stay clean."""
    with running_server(ROOT / "serve_config.yaml") as server:
        yield server
        assert not has_traceback(server.log), server.log


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Random weights, and a context so long that a request can be made to last as long as a test needs."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=32768,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder

import pytest


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a small random Llama."""
    from tests.support.architectures import write_text_model

    folder = tmp_path_factory.mktemp("llama")
    write_text_model("llama", folder)
    return folder


@pytest.fixture(scope="session")
def reference(llama):
    from tests.support.oracle import reference_model

    return reference_model("causal", llama)

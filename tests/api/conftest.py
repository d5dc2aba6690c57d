import pytest

from tests.api.scripted import ScriptedBackend, connect


@pytest.fixture
def backend():
    return ScriptedBackend()


@pytest.fixture
def client(backend):
    return connect(backend)

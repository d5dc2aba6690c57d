"""The collector rests while a replica imports torch, and only then."""

import gc
from unittest.mock import patch

import pytest

from deployments.serving.memory import lasting_imports


def test_the_collector_comes_back_and_skips_what_was_imported():
    with patch.object(gc, "freeze") as freeze, lasting_imports():
        assert not gc.isenabled()
        freeze.assert_not_called()
    freeze.assert_called_once()
    assert gc.isenabled()


def test_it_comes_back_after_an_import_fails():
    with pytest.raises(ImportError), lasting_imports():
        raise ImportError
    assert gc.isenabled()

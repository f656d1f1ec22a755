import pytest

from tests.daemon.text.helpers import create_tokenizer


@pytest.fixture(scope="package")
def tokenizer(tiny_model):
    return create_tokenizer(tiny_model)

import shutil

import pytest

from tests.daemon.hooks import ProcessHooks


@pytest.fixture
def hooks(tmp_path_factory):
    return ProcessHooks(tmp_path_factory.mktemp("hooks"))


@pytest.fixture
def throttled_hooks(hooks):
    """Hooks under which a long request to a tiny model outlasts the test, and uses little CPU time."""
    with hooks.throttle_target():
        yield hooks


@pytest.fixture(scope="session")
def long_context_model(tiny_model, tmp_path_factory):
    """A copy of `tiny_model` with a context of 8,192 tokens."""
    from tests.support.models import edit_json

    directory = shutil.copytree(tiny_model, tmp_path_factory.mktemp("long_context") / "model")
    edit_json(directory / "config.json", max_position_embeddings=8192)
    return directory

import pytest

from specd.draft_proc.proposers import registry
from specd.draft_proc.proposers.draft_model import create_draft_model_proposer


@pytest.fixture
def only_draft_model(monkeypatch):
    """Exclude all other registered proposers, so that adding one does not change the expected proposals."""
    monkeypatch.setattr(registry, "PROPOSER_FACTORIES", [create_draft_model_proposer])


@pytest.fixture
def register_proposer(monkeypatch):
    def register(proposer):
        monkeypatch.setattr(registry, "PROPOSER_FACTORIES", [*registry.PROPOSER_FACTORIES, lambda context: proposer])

    return register

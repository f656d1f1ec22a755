"""Makes `--draft auto` know a draft for the tiny models, which belong to no real family."""

from specd.daemon.planning import draft_table
from specd.daemon.planning.draft_table import KnownDraft
from tests.support.models import VOCAB_SIZE


def register_known_draft(monkeypatch, name):
    """Make `name` the automatic draft of every Llama with the tiny vocabulary, in this process."""
    monkeypatch.setattr(draft_table, "KNOWN_DRAFTS", [KnownDraft(str(name), 1, "tiny", ("llama",), VOCAB_SIZE)])

"""The name of a model on the Hugging Face Hub, and its location in the download cache."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from specd.checkpoint.files import get_hub_id

LISTINGS_DIRECTORY = "listings"  # in specd's cache: what the Hub listed, for starts without the network


@dataclass(frozen=True, slots=True)
class HubReference:
    name: str  # as the user gave it
    repository: str
    tag: str | None  # selects one of the repository's GGUF models
    revision: str | None

    @classmethod
    def parse(cls, name: str) -> "HubReference":
        """Parse ORG/REPO, which :TAG and @REVISION may follow in either order."""
        tag, revision = re.search(":([^@]+)", name), re.search("@([^:]+)", name)
        return cls(name, re.split("[:@]", name)[0], tag[1] if tag else None, revision[1] if revision else None)

    @property
    def ref_path(self) -> Path:
        """The file in the download cache that has the revision's commit."""
        return self._repository_directory / "refs" / (self.revision or constants.DEFAULT_REVISION)

    def get_snapshot_directory(self, commit: str) -> Path:
        return self._repository_directory / "snapshots" / commit

    def find_cached_snapshot(self) -> Path | None:
        """Return the directory of the revision in the download cache.

        `huggingface_hub.try_to_load_from_cache` does the same, but takes 0.2 s to import.
        """
        commit = self.revision or constants.DEFAULT_REVISION
        with suppress(OSError, ValueError):  # a revision without a ref may be a commit
            commit = self.ref_path.read_text()
        directory = self.get_snapshot_directory(commit)
        with suppress(OSError):
            if get_hub_id(directory) == self.repository and directory.is_dir():
                return directory
        return None

    @property
    def _repository_directory(self) -> Path:
        return Path(constants.HF_HUB_CACHE) / f"models--{self.repository.replace('/', '--')}"

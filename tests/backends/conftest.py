import pytest
import torch

from tests.support.families import QWEN3_5
from tests.support.heads import TARGET_LAYER_COUNT, make_head
from tests.support.models import make_model


@pytest.fixture(scope="session")
def head_targets(tmp_path_factory):
    directory = tmp_path_factory.mktemp("targets")
    return {
        "llama": make_model(directory / "llama", dtype=torch.float32, num_hidden_layers=TARGET_LAYER_COUNT),
        "qwen3_5": make_model(directory / "qwen3_5", dtype=torch.float32, **QWEN3_5),
    }


@pytest.fixture(scope="session")
def get_head(head_targets, tmp_path_factory):
    """Return a function from a layout to its torch head, its path and its target's path. Tests do not modify those."""
    heads = {}

    def get_head(layout):
        if layout not in heads:
            path = tmp_path_factory.mktemp("head")
            torch_head = make_head(head_targets["qwen3_5" if layout == "mtp" else "llama"], path, layout)
            heads[layout] = torch_head, path, path if layout == "mtp" else head_targets["llama"]
        return heads[layout]

    return get_head

"""Draft models whose tokenizer differs from the target's."""

import json
import random
import shutil

from specd.checkpoint.files import Checkpoint
from specd.draft_proc.translation.vocabulary_map import load_vocabulary_map
from tests.support.models import VOCAB_SIZE, edit_tensors

SPECIAL_TOKEN_COUNT = 3


def write_shuffled_model(source_directory, directory):
    """Write the same model with shuffled token ids, and return its directory and the new id of each token."""
    shuffled_ids = random.Random(0).sample(range(SPECIAL_TOKEN_COUNT, VOCAB_SIZE), VOCAB_SIZE - SPECIAL_TOKEN_COUNT)
    new_ids = [*range(SPECIAL_TOKEN_COUNT), *shuffled_ids]
    shutil.copytree(source_directory, directory)
    tokenizer_path = directory / "tokenizer.json"
    content = json.loads(tokenizer_path.read_text())
    content["model"]["vocab"] = {token: new_ids[token_id] for token, token_id in content["model"]["vocab"].items()}
    tokenizer_path.write_text(json.dumps(content))

    def shuffle_rows(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name][new_ids] = tensors[name].clone()

    edit_tensors(directory, shuffle_rows)
    return directory, new_ids


def load_directory_map(target_directory, draft_directory):
    return load_vocabulary_map(Checkpoint("target", target_directory), Checkpoint("draft", draft_directory))

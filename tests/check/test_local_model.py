"""The reference and the scoring of `specd check` compute the same model as the deployment."""

import numpy as np
import pytest
import torch

from specd.check import local_model
from specd.check.golden import GoldenFile, RecordedCompletion
from specd.check.reference import generate_completion, load_model
from specd.check.scoring import iterate_logprobs
from tests.support.families import FAMILY_OPTIONS
from tests.support.models import MAX_CONTEXT, edit_tensors, make_model, make_random_tokens

LONGROPE_THRESHOLD = FAMILY_OPTIONS["phi3"]["original_max_position_embeddings"]


def compute_max_error(completion, rows):
    pairs = zip(completion.logprobs, rows, strict=True)
    return max(abs(logprob - row[token_id]) for expected, row in pairs for token_id, logprob in expected.items())


@pytest.mark.parametrize(
    ("family", "max_context"),
    [
        ("phi3", LONGROPE_THRESHOLD),
        ("phi3", LONGROPE_THRESHOLD + 1),
        ("mistral3, ministral3", MAX_CONTEXT),
        ("gemma3", MAX_CONTEXT),
    ],
)
def test_reference_matches_scoring(tmp_path, backend_factory, family, max_context):
    directory = make_model(tmp_path, **FAMILY_OPTIONS[family])
    model = load_model(str(directory), max_context)
    backend = backend_factory(directory, max_context=max_context, kv_cache_tokens=64)
    for seed in range(2):  # the second passage reuses the slot
        prompt_token_ids = make_random_tokens(50, seed)
        completion = generate_completion(model, "a", prompt_token_ids, 4, eos_token_ids=[])
        rows = iterate_logprobs(backend, prompt_token_ids + completion.token_ids, len(prompt_token_ids))
        assert compute_max_error(completion, rows) < 0.1


def test_reference_keeps_float32_tensors_of_a_bf16_checkpoint(model_copy):
    value = np.float32(1.001)  # bf16 rounds it to 1
    edit_tensors(model_copy, lambda tensors: tensors.update({"model.norm.weight": torch.full((72,), float(value))}))
    assert load_model(str(model_copy), MAX_CONTEXT).model.norm.weight[0].item() == value


def test_scoring_uses_the_context_and_kv_cache_dtype_of_the_deployment(tiny_model, monkeypatch):
    requests = []

    def record_request(module_name, request, *messages):
        requests.append(request)
        return '{"token_count": 1, "kl_divergence": 0, "top1_agreement": 1}'

    monkeypatch.setattr(local_model, "_run_subprocess", record_request)
    settings = {
        "target": str(tiny_model),
        "weights": "int8",
        "kv_cache_dtype": "int8",
        "max_context": 300,
        "threads": 1,
    }
    golden = GoldenFile("model", "origin", [RecordedCompletion("a", [1, 2], [3], None)])
    local_model.LocalModel(settings).measure_loss(golden, None)
    assert (requests[0]["spec"]["max_context"], requests[0]["spec"]["kv_cache_tokens"]) == (300, 3)
    assert requests[0]["spec"]["kv_cache_dtype"] == "int8"

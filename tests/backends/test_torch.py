"""The torch backend gives the same output as transformers."""

from contextlib import nullcontext
from functools import cache, partial

import numpy as np
import pytest
import torch
import transformers

from specd import ModelError
from specd.backends.protocol import Span, Vocabulary
from specd.backends.torch.support import estimate_torch_memory
from specd.backends.torch_logits import TorchLogitsOutput, VocabularyMask
from specd.checkpoint.files import Checkpoint
from tests.standins.cuda_graphs import emulate_cuda
from tests.support.accelerators import GPU_MARKS, requires_gpu
from tests.support.command import generate_json
from tests.support.forced_drafting import FORCED_DRAFTING_ENV
from tests.support.models import (
    compute_logits,
    compute_reference_logits,
    edit_json,
    edit_tensors,
    generate_reference_tokens,
    make_model,
    make_random_tokens,
    train_tokenizer,
)
from tests.support.scheduling import get_token_ids, make_chain_proposal, make_request, run_requests

GQA_CONFIG = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2, "pad_token_id": 0}
MHA_CONFIG = GQA_CONFIG | {"num_key_value_heads": ..., "head_dim": ...}
FAMILY_CONFIGS = {
    "gemma2": GQA_CONFIG | {"sliding_window": 8},  # a sliding window in every other layer, and soft-capped logits
    "gpt_neox": MHA_CONFIG,
    "opt": MHA_CONFIG | {"ffn_dim": 64, "word_embed_proj_dim": 64},
    "mixtral": GQA_CONFIG | {"num_local_experts": 4, "intermediate_size": 96},
    "bloom": MHA_CONFIG,  # ALiBi position biases, and no position_ids
}
PROMPTS = [make_random_tokens(length, seed=length) for length in (1, 5, 40)]
MAX_TOKENS = 20
SLOWER_MODE_WARNING = "which is slower"


@pytest.fixture(scope="module")
def get_float32_model(tmp_path_factory):
    """A function that returns the directory of a family's model, which the tests share and must not modify."""

    @cache
    def get_model(family):
        return make_model(tmp_path_factory.mktemp(family), family, torch.float32, **FAMILY_CONFIGS[family])

    return get_model


@pytest.fixture(params=["standin", pytest.param("cuda", marks=GPU_MARKS)])
def gpu_backend_factory(request, backend_factory):
    is_emulated = request.param == "standin"
    with emulate_cuda() if is_emulated else nullcontext():
        yield partial(backend_factory, backend="torch", slot_count=3, device="cpu" if is_emulated else "cuda")


@cache
def get_expected_outputs(model_directory):
    return [generate_reference_tokens(model_directory, prompt, MAX_TOKENS) for prompt in PROMPTS]


def assert_greedy_output_matches(backend, model_directory):
    """Each draft ends in incorrect tokens, so that every step rolls back, also across a sliding window's boundary."""
    expected_outputs = get_expected_outputs(model_directory)
    requests = [
        make_request(prompt_token_ids=tuple(prompt), max_tokens=MAX_TOKENS, sequence_id=sequence_id)
        for sequence_id, prompt in enumerate(PROMPTS)
    ]

    def propose_partly_correct(scheduler_output):
        proposals = {}
        for sequence in scheduler_output.sequences:
            sequence_id = sequence.sequence_id
            remaining_token_ids = expected_outputs[sequence_id][sequence.num_output_tokens :]
            correct_token_ids = remaining_token_ids[: 1 + sequence_id]
            proposals[sequence_id] = make_chain_proposal(sequence_id, [*correct_token_ids, 7, 7, 7])
        return proposals

    outputs_by_request = run_requests(backend, *requests, propose=propose_partly_correct)
    assert [get_token_ids(outputs) for outputs in outputs_by_request] == expected_outputs


@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_greedy_output_matches_transformers(family, get_float32_model, backend_factory):
    model_directory = get_float32_model(family)
    assert_greedy_output_matches(backend_factory(model_directory, backend="torch", slot_count=3), model_directory)


@pytest.mark.parametrize("family", [family for family in FAMILY_CONFIGS if family not in ("mixtral", "bloom")])
def test_dense_model_runs_with_cuda_graphs(family, get_float32_model, gpu_backend_factory, caplog):
    model_directory = get_float32_model(family)
    backend = gpu_backend_factory(model_directory)

    assert_greedy_output_matches(backend, model_directory)
    assert backend.execution_mode.name == "CUDA_GRAPH"
    assert SLOWER_MODE_WARNING not in caplog.text


def test_model_without_position_ids_runs_sequentially_with_warning(get_float32_model, gpu_backend_factory, caplog):
    model_directory = get_float32_model("bloom")
    backend = gpu_backend_factory(model_directory)

    assert_greedy_output_matches(backend, model_directory)
    assert backend.execution_mode.name == "SEQUENTIAL"
    assert SLOWER_MODE_WARNING in caplog.text


def test_mixture_of_experts_runs_with_cuda_graphs_or_warns(get_float32_model, gpu_backend_factory, caplog):
    """Whether the experts' kernels can be captured depends on the GPU."""
    model_directory = get_float32_model("mixtral")
    backend = gpu_backend_factory(model_directory)

    assert_greedy_output_matches(backend, model_directory)
    has_warning = SLOWER_MODE_WARNING in caplog.text
    assert backend.execution_mode.name == ("BATCHED" if has_warning else "CUDA_GRAPH")


def test_model_that_synchronizes_with_device_runs_without_graphs(tmp_path, gpu_backend_factory, caplog):
    model_directory = make_model(tmp_path, dtype=torch.float32, rope_parameters={"rope_type": "dynamic", "factor": 2.0})

    assert_greedy_output_matches(gpu_backend_factory(model_directory), model_directory)
    assert "runs in batches" in caplog.text
    assert "captur" in caplog.text  # CUDA's own error says "capture" or "capturing"


@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_bfloat16_error_is_comparable_to_transformers(family, tmp_path, gpu_backend_factory):
    """A GPU uses other kernels for 16-bit weights than for float32."""
    model_directory = make_model(tmp_path, family, **FAMILY_CONFIGS[family])
    token_ids = make_random_tokens(130)
    float32_logits = compute_reference_logits(model_directory, token_ids)
    bfloat16_logits = compute_reference_logits(model_directory, token_ids, torch.bfloat16)
    reference_error = np.median(np.abs(bfloat16_logits - float32_logits))

    backend = gpu_backend_factory(model_directory)
    for chunk_size in (3, 16, 100):
        logits = compute_logits(backend, token_ids, chunk_size=chunk_size)
        assert np.median(np.abs(logits - float32_logits)) < 1.5 * reference_error


def test_argmax_tie_gives_lowest_unmasked_id():
    vocabulary_mask = VocabularyMask(Vocabulary(4, masked_token_ids=(0,)), model_vocab_size=4)
    assert TorchLogitsOutput(torch.tensor([[5.0, 1, 5, 5]]), vocabulary_mask).get_argmax(0) == 2


def test_stored_lm_head_overrides_tied_embeddings(tiny_model, model_copy, backend_factory):
    edit_json(model_copy / "config.json", tie_word_embeddings=True)
    logits = compute_logits(backend_factory(model_copy, backend="torch"), [5, 6])
    assert np.array_equal(logits, compute_logits(backend_factory(tiny_model, backend="torch"), [5, 6]))


def test_longrope_limits_max_context_to_original_length(model_copy):
    config_path = model_copy / "config.json"
    edit_json(config_path, rope_parameters={"rope_type": "longrope"}, original_max_position_embeddings=100)
    assert estimate_torch_memory(Checkpoint("model", model_copy), "original", 1).max_context == 100


def test_missing_tensor_is_rejected(model_copy, backend_factory):
    edit_tensors(model_copy, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(ModelError, match=r"lack the tensor model\.norm\.weight"):
        backend_factory(model_copy, backend="torch")


def test_overwriting_weight_file_does_not_change_loaded_model(model_copy, backend_factory):
    backend = backend_factory(model_copy, backend="torch")
    expected = compute_logits(backend, [5, 6])
    weight_file = model_copy / "model.safetensors"
    weight_file.write_bytes(bytes(weight_file.stat().st_size))
    assert np.array_equal(compute_logits(backend, [5, 6]), expected)


def test_overflow_in_one_request_does_not_affect_others(backend_factory, tmp_path):
    model_directory = make_model(tmp_path, dtype=torch.float32)
    edit_tensors(model_directory, lambda tensors: tensors["model.embed_tokens.weight"][1].fill_(torch.inf))
    backend = backend_factory(model_directory, backend="torch", slot_count=2)
    with pytest.raises(FloatingPointError):
        backend.forward([Span(0, 0, [1] * 9), Span(1, 0, [5])]).get_argmax(0)

    output = backend.forward([Span(0, 0, [5, 6]), Span(1, 1, [6, 7, 8], num_logits=3)])

    expected = compute_reference_logits(model_directory, [5, 6, 7, 8])
    np.testing.assert_allclose([output.get_logits(0), output.get_logits(3)], expected[[1, 3]], atol=1e-3)


def test_pretrained_model_greedy_output_matches_transformers():
    target = "openai-community/gpt2"
    prompt = "The capital of France is Paris. The capital of Germany is"
    model_arguments = ["--target", target, "--draft", "distilbert/distilgpt2"]
    env = FORCED_DRAFTING_ENV | {"SPECD_BACKEND": "auto", "CUDA_VISIBLE_DEVICES": ""}

    result = generate_json(*model_arguments, "--raw", "--max-tokens", 24, "--ignore-eos", prompt, env=env)

    token_ids = result["token_ids"]
    prompt_token_ids = transformers.AutoTokenizer.from_pretrained(target)(prompt)["input_ids"]
    logits = compute_reference_logits(target, prompt_token_ids + token_ids)[len(prompt_token_ids) - 1 : -1]
    assert token_ids == logits.argmax(axis=1).tolist()
    assert result["stats"]["accepted"] > 0


def test_torch_target_accepts_drafts_from_the_cpu_backend(float32_model):
    arguments = ["--target", float32_model, "--draft", float32_model, "--backend", "torch", "--draft-backend", "cpu"]
    env = FORCED_DRAFTING_ENV | {"SPECD_BACKEND": "auto", "CUDA_VISIBLE_DEVICES": ""}

    result = generate_json(*arguments, "--raw", "--max-tokens", MAX_TOKENS, "fox", env=env)

    assert result["token_ids"] == generate_reference_tokens(
        float32_model, train_tokenizer().encode("fox").ids, MAX_TOKENS
    )
    assert result["stats"]["accepted"] > 0


@pytest.mark.gpu
@requires_gpu
def test_sampled_output_with_both_workers_on_gpu_matches_cpu(float32_model):
    model_arguments = ["--target", float32_model, "--draft", float32_model]
    request_arguments = ["--raw", "--max-tokens", 60, "--temperature", 1, "--seed", 1, "fox"]

    result = generate_json(*model_arguments, *request_arguments, env=FORCED_DRAFTING_ENV | {"SPECD_BACKEND": "torch"})

    assert result["token_ids"] == generate_json(*model_arguments, *request_arguments)["token_ids"]
    assert result["stats"]["accepted"] > 20

"""The golden file keeps its format, and an invalid file is rejected."""

import json

import pytest

from specd.check.golden import GoldenFile, RecordedCompletion
from specd.check.results import QuantizationResult
from tests.support.command import get_error_line

STORED_COMPLETION = {"label": "a", "prompt": [9], "tokens": [1, 1], "logprobs": [{"1": -0.6, "2": -0.8}] * 2}


@pytest.mark.parametrize("original_answers", [None, [STORED_COMPLETION]])
def test_format_1_is_written_as_it_is_read(original_answers):
    content = {"format": 1, "model": "m", "origin": "o", "answers": [STORED_COMPLETION]}
    text = json.dumps(content | {"original_answers": original_answers})
    assert GoldenFile.from_json(text).to_json() == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "not a file from specd check"), ('{"format": 2}', "in format 2"), ('{"format": 1}', "lacks 'answers'")],
)
def test_invalid_golden_file_is_rejected(tmp_path, content, cause):
    golden_path = tmp_path / "golden.json"
    golden_path.write_text(content)
    assert cause in get_error_line("--golden", golden_path, name="check")


@pytest.mark.parametrize(
    ("origin", "expected_failures"),
    [
        ("transformers 5.27.1 on the CPU, in float32", [True]),
        ("specd's cpu backend, with int4 weights", None),
        ("specd's cpu backend, with an int8 KV cache, int4 weights", None),
    ],
)
def test_file_without_original_answers_is_a_reference_unless_it_is_quantized(origin, expected_failures):
    content = {"format": 1, "model": "m", "origin": origin, "answers": [STORED_COMPLETION]}
    golden = GoldenFile.from_json(json.dumps(content))
    original_completion = RecordedCompletion("a", [9], [1, 2], [{1: -0.6, 2: -0.8}, {1: -2.0, 2: -0.2}])

    section = QuantizationResult([], [original_completion]).compare_original_weights(golden, has_experts=False)

    failures = [comparison.failed for comparison in section.comparisons] if section else None
    assert failures == expected_failures

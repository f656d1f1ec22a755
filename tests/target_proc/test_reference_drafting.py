"""Reference texts, from the command line to the n-gram proposer of real workers."""

import pytest

import specd
from tests.support.command import generate_json, get_error_line
from tests.support.forced_drafting import FORCED_DRAFTING_ENV
from tests.support.models import SMOLLM_135M
from tests.support.serving import start_daemon


def test_reference_file_saves_steps_without_changing_prompt(tmp_path):
    """The output must be natural text, so that the reference is tokenized into the same tokens."""
    prompt = "Write a story about a fox."
    flags = ["--max-tokens", 40, "--temperature", 0.8, "--seed", 1]
    reference_path = tmp_path / "reference"
    with start_daemon("--target", SMOLLM_135M, env=FORCED_DRAFTING_ENV) as daemon:
        expected = daemon.client.generate(prompt, max_tokens=40, temperature=0.8, seed=1, speculation=False)
        reference_path.write_text("\ufeff" + expected.text, newline="\r\n")
        result = generate_json("--socket", daemon.socket_path, "--reference", reference_path, *flags, prompt)

    assert result["token_ids"] == expected.token_ids
    assert result["prompt_tokens"] == expected.prompt_tokens
    assert result["stats"]["rounds"] < len(expected.token_ids) / 3


def test_missing_reference_file_is_rejected(daemon, tmp_path):
    error_line = get_error_line("--socket", daemon.socket_path, "--reference", tmp_path / "missing", "hi")
    assert "Cannot read the reference file" in error_line


def test_oversized_reference_is_rejected(daemon):
    with pytest.raises(specd.RequestError, match="references have 70,000 tokens"):
        daemon.client.generate("hi", reference=["1" * 70_000])

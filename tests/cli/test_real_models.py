"""`specd generate` on SmolLM2, from the Hugging Face Hub."""

import re

import pytest
import torch
import transformers

from tests.cli.in_process import invoke_command, invoke_generate_json
from tests.support.command import generate_json
from tests.support.forced_drafting import FORCED_DRAFTING_ENV
from tests.support.models import SMOLLM_135M
from tests.support.serving import start_daemon

CODE_PROMPT = "Write a Python function that merges two sorted lists."
TRANSLATION_PROMPT = "Übersetze ins Englische: Das Café öffnet früh. 🦊"
PROSE_PROMPT = "Tell me a story about a fox."  # the target accepts some draft tokens and rejects others
ANSI_COLOR_PATTERN = re.compile("\x1b\\[(\\d+)m")
ANSI_RESET, ANSI_RED, ANSI_GREEN = "0", "31", "32"


@pytest.fixture(scope="module")
def drafting_daemon():
    """A daemon that drafts in every step, with int8 weights of its target. Few draft tokens keep its steps cheap."""
    arguments = ["--target", SMOLLM_135M, "--draft", SMOLLM_135M, "--max-draft-tokens", 3]
    with start_daemon(*arguments, env=FORCED_DRAFTING_ENV) as daemon:
        yield daemon


def test_greedy_tokens_match_transformers_except_for_near_ties(drafting_daemon):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM_135M)
    reference_model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM_135M, dtype=torch.float32)
    for prompt in (CODE_PROMPT, TRANSLATION_PROMPT):
        result = invoke_generate_json("--socket", drafting_daemon.socket_path, "--max-tokens", 64, prompt)
        messages = [{"role": "user", "content": prompt}]
        prompt_token_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert result["prompt_tokens"] == len(prompt_token_ids)
        assert result["text"] == tokenizer.decode(result["token_ids"], skip_special_tokens=True)

        output_token_ids = torch.tensor(result["token_ids"])
        input_ids = torch.tensor([prompt_token_ids + result["token_ids"][:-1]])
        with torch.no_grad():
            # [num_output_tokens, vocab_size]; row i predicts output token i.
            logits = reference_model(input_ids, logits_to_keep=len(output_token_ids)).logits[0]
        max_logits = logits.max(-1).values
        chosen_logits = logits[range(len(output_token_ids)), output_token_ids]
        assert (max_logits - chosen_logits <= max_logits.abs() * torch.finfo(torch.bfloat16).eps).all()
        assert (logits.argmax(-1) != output_token_ids).sum() <= 2


@pytest.mark.parametrize(
    "sampling_flags", [[], ["--temperature", 0.8, "--top-p", 0.95, "--seed", 7]], ids=["greedy", "seeded"]
)
def test_accepted_draft_tokens_do_not_change_output(drafting_daemon, sampling_flags):
    arguments = ["--socket", drafting_daemon.socket_path, "--max-tokens", 40, *sampling_flags, PROSE_PROMPT]
    result = invoke_generate_json(*arguments)
    assert 0 < result["stats"]["accepted"] < result["stats"]["drafted"]
    assert result["token_ids"] == invoke_generate_json(*arguments, "--no-speculation")["token_ids"]


def test_stop_string_spanning_tokens_truncates_output(drafting_daemon):
    arguments = ["--socket", drafting_daemon.socket_path, "--raw", "--max-tokens", 40, "1, 2, 3, 4, 5,"]
    result = invoke_generate_json(*arguments, "--stop", "2, 3", "--stop", "9, 1")
    assert (result["text"], result["finish_reason"]) == (" 6, 7, 8, ", "stop")


def test_show_drafts_only_adds_colors(drafting_daemon):
    arguments = ["--socket", drafting_daemon.socket_path, "--max-tokens", 40, "Describe an unusual hobby."]
    plain_text = invoke_command("generate", *arguments, "--no-speculation").stdout  # which adds nothing to the history
    completed = invoke_command("generate", *arguments, "--show-drafts")
    assert ANSI_COLOR_PATTERN.sub("", completed.stdout) == plain_text
    assert set(ANSI_COLOR_PATTERN.findall(completed.stdout)) == {ANSI_GREEN, ANSI_RED, ANSI_RESET}
    assert re.search(r", acceptance rate \d+% of \d+ draft tokens\n$", completed.stderr)


def test_downloaded_model_runs_offline(drafting_daemon):
    expected = drafting_daemon.client.generate("Hi", max_tokens=5)
    result = generate_json(
        "--target", SMOLLM_135M, "--draft", "none", "--max-tokens", 5, "Hi", env={"HF_HUB_OFFLINE": 1}
    )
    assert result["text"] == expected.text

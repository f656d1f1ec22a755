"""The prompts of a check: several kinds of text, with lengths on both sides of the usual bucket sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

from specd.daemon.text.tokenizer import Tokenizer
from specd.errors import SettingError

_LIST_ROWS = "".join(f"crate {n}: {n * 37 % 101} {('pears', 'figs', 'plums')[n % 3]}\n" for n in range(1, 33))
DEFAULT_PROMPTS = {
    "code": "Write a Python function that merges two sorted lists.",
    "prose": "Explain in a few sentences why the sky is blue.",
    "translation": "Übersetze ins Englische: Das Café am Fluss öffnet heute früh.",
    "long": f"Here is a list.\n{_LIST_ROWS}Copy the first ten lines of the list.",
}


@dataclass(frozen=True, slots=True)
class CheckPrompt:
    label: str
    token_ids: list[int]


def encode_prompts(
    tokenizer: Tokenizer, texts: Sequence[str], template_variables: dict[str, object], max_prompt_tokens: int
) -> list[CheckPrompt]:
    """Return `texts` as prompts, or if there are none, DEFAULT_PROMPTS truncated to `max_prompt_tokens`."""

    def encode_text(text: str) -> list[int]:
        if not tokenizer.has_template:
            return tokenizer.encode_raw(text)
        return tokenizer.encode_chat([{"role": "user", "content": text}], template_variables)

    if not texts:
        prompts = [CheckPrompt(label, encode_text(text)[:max_prompt_tokens]) for label, text in DEFAULT_PROMPTS.items()]
        # The shortest prompt has two tokens: the activations at position 0 are very large, and rounding alone changes
        # its logits by 3 in SmolLM2-1.7B.
        return [*prompts, CheckPrompt("two tokens", prompts[0].token_ids[:2])]

    prompts = []
    for number, text in enumerate(texts, 1):
        token_ids = encode_text(text)
        if not 0 < len(token_ids) <= max_prompt_tokens:
            raise SettingError(
                f"Prompt {number} has {len(token_ids):,} tokens, but must have 1 to {max_prompt_tokens:,}."
            )
        prompts.append(CheckPrompt(f"prompt {number}", token_ids))
    return prompts

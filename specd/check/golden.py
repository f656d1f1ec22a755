"""Recorded greedy completions, and the golden file that stores them. Users keep these, so the format is versioned."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specd.errors import SettingError
from specd.utils.formatting import get_first_line

FORMAT_VERSION = 1
TOP_LOGPROB_COUNT = 20  # recorded at each position

TopLogprobs = dict[int, float]  # by token id


@dataclass(frozen=True, slots=True)
class RecordedCompletion:
    label: str
    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[TopLogprobs] | None  # for each of `token_ids`; None from a greedy_only deployment


@dataclass(frozen=True, slots=True)
class GoldenFile:
    model: str
    origin: str  # describes what generated `completions`
    completions: list[RecordedCompletion]
    # If quantized weights generated `completions`: the original weights' top token after each prefix of those.
    original_completions: list[RecordedCompletion] | None = None

    @property
    def quantization(self) -> str | None:
        """The format of the weights that generated `completions`, if it is too coarse to be a reference."""
        match = re.search(r" (int[48]) weights$", self.origin)
        return match[1] if match else None

    def to_json(self) -> str:
        content = {
            "format": FORMAT_VERSION,
            "model": self.model,
            "origin": self.origin,
            "answers": list(map(_serialize_completion, self.completions)),
            "original_answers": None,
        }
        if self.original_completions is not None:
            content["original_answers"] = list(map(_serialize_completion, self.original_completions))
        return json.dumps(content)

    @classmethod
    def from_json(cls, text: str) -> "GoldenFile":
        content = json.loads(text)
        if content["format"] != FORMAT_VERSION:
            raise ValueError(f"it is in format {content['format']}, and this specd reads format {FORMAT_VERSION}")
        completions = [_parse_completion(**fields) for fields in content["answers"]]
        if not completions:
            raise ValueError("its list of answers is empty")
        original_completions = [_parse_completion(**fields) for fields in content.get("original_answers") or ()]
        if original_completions and _list_shapes(original_completions) != _list_shapes(completions):
            raise ValueError("its original_answers do not match its answers")
        return cls(str(content["model"]), str(content["origin"]), completions, original_completions or None)


def read_golden_file(path: Path) -> GoldenFile:
    try:
        return GoldenFile.from_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else get_first_line(error)
        raise SettingError(f"{path} is not a file from specd check --save: {cause}.") from error


def parse_logprobs(rows: list[dict[str, float]]) -> list[TopLogprobs]:
    """Restore the integer token ids of `rows`, which JSON stores as strings."""
    return [{int(token_id): float(logprob) for token_id, logprob in row.items()} for row in rows]


def _list_shapes(completions: list[RecordedCompletion]) -> list[tuple[list[int], int]]:
    """Return the prompt and the output length of each completion."""
    return [(completion.prompt_token_ids, len(completion.token_ids)) for completion in completions]


def _serialize_completion(completion: RecordedCompletion) -> dict[str, Any]:
    return {
        "label": completion.label,
        "prompt": completion.prompt_token_ids,
        "tokens": completion.token_ids,
        "logprobs": completion.logprobs,
    }


def _parse_completion(
    label: str, prompt: list[int], tokens: list[int], logprobs: list[dict[str, float]] | None
) -> RecordedCompletion:
    """Return the completion for one stored entry. The parameters are named after its keys."""
    rows = parse_logprobs(logprobs or [])
    completion = RecordedCompletion(str(label), list(map(int, prompt)), list(map(int, tokens)), rows or None)
    if not tokens or not all(token_id in row for token_id, row in zip(tokens, rows, strict=bool(rows))):
        raise ValueError(f"the tokens of {label!r} do not match their log-probabilities")
    return completion

"""The prompts of a benchmark: parsed from a file, or built in."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from specd.api.chat import ChatMessages
from specd.api.request import parse_generate_request
from specd.errors import Error, RequestError, SettingError
from specd.utils.formatting import get_first_line

_CODE = """def load_scores(path):
    scores = {}
    with open(path) as handle:
        for line in handle:
            name, value = line.strip().split(",")
            scores[name] = scores.get(name, 0) + int(value)
    return scores
"""
_BUILTIN_PROMPTS = (
    ("code", "Write a Python function that checks whether the brackets in a string are balanced."),
    ("edit", f"Rename scores to totals in this function, and print all of it.\n\n{_CODE}"),
    ("maths", "A train covers 180 km in 2.5 hours, then 120 km in 1.5 hours. Work out its average speed step by step."),
    ("question", "Why do the seasons change?"),
    ("story", "Write the start of a story about a lighthouse keeper who finds a map."),
    ("translation", "Translate into English: Der Zug hatte Verspätung, deshalb kamen wir erst nach Mitternacht an."),
)


@dataclass(frozen=True, slots=True)
class BenchmarkPrompt:
    category: str
    messages: ChatMessages
    reference: tuple[str, ...] = ()

    @contextmanager
    def identify_in_errors(self) -> Iterator[None]:
        """Append the start of this prompt to a RequestError that the block raises."""
        try:
            yield
        except RequestError as error:
            excerpt = (self.messages[-1]["content"] or "")[:40]
            raise RequestError(f"{error} The prompt starts with {excerpt!r}.") from error


SHORT_PROMPT = BenchmarkPrompt("", [{"role": "user", "content": "Say hello."}])  # for requests that are not reported


def get_builtin_prompts() -> list[BenchmarkPrompt]:
    return [_parse_prompt({"category": category, "prompt": text}) for category, text in _BUILTIN_PROMPTS]


def parse_prompt_file(text: str, file_name: str) -> list[BenchmarkPrompt]:
    """Return the prompts in `text`: JSON Lines if a line starts like a JSON object, else one prompt on each line."""
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise SettingError(f"{file_name} contains no prompts. Write one prompt on each line.")
    leading_line = next(iter(lines.values()))
    if leading_line.startswith(("[{", "[ {")) or leading_line == "[":
        raise SettingError(
            f"{file_name} is a JSON array. Write one JSON object on each line, or one prompt on each line."
        )
    is_json_lines = leading_line.startswith("{") or any(line.startswith('{"') for line in lines.values())
    prompts = []
    for line_number, line in lines.items():
        try:
            prompts.append(_parse_prompt(json.loads(line) if is_json_lines else {"prompt": line}))
        except (ValueError, RecursionError) as error:
            raise SettingError(f"Line {line_number} of {file_name} is not JSON: {get_first_line(error)}.") from error
        except Error as error:
            raise SettingError(f"Line {line_number} of {file_name}: {error}") from error
    return prompts


def _parse_prompt(fields: object) -> BenchmarkPrompt:
    """Return the prompt of one line. Unknown fields, such as an id, are ignored."""
    if not isinstance(fields, dict):
        raise SettingError("The line must be a JSON object.")
    request = parse_generate_request({name: fields.get(name) for name in ("prompt", "messages", "system", "reference")})
    if request.messages is None:
        raise SettingError("prompt must be a string, not token ids.")
    return BenchmarkPrompt(str(fields.get("category") or "prompts"), request.messages, request.settings.reference)

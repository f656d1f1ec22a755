"""Sends the requests of a batch to a daemon, and collects each line's results."""

import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from specd.api.request import derive_choice_seed
from specd.api.results import Result
from specd.batch.lines import InputLine
from specd.batch.rows import ModelIdentity
from specd.client.blocking import Client
from specd.errors import Error, ModelError

POLL_INTERVAL_SECONDS = 0.2


def wait_for_model(client: Client) -> ModelIdentity:
    """Return the daemon's model, once it has finished loading or reloading."""
    status = client.status()
    while status["state"] == "loading":
        time.sleep(POLL_INTERVAL_SECONDS)
        status = client.status()
    return ModelIdentity.from_status(status)


def run_lines(
    client: Client, lines: Sequence[InputLine], model: ModelIdentity
) -> Generator[tuple[InputLine, list[Result] | Error], None, None]:
    """Yield each line when it finishes, with its results in the order of its choices, or with its first error."""
    yield from ((line, line.error) for line in lines if line.error)
    valid_lines = [line for line in lines if line.request]
    lines_by_index = [line for line in valid_lines for _ in range(_count_choices(line))]
    choices = (fields for line in valid_lines for fields in _expand_choices(line))
    finished_choices: dict[int, dict[int, Result | Error]] = defaultdict(dict)  # by line number, then by index
    with closing(client.as_completed(choices)) as outcomes:
        for index, outcome in outcomes:
            if isinstance(outcome, Result):
                _validate_fingerprint(outcome, model)
            line = lines_by_index[index]
            finished_choices[line.number][index] = outcome
            if len(finished_choices[line.number]) == _count_choices(line):
                yield line, _combine_outcomes(line, finished_choices.pop(line.number))


def _count_choices(line: InputLine) -> int:
    assert line.request
    return len(line.request.generate_requests) * line.request.choice_count


def _expand_choices(line: InputLine) -> Iterator[dict[str, Any]]:
    assert line.request
    for fields in line.request.generate_arguments:
        for choice_index in range(line.request.choice_count):
            yield {**fields, "seed": derive_choice_seed(fields.get("seed"), choice_index), "background": True}


def _combine_outcomes(line: InputLine, outcomes: dict[int, Result | Error]) -> list[Result] | Error:
    assert line.request
    results = []
    for _, outcome in sorted(outcomes.items()):
        if isinstance(outcome, Error):
            return line.request.translate_error(outcome)
        results.append(outcome)
    return results


def _validate_fingerprint(result: Result, model: ModelIdentity) -> None:
    if result.system_fingerprint != model.system_fingerprint:
        raise ModelError(
            f"The daemon's model or its defaults changed during the batch: system_fingerprint was "
            f"{model.system_fingerprint} and is {result.system_fingerprint}. The output has only the earlier model's "
            "rows. Restore that model to resume, or choose another --output."
        )

"""Bounds the work spent on a schema, whose combinators and patterns can multiply it without limit."""

from specd.errors import RequestError


def make_schema_error(reason: str) -> RequestError:
    """Return the error for a schema that is malformed, unsatisfiable, too complex, or cannot be enforced."""
    return RequestError(f"The JSON schema cannot be used: {reason}.")


class StepBudget:
    """Counts steps instead of seconds, so that the outcome does not depend on the machine's load."""

    def __init__(self, max_steps: int) -> None:
        self._remaining_steps = max_steps

    def spend_steps(self, keyword: str, step_count: int = 1) -> None:
        self._remaining_steps -= step_count
        if self._remaining_steps < 0:
            raise make_schema_error(f"it is too large or too deeply linked to evaluate, at {keyword}. Simplify it")

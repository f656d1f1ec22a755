"""The limits of llguidance's parser: the same for the daemon's check of a grammar and for the workers."""

from typing import Any

PARSER_LIMITS: dict[str, Any] = {
    "verbose_errors": False,
    # Above the defaults, which a pattern with a few lookaheads or a word count exceeds together with maxLength.
    "initial_lexer_fuel": 4_000_000,
    "step_lexer_fuel": 1_000_000,
}

"""Translates numeric bounds into Lark terminal expressions, exactly.

llguidance rounds bounds to binary64. It also accepts texts that leave the range once they are parsed, such as 1e999, or
0.99999999999999999999 for an exclusive maximum of 1.
"""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from specd.daemon.structured.schemas.document import Keywords, iterate_bounds
from specd.daemon.structured.schemas.validator import to_fraction

MAX_SAFE_INTEGER = 2**53 - 1
_MAX_MAGNITUDE = sys.float_info.max
_MAX_FIXED_POINT = 10**15  # below this, a bound is exact in binary64 if it is an integer
_MIN_FIXED_POINT = 1e-40  # stands for an exclusive bound of 0, whose successor has 324 digits
_EXPONENTS = range(-307, 308)

# A value and an infinitesimal offset: 1 for an exclusive minimum, -1 for an exclusive maximum, otherwise 0.
Bound = tuple[int | float, int]


@dataclass(frozen=True, slots=True)
class Interval:
    low: Bound = (-math.inf, 0)
    high: Bound = (math.inf, 0)

    @classmethod
    def from_schemas(cls, schemas: Iterable[Keywords]) -> "Interval":
        low = (-math.inf, 0)
        high = (math.inf, 0)
        for schema in schemas:
            for keyword, value in iterate_bounds(schema):
                if keyword in ("minimum", "exclusiveMinimum"):
                    low = max(low, (value, int(keyword != "minimum")))
                else:
                    high = min(high, (value, -int(keyword != "maximum")))
        return cls(low, high)

    def subtract(self, other: "Interval") -> list["Interval"]:
        if max(self.low, other.low) > min(self.high, other.high):
            return [self]
        below = Interval(self.low, (other.low[0], other.low[1] - 1))
        above = Interval((other.high[0], other.high[1] + 1), self.high)
        return [interval for interval in (below, above) if interval.low <= interval.high]

    def get_multipliers(self, step: Fraction, max_magnitude: float = _MAX_MAGNITUDE) -> tuple[int, int]:
        """Return the minimum and the maximum k for which `k * step` is in the interval."""
        limit = (-max_magnitude, 0)
        negated_high = (-self.high[0], -self.high[1])
        return _find_min_multiplier(max(self.low, limit), step), -_find_min_multiplier(max(negated_high, limit), step)


def translate_interval(interval: Interval, integer_only: bool) -> list[str]:
    """Return expressions whose union is the numbers in `interval`."""
    is_unbounded_low = math.isinf(interval.low[0])
    is_unbounded_high = math.isinf(interval.high[0])
    low, high = interval.get_multipliers(Fraction(1))
    if is_unbounded_low and high > -(10**308):
        low = 1 - 10**308
    if is_unbounded_high and low < 10**308:
        high = 10**308 - 1
    options = [f"/{_write_integer_regex(low, high)}/"] if low <= high else []
    if integer_only:
        return options
    if is_unbounded_low and is_unbounded_high:
        options.append(r"/-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/")
    minimum = _make_inclusive(interval.low)
    maximum = _make_inclusive(interval.high)
    options += _translate_magnitudes(minimum, maximum)
    return options + [f'"-" ({option})' for option in _translate_magnitudes(-maximum, -minimum)]


def translate_multiples(multiples: Iterable[Fraction], integer_only: bool) -> list[str]:
    """Return one expression for each of the decimals `multiples`, with optional trailing zeros."""
    options = []
    for multiple in multiples:
        if multiple.denominator == 1:
            options.append(
                f"/{multiple}/" if integer_only or abs(multiple) > _MAX_FIXED_POINT else rf"/{multiple}(\.0+)?/"
            )
        elif to_fraction(float(multiple)) == multiple:
            options.append(f'"{Decimal(repr(float(multiple))):f}" /0*/')
    return options


def _find_min_multiplier(low: Bound, step: Fraction) -> int:
    value, offset = low
    if math.isinf(value):
        return 10**1000
    bound = to_fraction(value)
    if abs(value) > MAX_SAFE_INTEGER and (offset or value != bound) and Fraction(value) >= bound:
        # The shortest decimal of this float lies outside the bound. That of its successor has few digits too.
        successor = math.nextafter(value, math.inf) if isinstance(value, float) else math.inf
        bound = Fraction(value) if math.isinf(successor) else to_fraction(successor)
    return math.floor(bound / step) + 1 if offset else math.ceil(bound / step)


def _make_inclusive(bound: Bound) -> float:
    value, offset = bound
    return math.nextafter(value, offset * math.inf) if offset else float(value)


def _translate_magnitudes(low: float, high: float) -> list[str]:
    """Return expressions for the unsigned numbers from `low` to `high` that have a fraction or an exponent."""
    options = []
    exponents = range(0)
    if high > 0 and low < math.inf:  # complete decades, with a margin for the rounding of log10 and of the parser
        start = math.ceil(math.log10(low) + 1e-9) if low > 0 else _EXPONENTS.start
        stop = math.floor(math.log10(min(high, _MAX_MAGNITUDE)) - 1e-9)
        exponents = range(max(start, _EXPONENTS.start), min(stop, _EXPONENTS.stop))
    if exponents:
        exponent = _write_integer_regex(exponents[0], exponents[-1], minus="-0?", plus=r"\+?0?")
        options.append(rf"/[1-9](\.[0-9]+)?[eE]({exponent})/")
    if low > 0 and high > 2 * _MIN_FIXED_POINT:
        low = max(low, _MIN_FIXED_POINT)
    low = max(low, 0.0)
    high = min(high, _MAX_FIXED_POINT)
    if low > high:
        return options
    low_integer, low_digits = _split_decimal(low)
    high_integer, high_digits = _split_decimal(high)
    at_least = rf"/{low_integer}\.({_write_fractions_from(low_digits)})/"
    at_most = rf"/{high_integer}\.({_write_fractions_to(high_digits)})/"
    if low_integer == high_integer:
        return [*options, f"({at_least} & {at_most})"]
    if high_integer - low_integer > 1:
        options.append(rf"/({_write_unsigned_regex(low_integer + 1, high_integer - 1)})\.[0-9]+/")
    return [*options, at_least, at_most]


def _split_decimal(number: float) -> tuple[int, str]:
    integer, _, fraction = f"{Decimal(repr(abs(number))):f}".partition(".")
    return int(integer), fraction.rstrip("0")


def _write_fractions_from(digits: str) -> str:
    """Return a regex for the digits after the point of each fraction that is at least 0.`digits`."""
    greater = [f"{digits[:index]}[{int(digit) + 1}-9]" for index, digit in enumerate(digits) if digit != "9"]
    return f"({'|'.join([*greater, digits or '[0-9]'])})[0-9]*"


def _write_fractions_to(digits: str) -> str:
    """Return a regex for the digits after the point of each fraction that is at most 0.`digits`."""
    less = [f"{digits[:index]}[0-{int(digit) - 1}][0-9]*" for index, digit in enumerate(digits) if digit != "0"]
    prefixes = [digits[:length] for length in range(1, len(digits))]
    return "|".join([*less, *prefixes, f"{digits or 0}0*"])


def _write_integer_regex(low: int, high: int, minus: str = "-", plus: str = "") -> str:
    options = [f"{minus}({_write_unsigned_regex(max(-high, 1), -low)})"] if low < 0 else []
    if high >= 0:
        options.append(f"{plus}({_write_unsigned_regex(max(low, 0), high)})")
    return "|".join(options)


def _write_unsigned_regex(low: int, high: int) -> str:
    """Cover the range from the left with blocks of a prefix, one digit from a range, and any further digits."""
    options = []
    while low <= high:
        digits = str(low)
        max_length = len(str(high + 1)) - 1
        if digits.rstrip("0") == "1" and len(digits) <= max_length:
            options.append(f"[1-9][0-9]{{{len(digits) - 1},{max_length - 1}}}")
            low = 10**max_length
            continue
        free_count = min(len(digits) - len(digits.rstrip("0") or "0"), len(str(high - low + 1)) - 1)
        prefix = digits[: -free_count - 1]
        first = int(digits[-free_count - 1])
        block_count = min(10 - first, (high - low + 1) // 10**free_count)
        options.append(f"{prefix}[{first}-{first + block_count - 1}][0-9]{{{free_count}}}")
        low += block_count * 10**free_count
    return "|".join(options)

"""Parses a `pattern`: ECMA-262 syntax, plus the inline flags and escapes of Python and Rust that Pydantic passes on."""

import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from specd.daemon.structured.schemas.budget import make_schema_error
from specd.errors import RequestError

MAX_GROUP_DEPTH = 50


@dataclass(frozen=True, slots=True)
class CharacterSet:
    """One character of a set, as a bracket expression that both Rust and the `regex` package read.

    Validators disagree on `.`, `\\d`, `\\w` and `\\s`: `ecma_source` is the meaning that JSON Schema specifies, and
    `unicode_source` is the meaning in Python.
    """

    ecma_source: str
    unicode_source: str
    ignore_case: bool = False

    def contains_character(self, character: str) -> bool:
        return compile_character_set(self.ecma_source, self.ignore_case)(character) is not None


@dataclass(frozen=True, slots=True)
class LiteralCharacter:
    character: str

    def contains_character(self, character: str) -> bool:
        return character == self.character


@dataclass(frozen=True, slots=True)
class Concatenation:
    parts: tuple["PatternNode", ...]


@dataclass(frozen=True, slots=True)
class Alternation:
    options: tuple["PatternNode", ...]


@dataclass(frozen=True, slots=True)
class Repetition:
    body: "PatternNode"
    min_count: int
    max_count: int | None


@dataclass(frozen=True, slots=True)
class Anchor:
    at_end: bool


@dataclass(frozen=True, slots=True)
class Lookaround:
    body: "PatternNode"
    behind: bool
    negated: bool


PatternNode = CharacterSet | LiteralCharacter | Concatenation | Alternation | Repetition | Anchor | Lookaround

_ALL_CHARACTERS = r"\x00-\U0010FFFF"
ANY_CHARACTER = CharacterSet(f"[{_ALL_CHARACTERS}]", f"[{_ALL_CHARACTERS}]")
_DOT = (r"[^\n\r\u2028\u2029]", r"[^\n]")
_SHORTHAND_CLASSES = {
    "d": ("0-9", r"\d"),
    "w": ("0-9A-Za-z_", r"\w\p{N}"),
    "s": (r"\t-\r \xA0\u1680\u2000-\u200A\u2028\u2029\u202F\u205F\u3000\uFEFF", r"\s\x1C-\x1F"),
}
_CONTROL_ESCAPES = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "0": "\0"}
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@lru_cache(maxsize=4096)
def compile_character_set(source: str, ignore_case: bool) -> Callable[[str], Any]:
    """Return a function that matches one character. `re` has neither Unicode properties nor set operations."""
    import regex  # not at the top, to keep it out of the daemon's start

    flags = regex.V1 | regex.IGNORECASE if ignore_case else regex.V1
    try:
        match: Callable[[str], Any] = regex.compile(source, flags).fullmatch
    except regex.error as error:
        raise make_schema_error(f"a pattern has an invalid character class: {error}") from None
    return match


@lru_cache(maxsize=1024)
def parse_pattern(pattern: str) -> PatternNode:
    return _PatternParser(pattern).parse_pattern()


def make_pattern_error(pattern: str, reason: str) -> RequestError:
    return make_schema_error(f"pattern {reprlib.repr(pattern)} {reason}")


class _PatternParser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._position = 0
        self._flags: set[str] = set()

    def parse_pattern(self) -> PatternNode:
        node = self._parse_alternation(depth=0)
        if self._position < len(self._pattern):
            raise self._make_error("an unmatched parenthesis")
        return node

    def _make_error(self, problem: str) -> RequestError:
        return make_pattern_error(self._pattern, f"has {problem} at position {self._position}")

    def _try_consume(self, token: str) -> re.Match[str] | None:
        """Consume the regular expression `token` if the remaining text starts with it."""
        if match := re.compile(token, re.DOTALL).match(self._pattern, self._position):
            self._position = match.end()
        return match

    def _read_character(self) -> str:
        if self._position == len(self._pattern):
            raise self._make_error("an unexpected end")
        self._position += 1
        return self._pattern[self._position - 1]

    def _parse_alternation(self, depth: int) -> PatternNode:
        if depth > MAX_GROUP_DEPTH:
            raise self._make_error(f"more than {MAX_GROUP_DEPTH} nested groups")
        options = [self._parse_concatenation(depth)]
        while self._try_consume(r"\|"):
            options.append(self._parse_concatenation(depth))
        return options[0] if len(options) == 1 else Alternation(tuple(options))

    def _parse_concatenation(self, depth: int) -> PatternNode:
        parts: list[PatternNode] = []
        while True:
            if "x" in self._flags:
                self._try_consume(r"(?:\s|#[^\n]*)*")
            if self._try_consume(r"(?=[|)]|\Z)"):
                return parts[0] if len(parts) == 1 else Concatenation(tuple(parts))
            if flags := self._try_consume(r"\(\?([imsux]*)(?:-([imsux]+))?\)"):
                self._set_flags(flags)
            elif counts := self._parse_quantifier():
                if not parts:
                    raise self._make_error("nothing to repeat")
                parts.append(Repetition(parts.pop(), *counts))
                self._try_consume(r"\?")  # laziness does not change which strings match
                if self._parse_quantifier():
                    raise self._make_error("an unsupported second quantifier")
            else:
                parts.append(self._parse_atom(depth))

    def _set_flags(self, flags: re.Match[str]) -> None:
        self._flags = (self._flags | set(flags[1])) - set(flags[2] or "")

    def _parse_quantifier(self) -> tuple[int, int | None] | None:
        match = self._try_consume(r"[*+?]|\{ *([0-9]{1,9}) *(?:(,) *([0-9]{1,9})? *)?\}")
        if match is None or match[1] is None:
            return _QUANTIFIERS[match[0]] if match else None
        min_count = int(match[1])
        if not match[3]:
            return min_count, None if match[2] else min_count
        max_count = int(match[3])
        if max_count < min_count:
            raise self._make_error("a repetition whose minimum exceeds its maximum")
        return min_count, max_count

    def _parse_atom(self, depth: int) -> PatternNode:
        if anchor := self._try_consume(r"[$^]|\\[AZz]"):
            return Anchor(at_end=anchor[0] not in ("^", r"\A"))
        if boundary := self._try_consume(r"\\[bB]"):
            return _make_word_boundary(negated=boundary[0] == r"\B")
        if self._try_consume(r"\{,[0-9]+\}"):
            raise self._make_error("a repetition without a minimum, which JavaScript and Python read differently,")
        if self._try_consume(r"\("):
            return self._parse_group(depth + 1)
        if self._try_consume(r"\."):
            return ANY_CHARACTER if "s" in self._flags else CharacterSet(*_DOT)
        member = self._parse_bracket_expression() if self._try_consume(r"\[") else self._parse_member()
        if isinstance(member, tuple):
            sources = member
        elif "i" in self._flags:
            sources = (f"[{_escape_character(member)}]",) * 2
        else:
            return LiteralCharacter(member)
        return CharacterSet(*sources, ignore_case="i" in self._flags)

    def _parse_group(self, depth: int) -> PatternNode:
        outer_flags = self._flags
        lookaround = self._try_consume(r"\?(<?)([=!])")
        if not lookaround and (flags := self._try_consume(r"\?([imsux]*)(?:-([imsux]+))?:")):
            self._set_flags(flags)
        elif not lookaround and not self._try_consume(r"\?P?<\w+>|(?!\?)"):
            raise self._make_error("an unsupported kind of group")
        body = self._parse_alternation(depth)
        if not self._try_consume(r"\)"):
            raise self._make_error("an unclosed group")
        self._flags = outer_flags
        return Lookaround(body, behind=bool(lookaround[1]), negated=lookaround[2] == "!") if lookaround else body

    def _parse_bracket_expression(self) -> tuple[str, str]:
        negated = bool(self._try_consume(r"\^"))
        members: list[tuple[str, str]] = []
        while not self._try_consume(r"\]"):
            posix_class = self._try_consume(r"\[:\^?[a-z]+:\]")
            first = (f"[{posix_class[0]}]",) * 2 if posix_class else self._parse_member()
            if isinstance(first, tuple):
                members.append(first)
                continue
            source = _escape_character(first)
            if self._try_consume(r"-(?!\]|\\[dDwWsSpP])"):
                last = self._parse_member()
                if isinstance(last, tuple) or last < first:
                    raise self._make_error("an invalid character range")
                source += f"-{_escape_character(last)}"
            members.append((source, source))
        if not members:
            members = [(_ALL_CHARACTERS, _ALL_CHARACTERS)]
            negated = not negated
        negation = "^" if negated else ""
        ecma_source, unicode_source = (f"[{negation}{''.join(sources)}]" for sources in zip(*members, strict=True))
        return ecma_source, unicode_source

    def _parse_member(self) -> str | tuple[str, str]:
        """Return one character, or the ECMA-262 and Unicode sources of a class escape."""
        if (character := self._read_character()) != "\\":
            return character
        if shorthand := self._try_consume("[dDwWsS]"):
            negation = "^" if shorthand[0].isupper() else ""
            ecma_members, unicode_members = _SHORTHAND_CLASSES[shorthand[0].lower()]
            return f"[{negation}{ecma_members}]", f"[{negation}{unicode_members}]"
        if unicode_property := self._try_consume(r"[pP](?:\{[\w =-]+\}|[A-Z])"):
            return (f"[\\{unicode_property[0]}]",) * 2
        if pair := self._try_consume(r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"):
            return bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be")
        if code := self._try_consume(r"x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[xu]\{[0-9a-fA-F]{1,6}\}"):
            code_point = int(code[0][1:].strip("{}"), 16)
            if code_point > 0x10FFFF or 0xD800 <= code_point <= 0xDFFF:
                raise self._make_error("an escape that is not a Unicode scalar value")
            return chr(code_point)
        if control := self._try_consume("c([A-Za-z])"):
            return chr(ord(control[1]) % 32)
        character = self._read_character()
        if character.isascii() and character.isalnum() and character not in _CONTROL_ESCAPES:
            raise self._make_error(f"the unsupported backreference or escape \\{character}")
        return _CONTROL_ESCAPES.get(character, character)


def _escape_character(character: str) -> str:
    return character if character.isascii() and character.isalnum() else f"\\U{ord(character):08X}"


def _make_word_boundary(negated: bool) -> PatternNode:
    word = parse_pattern(r"\w")
    return Alternation(
        tuple(
            Concatenation((Lookaround(word, True, side), Lookaround(word, False, side == negated)))
            for side in (False, True)
        )
    )

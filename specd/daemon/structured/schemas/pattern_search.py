"""Searches a string for a `pattern` without backtracking, by advancing all candidate positions at once."""

from specd.daemon.structured.schemas.budget import StepBudget
from specd.daemon.structured.schemas.pattern_syntax import (
    Alternation,
    Anchor,
    CharacterSet,
    Concatenation,
    LiteralCharacter,
    Lookaround,
    PatternNode,
    Repetition,
    parse_pattern,
)


def search_pattern(pattern: str, text: str, budget: StepBudget) -> bool:
    search = _PatternSearch(text, budget)
    return search.advance_positions(parse_pattern(pattern), search.all_positions, backward=False) != 0


class _PatternSearch:
    """A set of positions is an integer whose bit i stands for the position before `text[i]`."""

    def __init__(self, text: str, budget: StepBudget) -> None:
        self.all_positions = (2 << len(text)) - 1
        self._text = text
        self._alphabet = set(text)
        self._budget = budget
        self._masks: dict[int, int] = {}

    def advance_positions(self, node: PatternNode, positions: int, backward: bool) -> int:
        """Return the positions at which `node` can end, given those at which it can start, or the reverse."""
        if not positions:
            return 0
        self._budget.spend_steps("pattern", 1 + len(self._text) // 10_000)
        match node:
            case LiteralCharacter() | CharacterSet():
                mask = self._get_mask(node)
                return (positions >> 1) & mask if backward else (positions & mask) << 1
            case Anchor(at_end):
                return positions & (1 << len(self._text) if at_end else 1)
            case Lookaround():
                return positions & self._get_mask(node)
            case Concatenation(parts):
                for part in reversed(parts) if backward else parts:
                    positions = self.advance_positions(part, positions, backward)
                    if not positions:
                        break
                return positions
            case Alternation(options):
                reached = 0
                for option in options:
                    reached |= self.advance_positions(option, positions, backward)
                return reached
            case Repetition():
                return self._repeat_body(node, positions, backward)

    def _repeat_body(self, node: Repetition, positions: int, backward: bool) -> int:
        for _ in range(node.min_count):
            previous = positions
            positions = self.advance_positions(node.body, positions, backward)
            if positions == previous:
                break
        if node.max_count is None and not backward and isinstance(node.body, LiteralCharacter | CharacterSet):
            mask = self._get_mask(node.body)
            return positions | (((positions & mask) + mask) ^ mask)  # the carry crosses each run of matching characters
        reached = positions
        count = node.min_count
        while positions and count != node.max_count:
            positions = self.advance_positions(node.body, positions, backward) & ~reached
            reached |= positions
            count += 1
        return reached

    def _get_mask(self, node: LiteralCharacter | CharacterSet | Lookaround) -> int:
        """Return the positions at which `node` matches."""
        if id(node) not in self._masks:
            self._masks[id(node)] = self._compute_mask(node)
        return self._masks[id(node)]

    def _compute_mask(self, node: LiteralCharacter | CharacterSet | Lookaround) -> int:
        if isinstance(node, Lookaround):
            mask = self.advance_positions(node.body, self.all_positions, backward=not node.behind)
            return self.all_positions & ~mask if node.negated else mask
        self._budget.spend_steps("pattern", len(self._alphabet) // 4 + len(self._text) // 100)
        bits = {ord(character): "01"[node.contains_character(character)] for character in self._alphabet}
        return int("0" + self._text[::-1].translate(bits), 2)

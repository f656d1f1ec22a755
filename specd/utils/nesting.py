"""Measures the nesting of decoded JSON without recursion."""

import itertools
from typing import Any


def exceeds_depth(value: Any, max_depth: int) -> bool:
    """Return whether `value` has more than `max_depth` levels of lists and dicts."""
    values = [value]
    for _ in range(max_depth + 1):
        containers = [item for item in values if isinstance(item, dict | list)]
        if not containers:
            return False
        children = (container.values() if isinstance(container, dict) else container for container in containers)
        values = list(itertools.chain.from_iterable(children))
    return True

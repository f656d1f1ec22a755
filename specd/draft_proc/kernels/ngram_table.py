"""A hash table of fixed size from n-grams to their next tokens, for what lookup learns across requests.

It holds the entries of all cache salts. A key is the 64-bit hash of a salt key and an n-gram, and has one index, where
it overwrites any other entry. So there is no state for each salt, and no eviction or resizing that could delay a step.
"""

import ctypes
from typing import Annotated

from specd.backends.jit.declarations import Float32, Int32, UInt32, library_function
from specd.backends.jit.structs import HeapList, InlineList, Struct, native_struct

MAX_ENTRY_TOKENS = 6
AVERAGE_WINDOW = 8  # in updates of one entry; longer windows predicted no more tokens


@native_struct
class TokenValue(Struct):
    token_id: UInt32
    value: Float32


@native_struct
class TableEntry(Struct):
    key: int
    update_count: Int32
    averages: Annotated[InlineList[TokenValue], MAX_ENTRY_TOKENS]


@native_struct
class NgramTable(Struct):
    entries: HeapList[TableEntry]


def create_table(size_bytes: int) -> NgramTable:
    table = NgramTable()
    table.entries.reset(size_bytes // ctypes.sizeof(TableEntry))
    return table


@library_function
def get_entry(table: NgramTable, key: int) -> TableEntry:
    """Return the entry at the index of `key`. The caller must compare its key."""
    return table.entries[key % len(table.entries)]


@library_function
def find_token(values: InlineList[TokenValue], token_id: int) -> int:
    """Return the index of `token_id` in `values`, or -1."""
    for index in range(len(values)):
        if values[index].token_id == token_id:
            return index
    return -1


@library_function
def update_entry(table: NgramTable, key: int, values: InlineList[TokenValue]) -> None:
    """Add `values` to the moving averages under `key`, in which any other token counts as 0. The highest are kept.

    A new entry starts as if it had one update without tokens, so that repeated evidence has higher values.
    """
    entry = get_entry(table, key)
    averages = entry.averages
    if entry.key != key:
        entry.key = key
        entry.update_count = 1
        averages.resize(0)
    entry.update_count = min(entry.update_count + 1, AVERAGE_WINDOW)
    for average in averages:
        value_index = find_token(values, average.token_id)
        value = values[value_index].value if value_index >= 0 else 0.0
        average.value += (value - average.value) / entry.update_count
    for token in values:
        if find_token(averages, token.token_id) >= 0:
            continue
        lowest = averages.add_item() if averages.count_free_items() else averages[0]
        for average in averages:
            if average.value < lowest.value:
                lowest = average
        if token.value / entry.update_count >= lowest.value:
            lowest.token_id = token.token_id
            lowest.value = token.value / entry.update_count

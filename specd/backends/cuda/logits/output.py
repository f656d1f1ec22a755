"""The ForwardOutput, PendingPass and TokenSelector protocols over logits on the device."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from specd.backends.cuda.kernels.top_logits import LogitsBuffers
from specd.backends.cuda.logits.columns import ColumnMap
from specd.backends.cuda.logits.layout import SELECTED_IDS, SELECTED_PROBS, TOP_IDS, TOP_LOGPROBS, TOP_PROBS
from specd.backends.cuda.logits.logprobs import LogprobTable, make_token_logprobs
from specd.backends.cuda.logits.queries import QueryLauncher
from specd.backends.cuda.logits.transfers import Download
from specd.backends.protocol import NON_FINITE_LOGITS_MESSAGE, NUM_TOP_TOKENS, TokenLogprobs
from specd.backends.selection import SelectionQuery, TokenSelector, TopTokens


class DeviceLogitsOutput:
    """Its copy of the rows' results stays valid, and the logits only until the next pass."""

    def __init__(
        self,
        buffers: LogitsBuffers,
        columns: ColumnMap,
        launcher: QueryLauncher,
        row_count: int,
        queries: Mapping[int, SelectionQuery],
    ) -> None:
        self.has_logits = True
        self.vocab_size = columns.vocab_size
        self._buffers = buffers
        self._columns = columns
        self._launcher = launcher
        self._row_count = row_count
        self._queries = queries
        self._logprob_table: LogprobTable | None = None
        self._results = self._enqueue_queries(queries)

    @property
    def scanner(self) -> TokenSelector:
        return self

    def wait(self) -> "DeviceLogitsOutput":
        """Block until the pass has ended."""
        self._results.wait()
        return self

    def get_argmax(self, row: int) -> int:
        self._validate_finite(row)
        return int(self._results.integers.item(row, TOP_IDS))

    def get_top_tokens(self, row: int) -> list[tuple[int, float]]:
        self._validate_finite(row)
        return self._results.read_pairs(row, TOP_IDS, TOP_PROBS, NUM_TOP_TOKENS, 0.0)

    def get_logits(self, row: int) -> NDArray[np.float32]:
        self._validate_finite(row)
        assert self.has_logits
        return self._columns.order_by_token(self._buffers.values[0, row].cpu().numpy())

    def compute_logprobs(self, first_row: int, token_ids: Sequence[int], top_count: int) -> list[TokenLogprobs]:
        """The device is needed only for what the top tokens do not cover, and then usually once for all rows."""
        requests = dict(enumerate(token_ids, first_row))
        entries = {row: self._read_logprobs(row, token_id, top_count) for row, token_id in requests.items()}
        if None in entries.values():
            table = self._fetch_logprobs(requests, top_count)
            return [table.get_entry(row, top_count) for row in requests]
        return [entry for entry in entries.values() if entry]

    def get_prefetched(self, row: int) -> tuple[SelectionQuery, TopTokens] | None:
        query = self._queries.get(row)
        return query and (query, self._read_selected(self._results, row))

    def prefetch_rows(self, queries: Mapping[int, SelectionQuery]) -> None:
        self._queries = queries
        self._results = self._enqueue_queries(queries)

    def select_tokens(self, row: int, query: SelectionQuery) -> TopTokens:
        results = self._enqueue_queries({row: query})
        results.wait()
        return self._read_selected(results, row)

    def _enqueue_queries(self, queries: Mapping[int, SelectionQuery]) -> Download:
        assert self.has_logits
        if queries:
            assert min(queries) >= 0 and max(queries) < self._row_count  # a kernel checks no bounds
            self._launcher.enqueue_queries(queries.items())
        return Download(self._buffers.results[: self._row_count])

    def _read_selected(self, results: Download, row: int) -> TopTokens:
        self._validate_finite(row)
        return results.read_pairs(row, SELECTED_IDS, SELECTED_PROBS, NUM_TOP_TOKENS, 0.0)

    def _fetch_logprobs(self, token_ids: dict[int, int], top_count: int) -> LogprobTable:
        """Return a table with `token_ids`, by row. The first one also has every other row's selected or top token."""
        table = self._logprob_table
        if table and table.top_count >= top_count and token_ids.items() <= table.token_ids.items():
            return table
        assert self.has_logits
        if table and table.top_count >= top_count:
            return LogprobTable(self._buffers, self._columns, token_ids, top_count)
        fields = [SELECTED_IDS if row in self._queries else TOP_IDS for row in range(self._row_count)]
        token_ids = {row: self._results.integers.item(row, field) for row, field in enumerate(fields)} | token_ids
        self._logprob_table = LogprobTable(self._buffers, self._columns, token_ids, top_count)
        return self._logprob_table

    def _read_logprobs(self, row: int, token_id: int, top_count: int) -> TokenLogprobs | None:
        """Return the entry if the top tokens of `row` determine it."""
        self._validate_finite(row)
        if top_count <= NUM_TOP_TOKENS:
            top_logprobs = self._results.read_pairs(row, TOP_IDS, TOP_LOGPROBS, NUM_TOP_TOKENS, -math.inf)
            for rank, (top_id, logprob) in enumerate(top_logprobs, 1):
                if top_id == token_id:
                    return make_token_logprobs(logprob, rank, top_logprobs[:top_count])
        return None

    def _validate_finite(self, row: int) -> None:
        self._results.wait()
        if not self._results.floats.item(row, TOP_PROBS) > 0:
            raise FloatingPointError(NON_FINITE_LOGITS_MESSAGE)

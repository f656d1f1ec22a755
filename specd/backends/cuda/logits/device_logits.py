"""The buffers and kernels that follow a model's `lm_head`."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from specd.backends.cuda.capacity import MAX_LOGITS_ROWS
from specd.backends.cuda.device import allocate_tensor, get_device
from specd.backends.cuda.kernels.top_logits import LogitsBuffers, find_top_tokens
from specd.backends.cuda.launch import Rows
from specd.backends.cuda.logits.columns import ColumnMap
from specd.backends.cuda.logits.layout import RESULT_WORDS, get_group_count
from specd.backends.cuda.logits.output import DeviceLogitsOutput
from specd.backends.cuda.logits.queries import QueryLauncher
from specd.backends.protocol import NUM_TOP_TOKENS, Span, Vocabulary
from specd.backends.selection import SelectionQuery


class DeviceLogits:
    """A pass calls `begin_pass`, writes `values`, runs `launch_kernels`, and then `enqueue_results`.

    `top_token_ids`, int32 [row, NUM_TOP_TOKENS], then has each row's top tokens for a later kernel to read: the
    selected ones if the row has a query. An unused entry is 0.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        column_count: int,
        logit_scale: float,
        soft_cap: float | None,
        column_token_ids: NDArray[np.int64] | None = None,
        max_rows: int = MAX_LOGITS_ROWS,
    ) -> None:
        """`column_token_ids` is for a reduced vocabulary. A column whose id is not in `vocabulary` is masked."""
        self._logit_scale = logit_scale
        self._soft_cap = soft_cap or 0.0
        self._columns = ColumnMap.from_vocabulary(vocabulary, column_count, column_token_ids)
        self.values = allocate_tensor(1, max_rows, column_count)
        self.top_token_ids = allocate_tensor(max_rows, NUM_TOP_TOKENS, dtype=torch.int32).zero_()
        self._buffers = LogitsBuffers(
            values=self.values,
            token_ids=torch.from_numpy(self._columns.token_ids).to(get_device().torch_device),
            group_maxima=allocate_tensor(max_rows, get_group_count(column_count)),
            group_sums=allocate_tensor(max_rows, get_group_count(column_count)),
            results=allocate_tensor(max_rows, RESULT_WORDS, dtype=torch.int32),
            top_token_ids=self.top_token_ids,
        )
        self._launcher = QueryLauncher(self._buffers, self._columns)
        self._output: DeviceLogitsOutput | None = None

    def begin_pass(self) -> None:
        """Record that the previous pass's logits are overwritten. Its output keeps the results that it has copied."""
        if self._output:
            self._output.has_logits = False

    def launch_kernels(self, rows: Rows) -> None:
        find_top_tokens(rows, self._buffers, self._logit_scale, self._soft_cap)

    def enqueue_results(self, spans: Sequence[Span]) -> DeviceLogitsOutput:
        """Enqueue the queries of `spans` and the copy of the results. The output waits for it when it is first read."""
        queries: dict[int, SelectionQuery] = {}
        row_count = 0
        for span in spans:
            row_count += span.num_logits
            if span.list_queries and span.num_logits:
                span_queries = span.list_queries(self._columns.vocab_size)
                assert len(span_queries) <= span.num_logits
                queries |= {
                    row: query for row, query in enumerate(span_queries, row_count - len(span_queries)) if query
                }
        return self.enqueue_rows(row_count, queries)

    def enqueue_rows(self, row_count: int, queries: Mapping[int, SelectionQuery] | None = None) -> DeviceLogitsOutput:
        """Like `enqueue_results`, for logits that belong to no span."""
        self._output = DeviceLogitsOutput(self._buffers, self._columns, self._launcher, row_count, queries or {})
        return self._output

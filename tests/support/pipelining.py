"""Gives a real backend the interface of a PipelinedBackend, and checks that its callers follow that protocol."""

from collections import deque
from dataclasses import replace

from specd.backends.pipelining import MAX_PENDING_PASSES, decode_token_reference


class PipelinedAdapter:
    """Each pass runs at its launch. `reference_count` is the number of token references so far."""

    def __init__(self, backend):
        self.pending_passes = deque()
        self.reference_count = 0
        self._backend = backend
        self._last_pass = None

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def forward(self, spans):
        return self.launch_forward(spans).wait()

    def launch_forward(self, spans):
        assert len(self.pending_passes) < MAX_PENDING_PASSES
        logits_output = self._backend.forward([self._resolve_references(span) for span in spans])
        if self._last_pass:
            self._last_pass.logits_output = None
        self._last_pass = _AdaptedPass(self.pending_passes, logits_output, sum(span.num_logits for span in spans))
        self.pending_passes.append(self._last_pass)
        return self._last_pass

    def _resolve_references(self, span):
        token_ids = list(span.token_ids)
        for index in range(span.num_computed_tokens, len(token_ids)):
            if token_ids[index] < 0:
                row, rank = decode_token_reference(token_ids[index])
                token_ids[index] = self._last_pass.get_top_tokens(row)[rank][0]
                self.reference_count += 1
        return replace(span, token_ids=token_ids)


class _AdaptedPass:
    """Only its top tokens outlive the next launch."""

    def __init__(self, pending_passes, logits_output, row_count):
        self.logits_output = logits_output
        self._pending_passes = pending_passes
        self._top_tokens = [logits_output.get_top_tokens(row) for row in range(row_count)]

    def __getattr__(self, name):
        return getattr(self.logits_output, name)

    def wait(self):
        assert self._pending_passes.popleft() is self
        return self

    def get_top_tokens(self, row):
        return self._top_tokens[row]

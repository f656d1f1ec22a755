"""The data that one step passes from the scheduler to the model runner and back."""

from dataclasses import dataclass

from specd.backends.protocol import Span
from specd.target_proc.draft_selection import SelectedDraft
from specd.target_proc.sequence import Sequence


@dataclass(slots=True)
class SchedulerOutput:
    """The sequences of one step, before their drafts are known."""

    max_draft_tokens: dict[Sequence, int]  # for each sequence that may run in this step, in priority order
    admitted: list[Sequence]  # all that the KV cache holds, including any that a dedicated prefill pass leaves out
    decoding: list[Sequence]  # those that may run and have completed their prefill

    @property
    def sequences(self) -> list[Sequence]:
        return list(self.max_draft_tokens)

    @property
    def is_decode_only(self) -> bool:
        return len(self.decoding) == len(self.max_draft_tokens)


@dataclass(slots=True)
class ScheduledSequence:
    """One sequence's part of a forward pass: a chunk of its prefill, or its last token followed by `draft`."""

    sequence: Sequence
    span: Span
    draft: SelectedDraft

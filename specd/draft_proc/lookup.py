"""What lookup shares between sequences, and when it recycles tokens. `kernels.lookup` finds the tokens."""

import math

from specd.backends.jit.structs import create_pointer
from specd.draft_proc.kernels.hashing import derive_salt_key
from specd.draft_proc.kernels.loader import load_kernels
from specd.draft_proc.kernels.lookup import SequenceLookup
from specd.draft_proc.kernels.ngram_index import initialize_index
from specd.draft_proc.kernels.ngram_table import create_table
from specd.ipc.messages import DraftRequest, OpenSequence

HISTORY_BYTES = 32 << 20  # 2**19 entries, of which an output token writes two
RECYCLING_BYTES = 16 << 20  # 2**18 entries

# Recycling runs for a node only if its gain, in proportion to the node's path probability, exceeds its cost.
RECYCLING_SECONDS = 2e-6
RECYCLING_GAIN = 0.1  # tokens
RECYCLING_SECONDS_WITH_MODEL = 80e-6  # Python then scores the recycled tokens again
RECYCLING_GAIN_WITH_MODEL = 0.01  # a draft model or a head finds most of the same tokens
MAX_RECYCLING_TOKEN_COST = 0.4  # in output tokens, for one draft token; few recycled tokens are more probable


class Lookup:
    def __init__(self, min_match_length: int, has_model: bool) -> None:
        self.min_recycling_prob = math.inf  # the path probability above which a node gets recycled tokens
        self._min_match_length = min_match_length
        self._history_table = create_table(HISTORY_BYTES)
        self._recycling_table = create_table(RECYCLING_BYTES)
        self._seconds_per_recycled_token = (
            RECYCLING_SECONDS_WITH_MODEL / RECYCLING_GAIN_WITH_MODEL
            if has_model
            else RECYCLING_SECONDS / RECYCLING_GAIN
        )

    def open_sequence(self, lookup: SequenceLookup, message: OpenSequence) -> None:
        """Initialize `lookup`, and index the references and the tokens of `message`."""
        index, history, recycler = lookup.index, lookup.history, lookup.recycler
        lookup.is_sampled = message.sampling_params.temperature > 0
        lookup.min_recycling_prob = self.min_recycling_prob
        index.key = history.salt_key = recycler.salt_key = derive_salt_key(message.cache_salt)
        index.min_match_length = history.min_match_length = self._min_match_length
        history.table = create_pointer(self._history_table)
        recycler.table = create_pointer(self._recycling_table)
        recycler.sequence_id = message.sequence_id
        initialize_index(index, message.reference_token_ids, message.token_ids)
        load_kernels().index_new_tokens(index)

    def begin_request(self, request: DraftRequest) -> None:
        token_count = min(len(request.verify_results), len(request.costs) - 1)
        is_useful = self._min_match_length == 1 and request.costs[token_count] < MAX_RECYCLING_TOKEN_COST * token_count
        self.min_recycling_prob = (
            self._seconds_per_recycled_token / request.seconds_per_token if is_useful else math.inf
        )

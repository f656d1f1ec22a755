"""Decides which requests are admitted, run and are preempted, and isolates one that crashes the target.

Slots and queue entries are allocated max-min fairly: among clients first, then among one client's request groups.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable

from specd.daemon.engine.request_state import RequestGroup, RequestState

# A request that was running during ISOLATION_CRASH_COUNT crashes continues alone, for ISOLATION_STEP_COUNT steps.
# Few steps suffice, since a poison request resumes at the token at which it fails.
ISOLATION_CRASH_COUNT = 2
ISOLATION_STEP_COUNT = 8
POISON_CRASH_COUNT = 4  # includes two crashes in isolation, since one could be a coincidence
# With more clients than slots, requests run round-robin. A time slice lasts at least MIN_TIME_SLICE_SECONDS, and
# TIME_SLICE_RESUME_RATIO times as long as resuming the request took.
MIN_TIME_SLICE_SECONDS = 1.0
TIME_SLICE_RESUME_RATIO = 10


class RequestQueue:
    """Holds all unfinished requests, by id.

    Background requests have a separate capacity, so a batch cannot use up that of interactive requests.
    """

    def __init__(self, max_sequences: int, max_waiting: int) -> None:
        self.max_sequences = max_sequences
        self.max_waiting = max_waiting
        self.groups: dict[int, RequestGroup] = {}
        self.waiting: dict[int, RequestState] = {}
        self.running: dict[int, RequestState] = {}
        self._request_ids = itertools.count()
        self._sequence_ids = itertools.count()
        self._round_robin_counter = itertools.count()
        self._client_round_robin_indices: dict[int, int] = {}  # like RequestGroup.round_robin_index, by client id

    def set_max_sequences(self, max_sequences: int) -> None:
        self.max_sequences = max_sequences

    def set_max_waiting(self, max_waiting: int) -> None:
        self.max_waiting = max_waiting

    def get_capacity(self, background: bool) -> int:
        return self.max_waiting + self._get_slot_count(background)

    def can_admit(self, client_id: int, choice_count: int, background: bool) -> bool:
        """Return whether a group with `choice_count` choices fits, or is within its fair share of the capacity.

        Larger groups of the same client count only as `choice_count`, and larger clients only as much as this one.
        Admitted requests are never dropped, so the queue can exceed its capacity until the larger ones have shrunk.
        """
        client_counts = Counter({client_id: choice_count})
        for group in self.groups.values():
            if group.background != background:
                continue
            if group.client.id == client_id:
                client_counts[client_id] += min(len(group.states), choice_count)
            else:
                client_counts[group.client.id] += len(group.states)
        total_count = sum(min(count, client_counts[client_id]) for count in client_counts.values())
        return total_count <= self.get_capacity(background)

    def add_group(self, group: RequestGroup) -> None:
        """Create the request states of `group`, and add them to `waiting`."""
        for index in range(group.total_choice_count):
            state = RequestState(next(self._request_ids), group, index)
            group.states[index] = state
            self.waiting[state.id] = state
        group.id = group.states[0].id
        group.round_robin_index = next(self._round_robin_counter)
        self.groups[group.id] = group
        self._client_round_robin_indices.setdefault(group.client.id, group.round_robin_index)

    def remove_request(self, state: RequestState) -> None:
        if state.id in self.running:
            self._requeue_request(state)
            state.group.round_robin_index = next(self._round_robin_counter)
            self._client_round_robin_indices[state.client_id] = state.group.round_robin_index
        del self.waiting[state.id]
        del state.group.states[state.index]
        if not state.group.states:
            del self.groups[state.group.id]
            if all(group.client.id != state.client_id for group in self.groups.values()):
                del self._client_round_robin_indices[state.client_id]

    def start_next_request(self, now: float) -> tuple[RequestState, RequestState | None] | None:
        """Move a request to `running`. Return it with the request that it preempted, or None if none can start."""
        candidates = self._get_candidates()
        if not candidates:
            return None
        if any(map(_is_isolated, (candidates[0], *self.running.values()))):
            if self.running:
                return None
            return self._start_request(candidates[0], now), None
        for candidate in candidates:
            if self._has_free_slot(candidate.group.background):
                return self._start_request(candidate, now), None
            if victim := self._choose_victim(candidate, now):
                self._requeue_request(victim)
                self._client_round_robin_indices[victim.client_id] = next(self._round_robin_counter)
                return self._start_request(candidate, now), victim
        return None

    def record_output(self, state: RequestState, now: float) -> None:
        """Record that `state` produced output. Its time slice begins with the first output after each start."""
        assert state.start_time is not None
        if state.starts_without_output:
            state.starts_without_output = 0
            resume_seconds = 0.0 if state.last_output_time is None else now - state.start_time
            state.time_slice_end_time = now + max(MIN_TIME_SLICE_SECONDS, TIME_SLICE_RESUME_RATIO * resume_seconds)
        state.last_output_time = now

    def advance_isolation(self, state: RequestState) -> bool:
        """Count one step of `state`, and return whether that ended its isolation.

        It is then requeued, so that the next isolated request can run alone.
        """
        if _is_isolated(state):
            state.isolated_step_count += 1
        if state.isolated_step_count < ISOLATION_STEP_COUNT:
            return False
        state.crash_count = 0
        state.isolated_step_count = 0
        self._requeue_request(state)
        return True

    def requeue_after_crash(self) -> RequestState | None:
        """Requeue the running requests. Return the poison request, if one has reached POISON_CRASH_COUNT."""
        states = list(self.running.values())
        for state in states:
            state.crash_count += 1
            self._requeue_request(state)
        return next((state for state in states if state.crash_count >= POISON_CRASH_COUNT), None)

    def _get_slot_count(self, background: bool) -> int:
        """Return the slots of a priority class. Some are reserved, so that interactive requests need not preempt."""
        reserved_count = max(1, self.max_sequences // 8) if background else 0
        return max(1, self.max_sequences - reserved_count)

    def _has_free_slot(self, background: bool) -> bool:
        same_class_count = sum(state.group.background == background for state in self.running.values())
        return len(self.running) < self.max_sequences and same_class_count < self._get_slot_count(background)

    def _get_candidates(self) -> list[RequestState]:
        """Return the next request of each client in each priority class, in the order in which they should start."""
        client_counts, group_counts = _count_requests(self.running.values())

        def get_priority_within_client(state: RequestState) -> tuple[int, ...]:
            return not _is_isolated(state), group_counts.get(state.group, 0), state.group.round_robin_index, state.id

        def get_client_priority(state: RequestState) -> tuple[int, ...]:
            running_count = client_counts[state.client_id, state.group.background]
            round_robin_index = self._client_round_robin_indices[state.client_id]
            return not _is_isolated(state), state.group.background, running_count, round_robin_index

        states_by_client = defaultdict[tuple[int, bool], list[RequestState]](list)
        for group in self.groups.values():
            states_by_client[group.client.id, group.background] += group.states.values()
        candidates = []
        for states in states_by_client.values():
            startable_states = (state for state in states if state.tokenized_request and state.id in self.waiting)
            if candidate := min(startable_states, key=get_priority_within_client, default=None):
                candidates.append(candidate)
        return sorted(candidates, key=get_client_priority)

    def _choose_victim(self, candidate: RequestState, now: float) -> RequestState | None:
        """Return the running request that `candidate` may preempt. An imbalance of one slot causes no preemption."""
        client_counts, group_counts = _count_requests(self.running.values())

        def get_client_count(state: RequestState) -> int:
            return client_counts[state.client_id, state.group.background]

        def is_preemptible(state: RequestState) -> bool:
            if state.group.background != candidate.group.background:
                return state.group.background
            if state.client_id == candidate.client_id:
                return group_counts[state.group] >= group_counts[candidate.group] + 2
            if get_client_count(state) >= get_client_count(candidate) + 2:
                return True
            return not get_client_count(candidate) and state.time_slice_end_time <= now

        def get_usage(state: RequestState) -> tuple[int, ...]:
            return state.group.background, get_client_count(state), group_counts[state.group], state.sequence_id

        return max(filter(is_preemptible, self.running.values()), key=get_usage, default=None)

    def _start_request(self, state: RequestState, now: float) -> RequestState:
        self.running[state.id] = self.waiting.pop(state.id)
        if state.start_time is None:
            state.queue_seconds = now - state.group.arrival_time
        state.sequence_id = next(self._sequence_ids)
        state.start_time = now
        # Preemption can lose a prefill's progress, so each attempt gets twice as long as the previous one.
        state.time_slice_end_time = now + MIN_TIME_SLICE_SECONDS * 2**state.starts_without_output
        state.starts_without_output += 1
        return state

    def _requeue_request(self, state: RequestState) -> None:
        self.waiting[state.id] = self.running.pop(state.id)


def _count_requests(states: Iterable[RequestState]) -> tuple[Counter[tuple[int, bool]], Counter[RequestGroup]]:
    """Return the number of `states` by (client id, background), and by group."""
    groups = [state.group for state in states]
    return Counter((group.client.id, group.background) for group in groups), Counter(groups)


def _is_isolated(state: RequestState) -> bool:
    return state.crash_count >= ISOLATION_CRASH_COUNT

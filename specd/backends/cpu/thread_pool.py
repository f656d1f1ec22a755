"""Persistent threads that run a complete forward pass without the GIL.

A pass is a list of phases, each a kernel and a number of work items. Threads claim ranges of items from one atomic
cursor. The thread that finishes a phase's last item opens the next phase, so none waits for a thread that has no work.
"""

import platform
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from specd.backends.cpu import emit, isa
from specd.backends.cpu.compiler import Kernel, compile_kernel, pack_record
from specd.backends.cpu.emit import I32, I64, VOID, Builder
from specd.backends.jit.declarations import IntPointer, ir_intrinsic, kernel_helper

# Indices of the control words. The two that change throughout a pass are in other cache lines than the rest.
# The cursor is (the open phase's index << 32) + its unclaimed items, or IDLE. It holds all the state that a claim
# depends on, so a thread that was descheduled for a complete pass cannot make a stale claim.
CURSOR = 0
FINISHED_ITEM_COUNT = 1
PHASE_COUNT = 16
PASS_COUNT = 17
IS_CLOSED = 18
CONTROL_WORD_COUNT = 32
IDLE = -1 << 32

# Columns of the phase table.
KERNEL_ADDRESS, ARGS_ADDRESS, ITEM_COUNT, GRAIN_SIZE, COLUMN_COUNT = range(5)

SPIN_COUNT = 512  # before a waiting thread starts to yield its core
YIELD_COUNT = 400  # after a pass, before it sleeps: about the interval between two steps of a draft model
SYS_FUTEX = {"x86_64": 202, "aarch64": 98}[platform.machine()]
FUTEX_WAIT_PRIVATE = 128
FUTEX_WAKE_PRIVATE = 129


@dataclass(frozen=True, slots=True)
class KernelPhase:
    kernel: Kernel  # called as (args_pointer, start, end, thread_index) for the work items from start to end
    args: tuple[Any, ...]
    grain_size: int = 1  # the minimum number of work items in one claim


class ThreadPoolState(NamedTuple):
    control: IntPointer  # [CONTROL_WORD_COUNT]
    phase_table: IntPointer  # [phase, COLUMN_COUNT]
    thread_count: int


class KernelThreadPool:
    """Runs `phases` on `thread_count` threads. The thread that calls `run_phases` is one of them: the leader."""

    def __init__(self, phases: Sequence[KernelPhase], thread_count: int) -> None:
        self._phases = phases  # keeps alive the arrays that the records point into
        self._records = [pack_record(phase.args) for phase in phases]
        table_rows = [
            (phase.kernel.address, record.ctypes.data, 0, phase.grain_size)
            for phase, record in zip(phases, self._records, strict=True)
        ]
        self._phase_table = np.array(table_rows, np.int64)
        self._control = np.zeros(CONTROL_WORD_COUNT, np.int64)
        self._control[CURSOR] = IDLE
        self._state = pack_record(ThreadPoolState(self._control, self._phase_table, thread_count))
        self._state_address = self._state.ctypes.data
        self._leader_kernel = compile_kernel(_run_leader)
        worker_kernel = compile_kernel(_run_worker)
        self._threads = [
            threading.Thread(target=self._call_kernel, args=(worker_kernel, thread_index), daemon=True)
            for thread_index in range(1, thread_count)
        ]
        for thread in self._threads:
            thread.start()

    def run_phases(self, item_counts: NDArray[np.int64]) -> None:
        """Run the first `len(item_counts)` phases, phase i with `item_counts[i]` work items, which may be none."""
        self._phase_table[: len(item_counts), ITEM_COUNT] = item_counts
        self._call_kernel(self._leader_kernel, len(item_counts))

    def close(self) -> None:
        self._control[IS_CLOSED] = 1
        self._call_kernel(self._leader_kernel, 0)  # an empty pass wakes the threads
        for thread in self._threads:
            thread.join()

    def _call_kernel(self, kernel: Kernel, argument: int) -> None:
        kernel.call(self._state_address, argument)


@ir_intrinsic
def _load_acquire(builder: Builder, word: IntPointer) -> int:
    return builder.load_atomic(word, "acquire", 8)  # type: ignore[no-any-return]


@ir_intrinsic
def _store_release(builder: Builder, word: IntPointer, value: int) -> None:
    builder.store_atomic(value, word, "release", 8)


@ir_intrinsic
def _fetch_add(builder: Builder, word: IntPointer, amount: int) -> int:
    return builder.atomic_rmw("add", word, amount, "acq_rel")  # type: ignore[no-any-return]


@ir_intrinsic
def _compare_and_swap(builder: Builder, word: IntPointer, expected: int, value: int) -> bool:
    result = builder.cmpxchg(word, expected, value, "acq_rel", "acquire")
    return builder.extract_value(result, 1)  # type: ignore[no-any-return]


@ir_intrinsic
def _call_futex(builder: Builder, word: IntPointer, operation: int, value: int) -> None:
    emit.call(builder, "syscall", I64, I64(SYS_FUTEX), word, operation, value, I64(0))


@ir_intrinsic
def _back_off(builder: Builder, attempt_count: int) -> None:
    """Execute a spin-wait hint while `attempt_count` is below SPIN_COUNT, and yield the core after that."""
    with builder.if_else(builder.icmp_signed("<", attempt_count, I64(SPIN_COUNT))) as (spin_branch, yield_branch):
        with spin_branch:
            if isa.NAME == "neon":
                emit.call(builder, "llvm.aarch64.hint", VOID, I32(1))
            else:
                emit.call(builder, "llvm.x86.sse2.pause", VOID)
        with yield_branch:
            emit.call(builder, "sched_yield", I32)


@ir_intrinsic
def _run_kernel(builder: Builder, address: int, args_address: int, start: int, end: int, thread_index: int) -> None:
    kernel = builder.inttoptr(address, ir.FunctionType(VOID, [I64] * 4).as_pointer())
    builder.call(kernel, [args_address, start, end, thread_index])


@ir_intrinsic
def _cast_to_state(builder: Builder, address: int) -> Sequence[ThreadPoolState]:
    state_type = ir.LiteralStructType([I64.as_pointer(), I64.as_pointer(), I64])
    return builder.inttoptr(address, state_type.as_pointer())  # type: ignore[no-any-return]


@kernel_helper
def _open_phase(state: ThreadPoolState, first_index: int) -> None:
    """Open the first phase from `first_index` on that has work items, or end the pass."""
    cursor = IDLE
    for phase_index in range(first_index, state.control[PHASE_COUNT]):
        item_count = state.phase_table[phase_index * COLUMN_COUNT + ITEM_COUNT]
        if item_count:
            cursor = (phase_index << 32) + item_count
            break
    _store_release(state.control + CURSOR, cursor)


@kernel_helper
def _process_items(state: ThreadPoolState, thread_index: int) -> None:
    """Claim and run work items until the pass ends."""
    control = state.control
    attempt_count = 0
    while True:
        cursor = _load_acquire(control + CURSOR)
        if cursor == IDLE:
            return
        phase_index = cursor >> 32
        unclaimed_count = cursor & 0xFFFFFFFF
        if unclaimed_count == 0:
            _back_off(attempt_count)
            attempt_count += 1
            continue
        phase = state.phase_table + phase_index * COLUMN_COUNT
        attempt_count = 0
        # Large claims come first, for long sequential reads, and small ones last, so that the threads finish together.
        claim_count = min(unclaimed_count, max(phase[GRAIN_SIZE], unclaimed_count // (2 * state.thread_count)))
        if not _compare_and_swap(control + CURSOR, cursor, cursor - claim_count):
            continue
        item_count = phase[ITEM_COUNT]
        start = item_count - unclaimed_count
        _run_kernel(phase[KERNEL_ADDRESS], phase[ARGS_ADDRESS], start, start + claim_count, thread_index)
        if _fetch_add(control + FINISHED_ITEM_COUNT, claim_count) + claim_count == item_count:
            _store_release(control + FINISHED_ITEM_COUNT, 0)
            _open_phase(state, phase_index + 1)


def _run_leader(state_address: int, phase_count: int) -> None:
    """Open a pass of `phase_count` phases, wake the other threads, and work on it until it ends."""
    state = _cast_to_state(state_address)[0]
    state.control[PHASE_COUNT] = phase_count
    _open_phase(state, 0)
    _fetch_add(state.control + PASS_COUNT, 1)
    _call_futex(state.control + PASS_COUNT, FUTEX_WAKE_PRIVATE, state.thread_count)
    _process_items(state, 0)


def _run_worker(state_address: int, thread_index: int) -> None:
    """Work on each pass until the pool is closed."""
    state = _cast_to_state(state_address)[0]
    while True:
        pass_count = _load_acquire(state.control + PASS_COUNT)
        if _load_acquire(state.control + IS_CLOSED):
            return
        _process_items(state, thread_index)
        attempt_count = SPIN_COUNT
        while attempt_count < SPIN_COUNT + YIELD_COUNT and _load_acquire(state.control + PASS_COUNT) == pass_count:
            _back_off(attempt_count)
            attempt_count += 1
        # This returns immediately if another pass has begun.
        _call_futex(state.control + PASS_COUNT, FUTEX_WAIT_PRIVATE, pass_count & 0xFFFFFFFF)

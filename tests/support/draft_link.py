"""Connects the target's draft client to a draft worker on a thread, over a real socket."""

import itertools
import threading
from contextlib import contextmanager

import zmq

from specd.backends.pipelining import PipelinedBackend
from specd.draft_proc.draft_worker import DraftWorker
from specd.draft_proc.proposers.base import ProposerContext
from specd.ipc.codec import decode_message, encode_message
from specd.ipc.messages import DraftAddress, DraftRequest, OpenSequence, ProposerConfig
from specd.target_proc.draft_client import DraftClient
from specd.worker.draft_budget import DraftBudget
from tests.support.scheduling import ZERO_COSTS

SLOW_TARGET_BUDGET = DraftBudget(ZERO_COSTS, seconds_per_token=1000, pass_seconds=1000)
FAST_TARGET_BUDGET = DraftBudget(ZERO_COSTS, seconds_per_token=1e-9, pass_seconds=1e-9)
EPOCH = 2
DRAFT_STEP_SECONDS = 0.001


@contextmanager
def connect_draft_client(handle_message, draft_budget, supports_trees=True):
    """Yield a `propose` function for `run_requests` that requests its proposals from a thread.

    In that thread, `handle_message` returns the frames to send back for each message.
    """
    socket = zmq.Context.instance().socket(zmq.DEALER)
    socket.bind("ipc://*")
    stop_event = threading.Event()

    def serve_messages():
        while not stop_event.is_set():
            if socket.poll(10):
                for frame in handle_message(decode_message(socket.recv())):
                    socket.send(frame)

    client = DraftClient(DraftAddress(socket.last_endpoint.decode(), EPOCH), supports_trees)
    thread = threading.Thread(target=serve_messages)
    thread.start()

    def request_proposals(scheduler_output):
        response = client.request_proposals(scheduler_output, draft_budget)
        return {proposal.sequence_id: proposal for proposal in response.proposals} if response else {}

    try:
        yield request_proposals
    finally:
        stop_event.set()
        thread.join()
        client.close()
        socket.close(linger=0)


def make_draft_handler(
    backend,
    ahead_step_count=0,
    on_response=None,
    truncates_prompt=False,
    vocabulary_map=None,
    head_backend=None,
    **ngram_settings,
):
    """Return a `handle_message` function that runs a real draft worker, with a draft model unless `backend` is None.

    The worker's clock advances by DRAFT_STEP_SECONDS at each reading, so its decisions do not depend on the load.
    """
    ticks = itertools.count(step=DRAFT_STEP_SECONDS)
    config = ProposerConfig(**ngram_settings)
    pipelined_backend = backend if isinstance(backend, PipelinedBackend) else None
    context = ProposerContext(
        config,
        backend,
        DRAFT_STEP_SECONDS,
        truncates_prompt,
        lambda: next(ticks),
        vocabulary_map,
        head_backend,
        pipelined_backend,
    )
    worker = DraftWorker(context)

    def handle_message(message):
        if isinstance(message, DraftRequest):
            response = worker.handle_draft_request(message)
            worker.run_deferred_updates()
            if on_response:
                on_response(response)
            for _ in range(ahead_step_count):
                worker.draft_ahead()
            return [encode_message(response)]
        if isinstance(message, OpenSequence):
            worker.open_sequence(message)
        else:
            worker.close_sequence(message.sequence_id)
        return []

    return handle_message

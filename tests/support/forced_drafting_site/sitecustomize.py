"""Makes drafting in the worker processes independent of timing. See tests/support/forced_drafting.py."""

import os
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

TOKEN_COST = 0.001  # not zero, so that the draft model does not expand nodes that are almost never accepted
UNLIMITED_SECONDS = 1e6
POLL_SECONDS = 0.05


def patch_target_process():
    """Replace the cost model and the draft client, before `specd.target_proc.__main__` imports them."""
    from specd.target_proc import cost_model, draft_client
    from specd.worker.draft_budget import DraftBudget

    class ForcedCostModel:
        """Draft tokens cost almost nothing, and an accepted one saves more time than any draft step takes."""

        def __init__(self, limits, single_token_seconds, has_idle_cores):
            self._max_batched_tokens = limits.max_batched_tokens

        def get_draft_budget(self, sequence_count, num_context_tokens, max_draft_tokens):
            max_count = min(max_draft_tokens, self._max_batched_tokens - sequence_count)
            costs = tuple(TOKEN_COST * count for count in range(max_count + 1))
            return DraftBudget(costs, seconds_per_token=UNLIMITED_SECONDS, pass_seconds=UNLIMITED_SECONDS)

        def record_step(self, *measurements):
            pass

        def record_draft(self, *measurements):
            pass

    class ForcedDraftClient(draft_client.DraftClient):
        """Waits for each response until it arrives, or until a test kills or stops the draft process."""

        def __init__(self, *args):
            super().__init__(*args)
            self._draft_processes = find_draft_processes()

        def _wait_for_response(self, timeout_seconds):
            if not timeout_seconds:
                return super()._wait_for_response(0)
            while True:
                response = super()._wait_for_response(POLL_SECONDS)
                if response or not any(map(is_runnable, self._draft_processes)):
                    return response

    cost_model.CostModel = ForcedCostModel
    draft_client.DraftClient = ForcedDraftClient


def find_draft_processes():
    """Return the draft processes of this target's daemon."""
    import psutil

    processes = []
    for process in psutil.Process().parent().children():
        with suppress(psutil.Error):
            if "specd.draft_proc" in process.cmdline():
                processes.append(process)
    return processes


def is_runnable(process):
    import psutil

    try:
        return process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return False


def patch_grammar_compilation():
    """Make `compile_grammar_async` return only once the grammar is compiled."""
    from concurrent.futures import wait

    from specd.sampling import grammar_matcher

    compile_grammar_async = grammar_matcher.compile_grammar_async

    def compile_and_wait(*args, **kwargs):
        future = compile_grammar_async(*args, **kwargs)
        wait([future])
        return future

    grammar_matcher.compile_grammar_async = compile_and_wait


def run_shadowed_sitecustomize():
    """Run the next sitecustomize module on the path, which Python would have imported instead of this one."""
    other_paths = [path for path in sys.path if path != os.path.dirname(__file__)]  # noqa: PTH120
    spec = PathFinder.find_spec("sitecustomize", other_paths)
    if spec:
        spec.loader.exec_module(module_from_spec(spec))


run_shadowed_sitecustomize()
if "specd.target_proc" in sys.orig_argv:
    patch_target_process()
if "specd.draft_proc" in sys.orig_argv and os.environ.get("FORCED_DRAFTING_AWAIT_GRAMMAR"):
    patch_grammar_compilation()

"""The entry point. It installs signal handlers before any slow import, so that an early Ctrl-C prints no traceback."""

import gc
import os
import signal
import sys
from types import FrameType

GC_THRESHOLD = 10_000  # allocations between two collections; the default makes the imports slower


def main() -> None:
    signal.signal(signal.SIGINT, _exit_on_signal)
    signal.signal(signal.SIGTERM, _exit_on_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, SIGHUP must stay ignored
        signal.signal(signal.SIGHUP, _exit_on_signal)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    gc.set_threshold(GC_THRESHOLD)
    from specd.cli.app import run_cli

    exit_status = run_cli()
    gc.freeze()  # otherwise the interpreter's shutdown traverses every module's objects
    sys.exit(exit_status)


def _exit_on_signal(signal_number: int, frame: FrameType | None) -> None:
    sys.exit(128 + signal_number)

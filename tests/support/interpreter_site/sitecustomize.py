"""Makes worker processes run kernels as the tests do. See tests/support/cuda.py."""

import sys

if {"specd.target_proc", "specd.draft_proc", "specd.compile_proc"} & set(sys.orig_argv):
    import tests.standins.triton_interpreter  # noqa: F401

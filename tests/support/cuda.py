"""Import this before any kernel of the cuda backend. Without a GPU, it makes them run in Triton's interpreter."""

from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.support.forced_drafting import create_forced_drafting_env

CUDA_MARKS = [pytest.mark.gpu]  # such a test is never skipped, and `scripts/gpu` also runs it
_site_paths = []
if not torch.cuda.is_available():
    import tests.standins.triton_interpreter  # noqa: F401

    _site_paths = [Path(__file__).with_name("interpreter_site"), Path(__file__).parents[2]]

CUDA_WORKER_ENV = create_forced_drafting_env(*_site_paths)  # for a daemon whose workers use the cuda backend


@contextmanager
def skip_load_checks():
    """Load models without checking their kernels, unless there is a GPU. The interpreter takes seconds for that."""
    from specd.backends.cuda import backend

    with pytest.MonkeyPatch.context() as patch:
        for name in [] if torch.cuda.is_available() else ["validate_blocks", "validate_invariance"]:
            patch.setattr(backend, name, lambda *arguments: None)
        yield

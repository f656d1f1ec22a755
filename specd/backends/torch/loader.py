"""Loads a model into the implementation of the torch backend that suits its layers."""

from pathlib import Path

import torch

from specd.backends.protocol import Backend, ModelSpec
from specd.backends.torch.backend import TorchBackend
from specd.backends.torch.model import load_model
from specd.backends.torch.recurrent import RecurrentBackend
from specd.backends.torch.support import has_recurrent_state
from specd.backends.torch_device import translate_out_of_memory
from specd.utils.progress import ProgressCallback


def load_backend(spec: ModelSpec, artifacts_directory: Path, report_progress: ProgressCallback) -> Backend:
    """Load the model of `spec`. This backend has no artifacts, so `artifacts_directory` is unused."""
    report_progress("loading weights", 0.0)
    torch.set_num_threads(spec.thread_count)
    with translate_out_of_memory(spec):
        model = load_model(spec)
        report_progress("warming up", 0.5)
        if has_recurrent_state(spec.checkpoint.config):
            return RecurrentBackend(spec, model)
        return TorchBackend(spec, model)

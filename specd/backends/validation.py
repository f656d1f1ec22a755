"""The subprocess that validates a model for its backend. It reads no tensor data and claims no device.

It reads a ModelSpec from stdin, and writes the reason for a rejection to stdout. The spec is pickled, since its paths
may contain lone surrogates, which msgspec's encoders reject.
"""

import os
import pickle
import sys
from pkgutil import resolve_name

from specd.backends.protocol import NEURON, ModelSpec
from specd.backends.registry import BACKENDS
from specd.checkpoint.readers import open_tensors
from specd.errors import Error


def validate_spec(spec: ModelSpec) -> None:
    """Raise ModelError if the backend would reject `spec`.

    A dry run for another machine may lack the backend's libraries. The checks that need them are then skipped.
    """
    backend_info = BACKENDS[spec.backend]
    open_tensors(spec.checkpoint).precision  # noqa: B018  (raises ModelError unless the weights are floating-point)
    if backend_info.is_installed:
        resolve_name(backend_info.validate_spec)(spec)
    elif backend_info.device == NEURON:
        resolve_name("specd.backends.neuron.validation:validate_spec")(spec)


def main() -> None:
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as result_file:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the libraries print to stdout too
        try:
            validate_spec(pickle.load(sys.stdin.buffer))
        except Error as error:
            result_file.write(str(error).encode(errors="replace"))


if __name__ == "__main__":
    main()

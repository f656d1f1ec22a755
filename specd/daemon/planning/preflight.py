"""Validates a model as its worker would, before its weights are downloaded.

The backend validates in a subprocess, as it needs its libraries. For each weight file that is not downloaded yet, it
reads a sparse file with the real header.
"""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from specd.backends.protocol import ModelSpec
from specd.checkpoint.gguf.generated_files import remove_generated_files
from specd.checkpoint.source import CheckpointSource
from specd.daemon.planning.environment import get_inherited_environment, get_worker_variables
from specd.daemon.planning.placement import Placement
from specd.errors import ModelError
from specd.utils.formatting import get_first_line
from specd.utils.system import translate_write_errors


def validate_model(spec: ModelSpec, placement: Placement, downloads: Sequence[CheckpointSource]) -> None:
    """Raise ModelError if the config or the tensor headers show that the backend would reject `spec`."""
    with (
        translate_write_errors(Path(tempfile.gettempdir()), "TMPDIR"),
        tempfile.TemporaryDirectory(prefix="specd-preflight-") as temporary_directory,
        ExitStack() as stack,
    ):
        directory = Path(temporary_directory)
        for index, source in enumerate(downloads):
            path = str(source.checkpoint.path)
            if path in (spec.path, spec.head_target and spec.head_target.path):
                sparse_path = _write_sparse_checkpoint(source, directory / f"model-{index}")
                stack.callback(remove_generated_files, sparse_path)
                spec = _replace_path(spec, path, str(sparse_path))
        process = subprocess.run(
            [sys.executable, "-m", "specd.backends.validation"],
            input=pickle.dumps(spec),
            capture_output=True,
            env=get_inherited_environment() | get_worker_variables(placement, directory),
            cwd=directory,  # keeps the user's own modules off its path
        )
    if process.returncode:
        stderr_lines = process.stderr.decode(errors="replace").strip().splitlines()
        cause = get_first_line(stderr_lines[-1]) if stderr_lines else f"exit status {process.returncode}"
        raise ModelError(f"The {spec.backend} backend failed on {spec.name}: {cause}.")
    rejection = process.stdout.decode()
    if rejection:
        raise ModelError(rejection)


def _replace_path(spec: ModelSpec, old_path: str, new_path: str) -> ModelSpec:
    """Return `spec` with `new_path` for its own checkpoint or for that of a head's target. MTP layers have both."""
    if spec.head_target and spec.head_target.path == old_path:
        spec = replace(spec, head_target=replace(spec.head_target, path=new_path))
    return replace(spec, path=new_path) if spec.path == old_path else spec


def _write_sparse_checkpoint(source: CheckpointSource, directory: Path) -> Path:
    """Fill `directory` with links to the files of `source` and sparse files for absent ones. Return the model path."""
    checkpoint = source.checkpoint
    directory.mkdir()
    for file in checkpoint.list_stored_files():
        (directory / file).parent.mkdir(exist_ok=True)
        (directory / file).symlink_to((checkpoint.directory / file).absolute())
    for file, parts in source.fetch_headers().items():
        with (directory / file).open("xb") as sparse_file:
            for offset, content in parts.items():
                sparse_file.seek(offset)
                sparse_file.write(content)
            sparse_file.truncate(source.missing_file_sizes[file])
    return directory / checkpoint.path.relative_to(checkpoint.directory)

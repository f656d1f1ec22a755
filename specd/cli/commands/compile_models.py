"""The work of `specd compile`: compiles a plan's models in sequence, and reports the progress."""

import shlex
import time
from pathlib import Path

from specd.backends.artifacts.manifest import list_user_files
from specd.backends.protocol import ModelSpec
from specd.checkpoint.files import SMALL_FILES
from specd.cli.output import print_stderr
from specd.cli.progress import show_load_progress
from specd.config.settings import MTP
from specd.daemon.planning.placement import Placement
from specd.daemon.planning.plan import Plan, replace_failed_backend
from specd.daemon.supervision.compile_job import compile_model, create_compile_request
from specd.errors import Error, SettingError


def compile_models(plan: Plan, output_directory: Path | None) -> None:
    """Download the models of `plan`, and compile them into `output_directory`, or into the cache if that is None."""
    for role, spec, _ in _list_models(plan, output_directory):
        try:
            if output_directory:
                _validate_replaceable(output_directory, role, spec)
        except SettingError as error:
            plan = _handle_failure(plan, role, error)
    plan = plan.download_models()
    for note in plan.notes if plan.draft else plan.warnings:
        print_stderr(note)
    for role, spec, placement in _list_models(plan, output_directory):
        try:
            _compile_with_progress(plan, role, spec, placement, output_directory)
        except Error as error:
            if not output_directory and (
                replacement := replace_failed_backend(plan, role, error, ignore_free_memory=True)
            ):
                compile_models(replacement, output_directory)
                return
            plan = _handle_failure(plan, role, error)
            print_stderr(str(plan.draft_reason))
    if output_directory:
        quoted_directory = shlex.quote(str(output_directory))
        flags = [f"--{role} {quoted_directory}" for role, _, _ in _list_models(plan, output_directory)]
        if plan.settings.draft == MTP:
            print_stderr("The MTP layers are in the target's directory. The first start packs them into the cache.")
            flags.append(f"--draft {MTP}")
        if plan.template_file:  # the directory has the checkpoint's own templates
            flags.append(f"--chat-template {shlex.quote(str(plan.template_file.path))}")
        print_stderr(f"Use it with: {' '.join(flags)}")


def _handle_failure(plan: Plan, role: str, error: Error) -> Plan:
    """Return the fallback of `plan` if `role` is that of an automatic draft. Otherwise raise `error`."""
    if role == "target" or not plan.fallback:
        raise error
    return plan.fall_back(error)


def _list_models(plan: Plan, output_directory: Path | None) -> list[tuple[str, ModelSpec, Placement]]:
    """Return the workers that have a model to compile. Exporting MTP layers would copy the target's files twice."""
    models = [(role, spec, placement) for role, spec, placement in plan.workers if spec]
    return models[:1] if output_directory and plan.settings.draft == MTP else models


def _compile_with_progress(
    plan: Plan, role: str, spec: ModelSpec, placement: Placement, output_directory: Path | None
) -> None:
    start_time = time.monotonic()
    role_directory = str(output_directory.absolute() / role) if output_directory else None
    request = create_compile_request(plan, role, spec, role_directory, dry_run=False)
    with show_load_progress(print_stages=True) as on_progress:
        compile_reason = compile_model(role, request, placement, on_progress)
    elapsed_seconds = time.monotonic() - start_time
    if output_directory or compile_reason:
        print_stderr(f"Compiled the {role} {spec.name} for {spec.backend} in {elapsed_seconds:.0f} s.")
    else:
        print_stderr(f"The {role} {spec.name} needs no compilation.")


def _validate_replaceable(output_directory: Path, role: str, spec: ModelSpec) -> None:
    """Raise SettingError if compiling `spec` would overwrite anything but the output of an earlier compilation."""
    role_directory = output_directory / role
    # A directory that is recompiled in place keeps its small files, edited or not.
    is_in_place = spec.checkpoint.directory == role_directory.resolve()
    preserved_names = SMALL_FILES if is_in_place else ()
    try:
        user_paths = [role_directory / name for name in list_user_files(role_directory) if name not in preserved_names]
    except (OSError, ValueError):  # it has no readable manifest
        user_paths = [role_directory]
    for path in (output_directory / "config.json", *user_paths):
        if path.exists():
            raise SettingError(f"{path} exists, and specd did not compile it. Move it, or choose another --output.")

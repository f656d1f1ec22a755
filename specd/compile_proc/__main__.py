"""Handles one CompileRequest, and exits."""

from pathlib import Path

from specd.backends.artifacts.store import export_compiled_model
from specd.backends.loader import get_compile_reason, precompile
from specd.draft_proc.kernels.loader import has_cached_kernels, prepare_kernels
from specd.ipc.messages import CompileRequest, CompileResponse
from specd.utils.progress import ProgressCallback
from specd.worker.bootstrap import connect_to_daemon, report_loading, send_final_message


def main() -> None:
    daemon, request = connect_to_daemon()
    with report_loading(daemon, request.model_spec.name) as report_progress:
        compile_reason = get_compile_reason(request.model_spec)
        if not request.dry_run:
            _compile_model(request, report_progress)
            if request.includes_lookup:
                prepare_kernels(report_progress)
        elif request.includes_lookup and not (compile_reason or has_cached_kernels()):
            compile_reason = "the kernels of n-gram lookup are not in the cache"
    send_final_message(daemon, CompileResponse(compile_reason))


def _compile_model(request: CompileRequest, report_progress: ProgressCallback) -> None:
    if request.output_directory:
        export_compiled_model(request.model_spec, Path(request.output_directory), report_progress)
    else:
        precompile(request.model_spec, report_progress)


if __name__ == "__main__":
    main()

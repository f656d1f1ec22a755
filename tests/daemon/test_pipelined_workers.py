"""The real processes on a simulated device, where outputs are deferred and the workers busy-wait for each other."""

from dataclasses import replace

from tests.standins.simulated_device import SIMULATED_DEVICE_PATHS, SimulatedModel
from tests.support.forced_drafting import create_forced_drafting_env
from tests.support.serving import start_daemon

TARGET = SimulatedModel(is_branching=True, pass_seconds=0.002)
POLLING_HOOK = f"""
import runpy, sys
runpy.run_path({str(SIMULATED_DEVICE_PATHS[0] / "sitecustomize.py")!r})
if "specd.draft_proc" in sys.orig_argv:
    from specd.worker import polling
    polling.MIN_POLLING_CPUS = 0
"""


def test_output_is_complete_with_polling_and_across_a_crash_of_either_worker(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(POLLING_HOOK)
    target = TARGET.write_checkpoint(tmp_path / "target")
    draft = replace(TARGET, is_draft=True, pass_seconds=0.0002).write_checkpoint(tmp_path / "draft")
    arguments = ["--target", target, "--draft", draft, "--backend", "cpu", "--max-draft-tokens", "7"]
    token_ids = TARGET.generate_tokens(1, 310)
    with start_daemon(*arguments, env=create_forced_drafting_env(tmp_path, *SIMULATED_DEVICE_PATHS)) as daemon:
        result = daemon.client.generate(token_ids[:10], max_tokens=50, temperature=0)
        assert result.token_ids == token_ids[10:60]
        assert result.stats.accepted > 20

        workers = [daemon.get_worker("target"), daemon.get_worker("draft")]
        output_token_ids = []
        for chunk in daemon.client.stream(token_ids[:10], max_tokens=300, temperature=0):
            output_token_ids += chunk.token_ids
            if workers and len(output_token_ids) > 10:
                workers.pop().kill()
        assert output_token_ids == token_ids[10:]

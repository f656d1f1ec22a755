import subprocess
import sys
from pathlib import Path

from tests.support.command import TIMEOUT_SECONDS

SCRIPT_PATH = Path(__file__).parents[2] / "scripts" / "step_benchmark.py"


def test_copy_scenario_verifies_and_accepts_trees_of_32_tokens():
    command = [sys.executable, SCRIPT_PATH, "--instant", "lookup-chain"]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=TIMEOUT_SECONDS).stdout
    name, tree_size, output_count, *_ = output.splitlines()[-1].split()
    assert name == "lookup-chain"
    assert 31 < float(tree_size) <= 32
    assert 31 < float(output_count) <= 32

"""The README's first command, in a fresh copy of the checkout, with the newest releases of the dependencies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]


def test_run_script_installs_working_command_without_torch(tiny_model, tmp_path):
    checkout = tmp_path / "my checkout"
    for directory in ("scripts", "specd"):
        shutil.copytree(REPOSITORY_ROOT / directory, checkout / directory)
    for file_name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY_ROOT / file_name, checkout)
    command_directory = tmp_path / "home/.local/bin"
    env = os.environ | {
        "HOME": str(tmp_path / "home"),
        "PATH": f"{command_directory}:{os.environ['PATH']}",
        "PYTHON": sys.executable,
        "XDG_CONFIG_HOME": os.environ.get("XDG_CONFIG_HOME", str(Path.home() / ".config")),  # keeps pip's config
    }
    options = {"env": env, "stdin": subprocess.DEVNULL}
    arguments = ["generate", "--target", tiny_model, "--max-tokens", "5", "fox"]

    first_output = subprocess.check_output([checkout / "scripts/run", *arguments], **options)

    assert first_output.strip()
    assert subprocess.check_output([command_directory / "specd", "--version"], **options).startswith(b"specd 0.")
    assert subprocess.check_output([command_directory / "specd", *arguments], **options) == first_output
    assert not list((checkout / ".venv").glob("lib/*/site-packages/torch"))

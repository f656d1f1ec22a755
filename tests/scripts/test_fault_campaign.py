"""A short run of scripts/fault_campaign.py."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.models import make_model

# 10M parameters: a stage lasts long enough for its faults to hit running requests.
MODEL_OPTIONS = {"hidden_size": 288, "head_dim": 32, "intermediate_size": 1024, "num_hidden_layers": 10}
SCRIPT_PATH = Path(__file__).parents[2] / "scripts/fault_campaign.py"


def test_faults_lose_no_request_and_leak_no_resources(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECD_THREADS", "1")  # another test process runs beside this one
    log_path = tmp_path / "log"
    arguments = ["--requests", "120", "--faults", "5", "--reloads", "2", "--drains", "1", "--stages", "2"]
    model_directory = make_model(tmp_path / "model", **MODEL_OPTIONS)
    arguments += ["--target", model_directory, "--draft", model_directory]

    completed = subprocess.run([sys.executable, SCRIPT_PATH, *arguments, "--log", log_path], stdout=subprocess.PIPE)

    report = json.loads(completed.stdout)
    assert report["problems"] == []
    assert report["outcomes"]["same"] > 100
    assert sum(report["faults"].values()) == 8
    assert report["finished_reloads"] > 0
    for role in ("target", "draft"):
        assert f"The new {role} process is ready" in log_path.read_text()

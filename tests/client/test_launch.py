"""`specd.launch`, and the modules that a client program imports."""

import subprocess
import sys

import psutil
import pytest

import specd
from tests.support.models import edit_json


def test_launched_daemon_serves_during_the_block_and_exits_after_it(model_copy, daemon):
    edit_json(model_copy / "tokenizer_config.json", chat_template="{{ word }}{{ messages[0].content }}")
    with specd.launch(target=model_copy, draft="lookup", template_variables={"word": "the "}) as client:
        workers = [psutil.Process(worker["pid"]) for worker in client.status()["workers"].values()]
        for variables, rendered in ((None, "the fox"), ({"word": "a "}, "a fox")):
            result = client.generate("fox", max_tokens=9, template_variables=variables)
            assert result.token_ids == daemon.client.generate(rendered, raw=True, max_tokens=9).token_ids
    assert not any(worker.is_running() for worker in workers)
    assert not client.socket.parent.exists()


def test_launch_rejects_an_unknown_setting():
    with pytest.raises(specd.SettingError, match="Did you mean target"), specd.launch(targt="model"):
        pass


def test_script_without_a_main_guard_runs_once_and_does_not_import_numba(tiny_model, tmp_path):
    script = f"""import sys, specd
with specd.launch(target={str(tiny_model)!r}) as client:
    print(len(client.generate("fox", max_tokens=3).token_ids), "numba" in sys.modules)
"""
    (tmp_path / "script.py").write_text(script)
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True) == "3 False\n"


def test_clients_import_no_heavy_library():
    script = "import sys, specd; specd.Client, specd.AsyncClient; print({'numpy', 'numba', 'zmq'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"

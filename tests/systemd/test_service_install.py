"""`specd service --install` loses no file, and rejects what the service would fail on before it writes anything."""

import os
import shutil
import socket
import tempfile
from pathlib import Path

import pytest
from huggingface_hub import constants

import specd
from specd.config.settings import ModelSettings
from specd.daemon.planning.plan import Plan, make_plan
from specd.systemd import permissions
from specd.systemd.install import Installation
from tests.support.models import edit_json

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="the system service is installed by root")
needs_sysusers = pytest.mark.skipif(not shutil.which("systemd-sysusers"), reason="systemd's tools are not installed")
pytestmark = [needs_root, needs_sysusers]

CONFIG, TOKEN, SERVICE_UNIT = "etc/specd/config.toml", "etc/specd/hf_token", "etc/systemd/system/specd.service"


@pytest.fixture
def root(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")  # installing sets it
    with tempfile.TemporaryDirectory() as directory:  # pytest's own paths are too long for a socket
        monkeypatch.chdir(directory)
        yield Path(directory)


@pytest.fixture
def install(root, tiny, monkeypatch):
    monkeypatch.setattr(Plan, "validate_models", lambda plan: None)  # it starts a process for each model

    def run_install(token=None, user=False, **settings):
        defaults = {} if (root / CONFIG).exists() else {"target": str(tiny)}
        return "\n".join(Installation(user, root, defaults | settings).install(token))

    return run_install


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def assert_rejected(root, expected_error, action):
    def read_tree():
        return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}

    tree_before = read_tree()
    with pytest.raises(specd.Error, match=expected_error):
        action()
    assert read_tree() == tree_before


def test_stored_token_is_kept_and_an_empty_one_is_filled(root, install):
    install()
    install(token="hf_first")
    assert "Kept" in install(token="hf_second")
    assert (root / TOKEN).read_text() == "hf_first"


def test_edited_unit_is_backed_up_and_an_unedited_one_is_not(root, install):
    install()
    write_file(root / CONFIG, (root / CONFIG).read_text().replace("# drain_seconds =", "drain_seconds = 1"))
    assert "Saved" not in install()
    for number in (1, 2):
        edited_text = (root / SERVICE_UNIT).read_text() + f"# edit {number}\n"
        write_file(root / SERVICE_UNIT, edited_text)
        assert "Saved the previous specd.service" in install()
        assert (root / f"{SERVICE_UNIT}.~{number}~").read_text() == edited_text


@pytest.mark.parametrize("source", ["flags", "config"])
@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"socket": "ROOT/data"}, "is not a socket"),
        ({"socket": "ROOT/link"}, "is not a socket"),
        ({"socket": "ROOT/data/socket"}, "data is not a directory"),
        ({"socket": "/etc/specd/hf_token"}, "collides"),
        ({"socket": "/run/specd/workers/socket"}, "collides"),
        ({"socket": "/" + "x" * 107}, "the limit is 107"),
        ({"socket_group": "no-such-group"}, "no such group"),
        ({"api_key_file": "ROOT/missing"}, "Cannot read the key file"),
        ({"api_key_file": "ROOT/empty"}, "holds no key"),
        ({"api_key_file": "ROOT/data"}, "must be one key"),
        ({"api_key_file": "ROOT/model"}, "not a regular file"),
        ({"api_key_file": "ROOT/link_to_shared/keys"}, "can write to .*/shared"),
        ({"api_key_file": "ROOT/link_to_keys"}, "can write to .*/shared"),
        ({"http": "127.0.0.1:8000", "metrics": "127.0.0.1:8000"}, "both 127.0.0.1:8000"),
        ({"target": "ROOT/model"}, "has no config.json"),
        ({"backend": "torch", "weights": "int4"}, "no int4 weights"),
        ({"max_context": 1_000_000}, "1,000,000"),
    ],
)
def test_invalid_setting_is_rejected(root, install, tiny, source, settings, expected_error):
    write_file(root / "data", "not a key")
    write_file(root / "empty")
    write_file(root / "shared/keys", "key").parent.chmod(0o777)
    (root / "model").mkdir()
    for name, destination in (("link", "missing"), ("link_to_shared", "shared"), ("link_to_keys", "shared/keys")):
        (root / name).symlink_to(destination)
    settings = {
        name: value.replace("ROOT", str(root)) if isinstance(value, str) else value for name, value in settings.items()
    }
    if source == "config":
        lines = [f"{name} = {value!r}\n" for name, value in ({"target": str(tiny)} | settings).items()]
        write_file(root / CONFIG, "".join(lines))
        settings = {}
    assert_rejected(root, expected_error, lambda: install(**settings))


@pytest.mark.parametrize(
    "line", ["socket = 's'", "socket = '~/s'", "api_key_file = 'keys'", "target = '~/model'", "draft = 'model'"]
)
def test_relative_path_in_the_config_is_rejected(root, install, line):
    write_file(root / CONFIG, line)
    (root / "model").mkdir()
    assert_rejected(root, "absolute path", install)


@pytest.mark.parametrize(
    ("path", "link_destination", "expected_error"),
    [
        (SERVICE_UNIT, "/dev/null", "unmask"),
        (TOKEN, "missing", "not a regular file"),
        ("etc/sysusers.d", None, "is not a directory"),
        ("run/specd/specd.sock", None, "is not a socket"),
    ],
)
def test_file_in_the_way_is_rejected(root, install, path, link_destination, expected_error):
    write_file(root / path)
    if link_destination:
        (root / path).unlink()
        (root / path).symlink_to(link_destination)
    assert_rejected(root, expected_error, install)


@pytest.mark.parametrize("setting", ["socket", "http"])
def test_address_in_use_is_rejected_unless_the_service_is_installed(root, install, setting):
    def listen(address):
        return socket.create_server(address, family=socket.AF_UNIX if setting == "socket" else socket.AF_INET)

    with listen(str(root / "socket") if setting == "socket" else ("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        settings = {setting: address if setting == "socket" else f"127.0.0.1:{address[1]}"}
        assert_rejected(root, "Another process is listening|already in use", lambda: install(**settings))
    install(**settings)
    (root / "socket").unlink(missing_ok=True)
    with listen(address):
        assert "Start it with" in install()


def test_model_that_lacks_a_tensor_is_rejected(root, copy):
    edit_json(copy / "config.json", num_hidden_layers=3)
    assert_rejected(root, "lack the tensor", lambda: list(Installation(False, root, {"target": str(copy)}).install("")))


def test_key_file_and_group_may_be_below_the_root(root, install):
    write_file(root / "etc/specd/api_keys", "key")
    write_file(root / "etc/group", "image-group:x:4242:\n")
    install(api_key_file="/etc/specd/api_keys", socket_group="image-group")
    assert '"/etc/specd/api_keys"' in (root / SERVICE_UNIT).read_text()


def test_user_service_needs_a_socket_for_its_group(root, install):
    assert_rejected(root, "socket_group needs a socket", lambda: install(user=True, socket_group="root"))


def test_unreachable_hub_is_only_a_warning(root, install, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "The models were not checked" in install(target="some/model")
    assert (root / SERVICE_UNIT).exists()


def test_account_must_be_able_to_read_the_files_inside_the_sandbox(root):
    weights = write_file(root / "model/model.safetensors")
    weights.parent.chmod(0o755)
    weights.chmod(0o644)
    permissions.validate_readable([weights], [weights.parent])  # the mode of `root`, 0700, does not apply
    with pytest.raises(specd.SettingError, match="cannot read"):
        permissions.validate_readable([weights], [root])
    with pytest.raises(specd.SettingError, match="which the sandbox hides"):
        permissions.validate_readable([weights], [])
    weights.chmod(0o600)
    with pytest.raises(specd.SettingError, match="cannot read"):
        permissions.validate_readable([weights], [weights.parent])
    assert os.getresuid() == (0, 0, 0)


def test_model_directory_that_the_sandbox_hides_is_explained(monkeypatch):
    monkeypatch.setenv("INVOCATION_ID", "1")
    monkeypatch.setenv("USER", "specd")
    with pytest.raises(specd.ModelError, match=r"sandbox hides the target .*specd service --install"):
        make_plan(ModelSettings(target="/home/no-such-user/model"))

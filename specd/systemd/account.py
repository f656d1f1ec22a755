"""The system service's account, and how root switches to it to use the service's caches and token."""

import grp
import os
import pwd
from contextlib import suppress
from pathlib import Path

from specd.errors import SettingError

SERVICE_ACCOUNT = "specd"
NEURON_GROUP = "neuron"  # owns the Neuron devices in the setup that AWS recommends
SERVICE_CONFIG_PATH = Path("/etc/specd/config.toml")
SERVICE_TOKEN_PATH = Path("/etc/specd/hf_token")
SERVICE_CACHE_DIRECTORY = Path("/var/cache/specd")


def get_device_groups() -> list[grp.struct_group]:
    """Return the existing groups that grant access to accelerator devices."""
    return [group for group in grp.getgrall() if group.gr_name == NEURON_GROUP]


def switch_to_service_account() -> None:
    """Permanently switch this process from root to the service's account and environment.

    Call this before huggingface_hub is imported, since that library reads its variables once.
    """
    try:
        account = pwd.getpwnam(SERVICE_ACCOUNT)
    except KeyError as error:
        raise SettingError("There is no system service. Run sudo specd service --install first.") from error
    if os.geteuid() != 0:
        raise SettingError("--service switches to the service's account, so it needs root. Run it with sudo.")
    _set_service_environment()
    with suppress(FileExistsError):  # systemd creates it only at the first start
        SERVICE_CACHE_DIRECTORY.mkdir(mode=0o700)
        os.chown(SERVICE_CACHE_DIRECTORY, account.pw_uid, account.pw_gid)
    device_group_ids = [group.gr_gid for group in get_device_groups()]
    os.setgroups([*os.getgrouplist(SERVICE_ACCOUNT, account.pw_gid), *device_group_ids])
    os.setgid(account.pw_gid)
    os.setuid(account.pw_uid)
    os.umask(0o077)
    os.chdir("/")
    for module_path in (__file__, os.__file__):  # specd and the standard library
        if not os.access(module_path, os.R_OK):
            raise SettingError(
                f"The account {SERVICE_ACCOUNT} cannot read {Path(module_path).parent}. Install specd under /opt."
            )


def _set_service_environment() -> None:
    with suppress(FileNotFoundError):
        if token := SERVICE_TOKEN_PATH.read_text().strip():
            os.environ["HF_TOKEN"] = token
    os.environ["HOME"] = str(SERVICE_CACHE_DIRECTORY)
    os.environ["XDG_CACHE_HOME"] = str(SERVICE_CACHE_DIRECTORY.parent)
    os.environ["HF_HOME"] = str(SERVICE_CACHE_DIRECTORY / "huggingface")
    for name in ("HF_HUB_CACHE", "TMPDIR", "XDG_RUNTIME_DIR"):
        os.environ.pop(name, None)

"""Gives the system service an API key file that only root can read.

A systemd credential is a snapshot from the start, and cannot be refreshed before systemd 260. So the unit copies the
file as root at each start and reload, into a directory that only root can write, for the service's account alone.
"""

import hashlib
import logging
import os
from pathlib import Path

from specd.errors import SettingError
from specd.ipc.addresses import SYSTEM_SOCKET_PATH
from specd.systemd.sandbox import REINSTALL_COMMAND, is_system_service

COPY_DIRECTORY = SYSTEM_SOCKET_PATH.parent
KEYS_CREDENTIAL = "api_keys"

log = logging.getLogger("specd")


def get_key_copy_path(key_file: Path) -> Path:
    """Return the path of the unit's copy. It depends on `key_file`, so a copy is never used for another file."""
    return COPY_DIRECTORY / f"api_keys-{hashlib.sha256(os.fsencode(key_file)).hexdigest()[:16]}"


def locate_key_file(key_file: Path) -> Path:
    """Return `key_file` if this process can read it, and otherwise the copy that systemd provided."""
    if os.access(key_file, os.R_OK):
        return key_file
    copy_path = get_key_copy_path(key_file)
    if os.access(copy_path, os.R_OK):
        if os.access(key_file, os.F_OK) and key_file.stat().st_mtime > copy_path.stat().st_mtime:
            log.warning("%s changed after systemd copied it. Run systemctl reload specd to apply the change.", key_file)
        return copy_path
    if credentials_directory := os.environ.get("CREDENTIALS_DIRECTORY"):
        credential_path = Path(credentials_directory, KEYS_CREDENTIAL)  # units from specd 0.1.0 provide this
        if credential_path.is_file():
            log.warning("The API keys come from a systemd credential, which only a restart refreshes.")
            return credential_path
    if is_system_service():
        raise SettingError(f"The service cannot read api_key_file {key_file}. Run: {REINSTALL_COMMAND}.")
    return key_file

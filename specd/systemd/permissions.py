"""Checks, as root, what the system service's account can read and replace."""

import os
import pwd
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from specd.errors import SettingError
from specd.systemd.account import SERVICE_ACCOUNT, SERVICE_CACHE_DIRECTORY
from specd.systemd.sandbox import is_hidden

NOBODY_ID = 65534  # substitutes for the account's ids until the account is created


def validate_readable(paths: Iterable[Path], bind_paths: Sequence[Path]) -> None:
    """Raise SettingError unless the account can read each of `paths` inside the sandbox."""
    for path in paths:
        real_path = path.resolve()
        # Inside the sandbox, the modes of the directories above a bind mount do not apply.
        mount_point = next((bind_path for bind_path in bind_paths if real_path.is_relative_to(bind_path)), None)
        if mount_point is None and is_hidden(real_path):
            raise SettingError(f"{path} resolves to {real_path}, which the sandbox hides. Move it under /srv or /opt.")
        if not _is_readable(real_path, mount_point or Path("/")):
            raise SettingError(
                f"The account {SERVICE_ACCOUNT} cannot read {real_path}. "
                "Change its mode or that of its parent directories."
            )


def validate_not_replaceable(key_file: Path) -> None:
    """Raise SettingError if the account can redirect the path `key_file`.

    Root copies that file for the account, so the account could otherwise read any file.
    """
    uid, group_ids = _get_account_ids()
    for entry in _trace_path(key_file):
        if _is_replaceable(entry, uid, group_ids):
            raise SettingError(
                f"api_key_file is {key_file}, but the account {SERVICE_ACCOUNT} can write to {entry.parent}. "
                "Move the file to /etc/specd."
            )


def _is_replaceable(entry: Path, uid: int, group_ids: Sequence[int]) -> bool:
    """Return whether a user with `uid` and `group_ids` can rename or unlink the directory entry `entry`."""
    parent_stat = entry.parent.stat()
    if entry.parent == SERVICE_CACHE_DIRECTORY or parent_stat.st_uid == uid:
        return True
    write_bits = stat.S_IWOTH
    if parent_stat.st_gid in group_ids:
        write_bits |= stat.S_IWGRP
    is_writable = bool(parent_stat.st_mode & write_bits)
    is_sticky = bool(parent_stat.st_mode & stat.S_ISVTX)
    is_protected = is_sticky and entry.lstat().st_uid != uid
    return is_writable and not is_protected


def _trace_path(path: Path) -> Iterator[Path]:
    """Yield each directory entry that resolving `path` visits. `path` must exist."""
    for prefix in reversed([path, *path.parents][:-1]):
        entry = prefix.parent.resolve() / prefix.name
        yield entry
        if entry.is_symlink():
            yield from _trace_path(entry.parent / entry.readlink())


def _is_readable(path: Path, mount_point: Path) -> bool:
    mode = os.R_OK | (os.X_OK if path.is_dir() else 0)
    with ExitStack() as stack:
        descriptor = os.open(mount_point, os.O_PATH)
        stack.callback(os.close, descriptor)
        stack.enter_context(_use_account_real_ids())
        if path == mount_point:  # it may be a file, to which no path can be relative
            return os.access(f"/proc/self/fd/{descriptor}", mode)
        return os.access(path.relative_to(mount_point), mode, dir_fd=descriptor)


@contextmanager
def _use_account_real_ids() -> Iterator[None]:
    """Make access(2) check the account's permissions, ACLs included. The effective ids stay root's."""
    uid, group_ids = _get_account_ids()
    with ExitStack() as stack:
        stack.callback(os.setgroups, os.getgroups())
        stack.callback(os.setresgid, *os.getresgid())
        stack.callback(os.setresuid, *os.getresuid())
        os.setgroups(group_ids)
        os.setresgid(group_ids[0], -1, -1)
        os.setresuid(uid, -1, -1)
        yield


def _get_account_ids() -> tuple[int, list[int]]:
    """Return the account's uid and its group ids, the primary one first."""
    try:
        account = pwd.getpwnam(SERVICE_ACCOUNT)
    except KeyError:
        return NOBODY_ID, [NOBODY_ID]
    return account.pw_uid, [account.pw_gid, *os.getgrouplist(SERVICE_ACCOUNT, account.pw_gid)]

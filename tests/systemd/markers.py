"""Skip conditions of the systemd tests."""

import os
import shutil

import pytest

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="installing the system service needs root")
requires_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
requires_sysusers = pytest.mark.skipif(not shutil.which("systemd-sysusers"), reason="systemd-sysusers is not installed")

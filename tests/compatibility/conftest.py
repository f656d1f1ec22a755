import shutil
from pathlib import Path

import pytest

from tests.support.serving import start_daemon


@pytest.fixture(scope="package")
def release_directory(tmp_path_factory):
    """A writable copy of the files that release 0.1.0 wrote."""
    return shutil.copytree(Path(__file__).with_name("release_0_1_0"), tmp_path_factory.mktemp("release") / "0.1.0")


@pytest.fixture(scope="package")
def upgraded_daemon(release_directory):
    """A daemon of this version on the config file and the compiled directory of 0.1.0."""
    with start_daemon(cwd=release_directory, env={"SPECD_CONFIG": "config.toml", "SPECD_MAX_QUEUE": 11}) as daemon:
        yield daemon

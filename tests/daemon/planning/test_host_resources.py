"""The host's cores, memory and disk space, and how planning divides its CPUs."""

import math
import shutil

import pytest

from specd import ModelError, SettingError
from specd.config.core_ranges import format_core_ranges, parse_core_ranges
from specd.config.settings import ModelSettings
from specd.daemon.planning.cpu_policy import split_cores
from specd.daemon.planning.plan import create_plan
from specd.utils.system import get_available_memory, get_cpu_quota, get_physical_cores, validate_disk_space

CGROUP_V2_FILES = {
    "proc/self/cgroup": "0::/a/b",
    "sys/fs/cgroup/a/cpu.max": "150000 100000",
    "sys/fs/cgroup/a/b/cpu.max": "max 100000",
    "sys/fs/cgroup/a/memory.max": "5000",
    "sys/fs/cgroup/a/memory.stat": "anon 1000\nfile 3000",
    "sys/fs/cgroup/a/b/memory.max": "max",
}
CGROUP_V1_FILES = {
    "proc/self/cgroup": "4:memory:/a\n3:cpu,cpuacct:/a",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "150000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/a/memory.limit_in_bytes": "5000",
    "sys/fs/cgroup/memory/a/memory.stat": "rss 7\ntotal_rss 1000",
}


def write_files(root, texts_by_name):
    for name, text in texts_by_name.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("files", "expected_quota", "expected_bytes"),
    [(CGROUP_V2_FILES, 1.5, 4000), (CGROUP_V1_FILES, 1.5, 4000), ({}, math.inf, 8192)],
)
def test_cgroup_limits_cpu_quota_and_memory(tmp_path, files, expected_quota, expected_bytes):
    write_files(tmp_path, files | {"proc/meminfo": "MemTotal: 9 kB\nMemAvailable:    8 kB"})
    assert get_cpu_quota(tmp_path) == expected_quota
    assert get_available_memory(tmp_path) == expected_bytes


def test_thread_count_is_limited_by_cpu_quota(tiny_model, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(1000, 1064)))
    monkeypatch.setattr("specd.daemon.planning.cpu_policy.get_cpu_quota", lambda: 2.0)
    plan = create_plan(ModelSettings(target=str(tiny_model), draft=str(tiny_model), backend="cpu"))
    assert (plan.target.thread_count, plan.draft.thread_count) == (2, 2)


@pytest.mark.parametrize(("cpus", "expected_core_count"), [([0, 1, 2, 3], 2), ([0, 2], 1), ([0, 1], 2)])
def test_hardware_threads_of_one_core_count_once(tmp_path, cpus, expected_core_count):
    for cpu, siblings in enumerate(["0,2", "1,3", "0,2", "1,3"]):
        write_files(tmp_path, {f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": siblings})
    assert len(get_physical_cores(cpus, tmp_path)) == expected_core_count


def test_draft_model_gets_own_physical_cores_only_on_large_machine():
    physical_cores = [{index, 64 + index} for index in range(64)]
    assert split_cores(physical_cores, math.inf) == {
        "target": {*range(48), *range(64, 112)},
        "draft": {*range(48, 64), *range(112, 128)},
    }
    assert split_cores(physical_cores[1:], math.inf) == {}
    assert split_cores(physical_cores, 8) == {}


def test_core_ranges_are_parsed_and_formatted():
    assert format_core_ranges(parse_core_ranges("--cores", "8, 0-2,3 - 5", frozenset(range(9)))) == "0-5,8"


@pytest.mark.parametrize("text", ["", "3-1", "0,", "a", "-1", "0-999999999"])
def test_invalid_core_ranges_are_rejected(text):
    with pytest.raises(SettingError, match="--cores"):
        parse_core_ranges("--cores", text, frozenset(range(9)))


def test_disk_requirements_on_one_file_system_are_summed(tmp_path):
    size_bytes = int(0.7 * shutil.disk_usage(tmp_path).free)
    validate_disk_space([(tmp_path / "not/yet", size_bytes)])
    with pytest.raises(ModelError, match="free"):
        validate_disk_space([(tmp_path / "not/yet", size_bytes), (tmp_path, size_bytes)])

"""The default number of threads, under the cgroups of a synthetic machine."""

import os

import pytest
from support import MLOWER, run

CPUS = len(os.sched_getaffinity(0))
COUNTER = MLOWER.with_name("count_cpus")
V2 = "30 24 0:26 {root} {folder} rw shared:4 - cgroup2 cgroup2 rw"
V1 = "31 24 0:27 {root} {folder} rw - cgroup cgroup rw,{controllers}"


@pytest.mark.parametrize(
    ("group", "mount", "files", "expected"),
    [
        ("0::/a/b", V2, {"a/b/cpu.max": "max 100000", "a/c/cpu.max": "1 1"}, 64),
        ("0::/a/b", V2, {"a/b/cpu.max": "250000 100000"}, 3),
        ("0::/a/b", V2, {"a/b/cpu.max": "9 1", "a/cpu.max": "2 1"}, 2),
        ("0::/", V2, {"cpu.max": "5 1"}, 5),
        ("0::/a/b", V2.replace("{root}", "/a"), {"b/cpu.max": "4 1"}, 4),
        ("4:cpu,cpuacct:/a", V1, {"a/cpu.cfs_quota_us": "6", "a/cpu.cfs_period_us": "1"}, 6),
        ("4:cpu:/a", V1, {"a/cpu.cfs_quota_us": "-1", "a/cpu.cfs_period_us": "1"}, 64),
        ("4:cpuset:/a", V1, {"a/cpu.cfs_quota_us": "6", "a/cpu.cfs_period_us": "1"}, 64),
    ],
)
def test_quotas(group, mount, files, expected, tmp_path, monkeypatch):
    mount = mount.format(root="/", folder=tmp_path, controllers=group.split(":")[1])
    for name, text in (files | {"cgroup": group, "mountinfo": mount}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.chdir(tmp_path)
    assert run(COUNTER).stdout.split() == [str(CPUS), str(expected)]

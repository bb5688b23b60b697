"""A container's CPU quota limits the default number of threads."""

import os

import pytest

from placeops.kernels.cpu import threads
from placeops.registry import cgroups


def version_1(quota):
    return {
        "self/cgroup": "4:cpuset:/\n3:cpu,cpuacct:/hidden/by/the/container\n",
        "cpu,cpuacct/cpu.cfs_quota_us": f"{quota}\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }


def version_2(own, parent):
    return {"self/cgroup": "0::/pod/job\n", "pod/job/cpu.max": own, "pod/cpu.max": parent}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (version_1(200_000), 2),
        (version_1(-1), 64),
        (version_2("250000 100000\n", "max 100000\n"), 3),
        (version_2("max 100000\n", "10000 100000\n"), 1),
        (version_2("800000 100000\n", "200000 50000\n"), 4),
        (version_2("9900000 100000\n", "max 100000\n"), 64),
        ({}, 64),
    ],
)
def test_the_default_thread_count_keeps_to_the_quota(tmp_path, monkeypatch, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert threads._default_thread_count() == expected

import os

import pytest

from embank_server.engine.devices.host_limits import memory_bytes, usable_cores

V1 = "4:memory:/pods/own\n3:cpu,cpuacct:/pods/own\n2:cpuset:/\n0::/\n"
V2 = "0::/pods/own\n"
ALL_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def quota(folder, quota_us):
    return {f"{folder}/cpu.cfs_quota_us": quota_us, f"{folder}/cpu.cfs_period_us": 100_000}


CASES = {
    "v2": (V2, {"pods/own/cpu.max": "250000 100000", "pods/own/memory.max": 4096}, 3, 4096),
    "v2, unlimited": (V2, {"cpu.max": "max 100000", "memory.max": "max"}, 8, ALL_BYTES),
    "v2, in a namespace": ("0::/\n", {"cpu.max": "10000 100000", "memory.max": 4096}, 1, 4096),
    "v2, lower above": (
        V2,
        {"pods/own/memory.max": 8192, "pods/memory.max": 4096, "pods/cpu.max": "2000 1000"},
        2,
        4096,
    ),
    "v1": (V1, quota("cpu/pods/own", 400_000) | {"memory/pods/memory.limit_in_bytes": 99}, 4, 99),
    "v1, in a container": (V1, quota("cpu", 200_000) | {"memory/memory.limit_in_bytes": 99}, 2, 99),
    "v1, unlimited": (V1, quota("cpu", -1) | {"memory/memory.limit_in_bytes": 2**63}, 8, ALL_BYTES),
    "a quota over the affinity": (V2, {"cpu.max": "6400000 100000"}, 8, ALL_BYTES),
    "another's group": (V2, {"pods/other/cpu.max": "1000 1000"}, 8, ALL_BYTES),
    "no groups": (None, {}, 8, ALL_BYTES),
}


@pytest.mark.parametrize(("groups", "files", "cores", "size_bytes"), CASES.values(), ids=CASES)
def test_the_lowest_limit_counts(tmp_path, monkeypatch, groups, files, cores, size_bytes):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert (usable_cores(tmp_path), memory_bytes(tmp_path)) == (cores, size_bytes)

"""The default workers under a container's limits. The cgroup files follow the kernel's documentation."""

import math
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
from helpers import CONTRACTS, POOL, write
from hypothesis import given, settings
from hypothesis import strategies as st

from dsir.commands.run import executor_of
from dsir.compat import HashedNgramDSIR, workers
from dsir.runtime import ray_executor, resources

CORES = 64
GB = 10**9
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A function that puts this process in a cgroup, on a host with 64 cores and 512 GB.

    It takes the cgroup version, the group, files by their path below the mount, and the mounted group.
    """
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(CORES)), raising=False)
    pages = {"SC_PHYS_PAGES": 512 * GB // 4096, "SC_PAGE_SIZE": 4096}
    real_sysconf = os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: pages.get(name) or real_sysconf(name))

    def enter(version, group, files, root="/", folder=tmp_path):
        mount = folder / "cgroup fs"
        point = str(mount).replace(" ", r"\040")
        table = "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
        if version == 2:
            membership = f"0::{group}\n"
            table += f"30 22 0:26 {root} {point} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
        else:
            membership = f"5:cpuset:/other\n4:memory:{group}\n3:cpu,cpuacct:{group}\n0::/\n"
            table += f"31 22 0:27 {root} {point}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
            table += f"32 22 0:28 {root} {point}/memory rw master:9 - cgroup cgroup rw,memory\n"
        for name, text in files.items():
            controller = "memory" if "memory." in name else "cpu,cpuacct"
            write((mount if version == 2 else mount / controller) / name, f"{text}\n".encode())
        write(folder / "proc/cgroup", membership.encode())
        write(folder / "proc/mountinfo", table.encode())
        monkeypatch.setattr(resources, "PROCESS_FOLDER", folder / "proc")

    return enter


def v1_quota(microseconds, group="."):
    return {f"{group}/cpu.cfs_quota_us": microseconds, f"{group}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("version", "group", "files", "root", "threads", "ray_cpus"),
    [
        pytest.param(2, "/", {"cpu.max": "max 100000", "memory.max": "max"}, "/", 64, 64, id="no limits"),
        pytest.param(2, "/", {"cpu.max": "400000 100000"}, "/", 4, 4, id="docker --cpus 4"),
        pytest.param(2, "/", {"cpu.max": "125000 50000"}, "/", 3, 2, id="2.5 cores"),
        pytest.param(2, "/", {"cpu.max": "10000 100000"}, "/", 1, 1, id="a tenth of a core"),
        pytest.param(2, "/", {"cpu.max": "9900000 100000"}, "/", 64, 64, id="a quota above the cores"),
        pytest.param(2, "/", {"memory.max": 2 * GB}, "/", 7, 1, id="docker --memory 2g"),
        pytest.param(2, "/", {"memory.max": "max", "memory.high": 2 * GB}, "/", 7, 1, id="memory.high"),
        pytest.param(2, "/", {"memory.max": GB // 4}, "/", 1, 1, id="too little memory"),
        pytest.param(2, "/job/step", {"job/memory.max": 4 * GB}, "/", 17, 5, id="a Slurm job"),
        pytest.param(2, "/job", {"other/cpu.max": "100000 100000"}, "/", 64, 64, id="another's group"),
        pytest.param(2, "/../job", {"cpu.max": "100000 100000"}, "/", 64, 64, id="outside the namespace"),
        pytest.param(
            1, "/", v1_quota(-1) | {"memory.limit_in_bytes": V1_UNLIMITED}, "/", 64, 64, id="v1, no limits"
        ),
        pytest.param(1, "/docker/a1", v1_quota(300_000), "/docker/a1", 3, 3, id="v1, docker --cpus 3"),
        pytest.param(1, "/pod/a/b", v1_quota(200_000, "a"), "/pod", 2, 2, id="v1, nested in a container"),
        pytest.param(
            1,
            "/pod/a",
            {"memory.stat": f"rss 5\nhierarchical_memory_limit {2 * GB}"},
            "/pod/a",
            7,
            1,
            id="v1, a limit above the container",
        ),
    ],
)
def test_the_default_workers_fit_the_container(container, version, group, files, root, threads, ray_cpus):
    container(version, group, files, root)
    assert executor_of(None, None, None, quiet=True).workers == threads
    assert ray_executor._private_cpus() == ray_cpus


LEVEL = st.tuples(st.none() | st.integers(1_000, 9_000_000), st.none() | st.integers(4096, 500 * GB))


@settings(max_examples=50)
@given(st.sampled_from([1, 2]), st.lists(LEVEL, min_size=1, max_size=4))
def test_the_tightest_of_nested_groups_binds(container, tmp_path, version, levels):
    files = {}
    group = Path()
    for quota, memory in levels:
        group /= "below"
        if version == 2:
            files |= {f"{group}/cpu.max": f"{quota or 'max'} 100000", f"{group}/memory.max": memory or "max"}
        else:
            files |= v1_quota(quota or -1, group) | {f"{group}/memory.limit_in_bytes": memory or V1_UNLIMITED}
    with TemporaryDirectory(dir=tmp_path) as folder:
        container(version, f"/{group}", files, folder=Path(folder))
        quotas = [quota / 100_000 for quota, _ in levels if quota]
        assert resources.cpu_quota() == min(quotas, default=None)
        assert resources.memory_limit() == min(memory or 512 * GB for _, memory in levels)
        assert 1 <= resources.default_workers() <= math.ceil(min([CORES, *quotas]))


def test_without_cgroups_the_machine_is_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "PROCESS_FOLDER", tmp_path)
    assert resources.cpu_quota() is None
    assert resources.memory_limit() == psutil.virtual_memory().total


def test_the_users_count_stands(container):
    container(2, "/", {"cpu.max": "100000 100000", "memory.max": GB})
    assert executor_of(None, None, 12, quiet=True).workers == 12


def test_the_drop_in_keeps_the_packages_shards_and_runs_fewer_at_once(container, tmp_path, monkeypatch):
    container(2, "/", {"cpu.max": "400000 100000", "memory.max": 2 * GB})
    num_proc = HashedNgramDSIR([str(POOL)], [str(CONTRACTS)], tmp_path / "cache").num_proc
    assert num_proc == CORES
    assert workers.thread_executor(num_proc).workers == 4
    monkeypatch.setattr(workers, "Parallel", lambda processes, **_: lambda _tasks: [processes])
    assert list(workers.map_items(divmod, [1, 2], "Weighing", num_proc, in_threads=False)) == [2]


LIBRARY_THREADS = """
import pathlib, sys, numpy, threadpoolctl
from dsir.runtime import resources
from dsir_cli.terminal import run

def job():
    import pyarrow
    print({pyarrow.cpu_count(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())})

resources.PROCESS_FOLDER = pathlib.Path(sys.argv[1])
run(job, {})
"""


@pytest.mark.skipif(resources.visible_cores() < 2, reason="needs two cores")
def test_a_commands_libraries_keep_to_the_quota(container):
    container(2, "/", {"cpu.max": "100000 100000"})
    variables = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, "-c", LIBRARY_THREADS, resources.PROCESS_FOLDER]
    assert subprocess.check_output(command, env=variables, text=True) == "{1}\n"

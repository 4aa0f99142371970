import pytest

from trunkline.runner.machine import available_cores, available_memory_bytes

MIB = 2**20
CONTAINERS = {
    "v2, limited above our own group": {
        "proc/self/cgroup": "0::/pod/app\n",
        "sys/fs/cgroup/pod/app/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": f"{1000 * MIB}\n",
        "sys/fs/cgroup/pod/memory.stat": f"anon {200 * MIB}\nfile {700 * MIB}\n",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
    },
    "v1, mounted at its own group": {
        "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{1000 * MIB}\n",
        "sys/fs/cgroup/memory/memory.stat": f"rss 1\ntotal_rss {200 * MIB}\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    },
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_containers_limits_are_respected(tmp_path, container):
    for name, text in CONTAINERS[container].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory_bytes(tmp_path) == (1000 - 200 - 512) * MIB
    assert available_cores(tmp_path) == 1

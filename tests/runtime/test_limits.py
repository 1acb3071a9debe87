"""A container's or a batch job's limits count, and not the host's."""

import pytest

from gpnuts import GPNutsError
from gpnuts.runtime import limits
from tests.fit.oracles import fit
from tests.fit.parts import GP, data

MB = 2**20
JOBS = {
    "container, version 2": {
        "proc/self/cgroup": "0::/\n",
        "sys/fs/cgroup/memory.max": 50 * MB,
        "sys/fs/cgroup/memory.current": 45 * MB,
        "sys/fs/cgroup/memory.stat": f"anon 1\ninactive_file {5 * MB}\n",
        "sys/fs/cgroup/cpu.max": "50000 100000",
    },
    "Slurm step inside a limited job": {
        "proc/self/cgroup": "0::/slurm/job_7/step_0\n",
        "sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max",
        "sys/fs/cgroup/slurm/job_7/step_0/cpu.max": "max 100000",
        "sys/fs/cgroup/slurm/job_7/memory.max": 30 * MB,
        "sys/fs/cgroup/slurm/job_7/memory.current": 20 * MB,
        "sys/fs/cgroup/slurm/job_7/cpu.max": "100000 100000",
    },
    "container, version 1": {
        "proc/self/cgroup": "5:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 12 * MB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 2 * MB,
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 100000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    },
}


@pytest.mark.parametrize("job", JOBS)
def test_the_jobs_own_limits_hold(job, tmp_path, monkeypatch):
    for path, text in JOBS[job].items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(str(text))
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    assert (limits.free_memory(), limits.count_cores()) == (10 * MB, 1)
    with pytest.raises(GPNutsError, match="memory"):
        fit(GP(*data(1000)))


def test_without_control_groups_the_hosts_resources_count(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    assert limits.free_memory() > 100 * MB
    assert limits.count_cores() >= 1

from types import SimpleNamespace

import pytest

from lwrdg_cli.engine import memory

VERSION_2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/step/memory.current": "300\n",
    "sys/fs/cgroup/job/step/memory.stat": "anon 200\ninactive_file 100\n",
    "sys/fs/cgroup/job/memory.max": "1000\n",
    "sys/fs/cgroup/job/memory.current": "400\n",
    "sys/fs/cgroup/job/memory.stat": "anon 300\ninactive_file 100\n",
}
# A container sees its cgroup at the root, not at the listed path.
VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "2000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "500\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 50\n",
}


@pytest.mark.parametrize(("files", "expected"), [({}, 5000), (VERSION_2, 700), (VERSION_1, 1550)])
def test_available_memory_is_minimum_of_machine_and_cgroups(tmp_path, monkeypatch, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_FILESYSTEM_ROOT", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=5000))
    assert memory.get_available_memory() == expected

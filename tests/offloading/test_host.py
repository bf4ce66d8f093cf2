import pytest

from ditfuse.offloading import host, link
from tests.offloading.toy import Twins

GIB = 2**30
MEMINFO = {"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable:   {64 * 2**20} kB\n"}
SYSTEMS = {
    "no container": (
        64,
        MEMINFO | {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n"},
    ),
    "a container": (
        11,
        MEMINFO
        | {
            "proc/self/cgroup": "0::/\n",
            "sys/fs/cgroup/memory.max": f"{16 * GIB}\n",
            "sys/fs/cgroup/memory.current": f"{7 * GIB}\n",
            "sys/fs/cgroup/memory.stat": f"active_file {GIB}\ninactive_file {2 * GIB}\n",
        },
    ),
    "a job below a limit": (
        6,
        MEMINFO
        | {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
            "sys/fs/cgroup/job/memory.max": f"{8 * GIB}\n",
            "sys/fs/cgroup/job/memory.current": f"{2 * GIB}\n",
        },
    ),
    "the first cgroups": (
        5,
        MEMINFO
        | {
            "proc/self/cgroup": "5:cpu,cpuacct:/a\n4:memory:/docker/a\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{8 * GIB}\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{4 * GIB}\n",
            "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}\n",
        },
    ),
    "one that says nothing": (0, {}),
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_what_is_available(system, tmp_path):
    gib, files = SYSTEMS[system]
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.available(tmp_path) == gib * GIB


def test_it_pins_a_share_of_what_is_available_and_stages_the_rest(device, keep, monkeypatch):
    limit = 10**6
    monkeypatch.setattr(host, "available", lambda: limit - host.pinned_bytes())
    twins = Twins(device)
    assert 0.5 * limit < host.pinned_bytes() <= 0.75 * limit
    twins.assert_same()


@pytest.mark.gpu
def test_a_driver_that_refuses_to_pin_leaves_no_error_behind(device, keep, monkeypatch):
    pin = link.Link._pin

    def twice(self, buffer):
        unpin = pin(self, buffer)
        try:
            return pin(self, buffer)
        finally:
            unpin()

    monkeypatch.setattr(link.Link, "_pin", twice)
    twins = Twins(device)
    assert host.pinned_bytes() == 0
    twins.assert_same()


def test_it_pins_on_a_python_without_a_name_for_huge_pages(monkeypatch):
    monkeypatch.delattr("mmap.MADV_HUGEPAGE", raising=False)
    pinned = []
    buffer = host.Pinned(4096, lambda memory: pinned.append(memory.nbytes) or (lambda: None))
    assert pinned == [buffer.bytes.nbytes] == [4096]

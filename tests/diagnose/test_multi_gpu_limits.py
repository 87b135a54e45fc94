"""Tests the rules for shared memory, locked memory, the IOMMU and ACS, on hosts staged under a stand-in root."""

import os
import resource
import struct
from types import SimpleNamespace

import pytest
from machines import Machine, plug_in_a_card

from gpucheck.diagnose.driver_rules.multi_gpu import communication_limits
from gpucheck.machine import host
from gpucheck.machine.facts import Facts
from gpucheck.machine.model import DeviceFacts

REDIRECTING, OFF = 0x001D, 0


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "ROOT", tmp_path)
    for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    return Machine(tmp_path, tmp_path)


def limits(gpus=2, name="NVIDIA L40S"):
    facts = Facts(host.read_host(), devices=[DeviceFacts(index=index, name=name) for index in range(gpus)])
    return [(each.code, each.severity) for each in communication_limits(facts)]


def behind_bridges(machine, iommu, acs, depth=1):
    """Stage two GPUs, each under `depth` bridges whose second extended capability is ACS."""
    machine.remove("sys/bus/pci/devices/*")
    for index in range(2):
        folder = machine.root / "sys/devices/pci0000:40"
        for level in range(depth):
            folder /= f"0000:4{index}:0{level}.1"
            folder.mkdir(parents=True)
            config = bytearray(4096)
            struct.pack_into("<I", config, 0x100, 0x1401_0001)
            struct.pack_into("<IHH", config, 0x140, 0x0001_000D, 0x005F, acs or 0)
            (folder / "config").write_bytes(config[:64] if acs is None else config)  # all that a user may read
        link = plug_in_a_card(machine.root, bus=10 + index)
        link.symlink_to(link.rename(folder / link.name))
        if iommu:
            machine.write(f"sys/bus/pci/devices/{link.name}/iommu_group/type", f"{iommu}\n")
    return machine


@pytest.mark.parametrize(("mib", "gpus", "expected"), [(64, 2, 1), (64, 1, 0), (512, 2, 0), (512, 8, 1), (0, 2, 0)])
def test_shared_memory_is_judged_by_the_number_of_gpus(mib, gpus, expected, machine, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_blocks=mib, f_frsize=1 << 20))
    assert limits(gpus) == [("shared-memory-small", "warning")] * expected


def test_locked_memory_matters_only_with_an_adapter_in_reach_and_without_the_capability(machine, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    assert limits() == []
    state = "sys/class/infiniband/mlx5_0/ports/1/state"
    machine.write(state, "1: DOWN")
    assert limits() == []
    machine.write(state, "4: ACTIVE")
    assert limits(gpus=1) == [("locked-memory-low", "warning")]
    machine.container()
    assert limits() == []
    machine.write("dev/infiniband/uverbs0").write("proc/self/status", "CapEff:\t00000000a80425fb\n")
    assert limits() == [("locked-memory-low", "warning")]
    machine.write("proc/self/status", "CapEff:\t00000000a80465fb\n")
    assert limits() == []
    monkeypatch.setattr(resource, "getrlimit", lambda _: (-1, -1))
    machine.remove("proc/self")
    assert limits() == []


@pytest.mark.parametrize(
    ("iommu", "acs", "depth", "expected"),
    [
        ("DMA-FQ", None, 1, ["warning"]),
        (None, REDIRECTING, 1, ["warning"]),
        ("identity", REDIRECTING, 2, ["warning"]),
        ("identity", REDIRECTING, 1, ["info"]),
        ("identity", OFF, 2, []),
        (None, None, 1, []),
    ],
)
def test_an_iommu_that_translates_or_acs_that_redirects_is_reported(iommu, acs, depth, expected, machine):
    behind_bridges(machine, iommu, acs, depth)
    assert limits() == [("peer-traffic-redirected", severity) for severity in expected]


def test_they_raise_no_warning_where_gpus_do_not_copy_over_pcie_or_cannot_do_without_them(machine, monkeypatch):
    behind_bridges(machine, "DMA", REDIRECTING)
    assert limits(gpus=1) == []
    assert limits(name="NVIDIA GeForce RTX 4090") == [("peer-traffic-redirected", "info")]
    machine.write("proc/cpuinfo", "processor\t: 0\nflags\t\t: fpu hypervisor lahf_lm\n")
    assert limits() == []
    machine.remove("proc/cpuinfo")
    with monkeypatch.context() as patch:
        patch.setenv("NCCL_P2P_DISABLE", "1")
        assert limits() == []
    machine.switches()
    assert limits() == []

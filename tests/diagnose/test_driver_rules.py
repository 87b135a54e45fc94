"""Tests each cause of a broken set-up through the command, and similar working set-ups that must raise no warning."""

import ctypes.util
import json
from dataclasses import replace

import pytest
from installed_command import THREE_CHECKS
from machines import BLACKWELL, KEPLER, KERNEL, PASCAL, RELEASE, SECURE_BOOT, Machine

from gpucheck.diagnose.all_rules import diagnose
from gpucheck.diagnose.driver_rules.order import missing_gpus
from gpucheck.machine.facts import Facts
from gpucheck.machine.host_model import DriverEvidence, HostFacts, KernelModule, PciGpu
from gpucheck.machine.model import Board, CudaFacts, DeviceFacts, NvmlFacts
from gpucheck.report.model import Report

ON = "\x06\0\0\0\x01"
OFF_BUS = "NVRM: Xid (PCI:0000:0b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
POD = "981 973 8:1 /var/lib/kubelet/pods/0c1d/etc-hosts /etc/hosts rw,relatime - ext4 /dev/sda1 rw"
BUSY = {"FAKE_UTILISATION": 100, "FAKE_PROCESSES": 1}
CAPPED = {**BUSY, "FAKE_CLOCK_REASONS": 4, "FAKE_SM_MHZ": 1100}


def not_built(m):
    m.unloaded().remove("lib/modules").on_disk(kernel="6.8.0-49-generic")
    return m.write(f"lib/modules/{KERNEL}/modules.dep", "kernel/nvidia-wmi-ec-backlight.ko:\nkernel/nvidiafb.ko:\n")


def mismatched(m):
    return m.libcuda_in("lib", "libcuda.so.580.178.04").cuda_fails(803).nvml_fails(18)


def compat(m, release, code):
    return m.container().libcuda_in("usr/local/cuda/compat", f"libcuda.so.{release}").cuda_fails(code)


def second_gpu_lost(m):
    m.card(bus=11).set(FAKE_NVML_COUNT=2, FAKE_ONLY_DEVICE=1, FAKE_FAIL_nvmlDeviceGetHandleByIndex_v2=15)
    return m.logs(OFF_BUS)


def hidden(value, code=100):
    return lambda m: m.set(CUDA_VISIBLE_DEVICES=value).cuda_fails(code)


# The code, the exit status, words that the message or the fix must hold, and the machine.
BROKEN = [
    ("no-driver", 1, "ubuntu-drivers", lambda m: m.unloaded(driver="nouveau").without_libraries()),
    ("no-driver", 1, "libnvidia-compute-580", lambda m: m.without_libraries(nvml=True)),
    ("no-driver", 1, "file too short", lambda m: m.empty_libraries()),
    (
        "driver-not-on-path",
        1,
        "LD_LIBRARY_PATH=/usr/local/nvidia/lib64",
        lambda m: m.container().without_libraries().write("usr/local/nvidia/lib64/libcuda.so.1", "real"),
    ),
    ("container-no-driver", 1, "--gpus all", lambda m: m.container().remove("dev/*").without_libraries()),
    ("container-no-compute-capability", 1, "compute,utility", lambda m: m.container().without_libraries(nvml=True)),
    ("driver-files-baked-into-image", 1, "-size 0", lambda m: m.container().empty_libraries()),
    ("container-cgroup-denied", 1, "Restart", lambda m: m.container().cuda_fails(100).nvml_fails(999)),
    ("gpu-not-allocated", 1, "--gpus all", lambda m: m.container().remove("dev/nvidia0").set(FAKE_GPU_COUNT=0)),
    ("device-permissions", 1, "label=disable", lambda m: m.container().cuda_fails(100).nvml_fails(4)),
    ("stub-libcuda", 1, "export LD_LIBRARY_PATH=", lambda m: m.libcuda_in("stubs", "libcuda.so").cuda_fails(34)),
    ("kernel-userspace-mismatch", 1, "Reboot.", lambda m: mismatched(m).on_disk("580.178.04")),
    ("kernel-userspace-mismatch", 1, "reboot alone will not", mismatched),
    ("kernel-userspace-mismatch", 1, "Reboot.", lambda m: mismatched(m).on_disk("580.178.04").cuda_fails(804)),
    ("kernel-userspace-mismatch", 1, "fails on the host too", lambda m: mismatched(m).container()),
    ("compat-shadows-newer-host", 1, "575.57.08", lambda m: compat(m, "575.57.08", 803)),
    ("compat-unsupported", 1, "595.45.04", lambda m: compat(m, "595.45.04", 803)),
    ("compat-on-geforce", 1, "data-centre", lambda m: compat(m, "595.45.04", 804)),
    ("fabric-manager", 1, f"nvidia-fabricmanager-580={RELEASE}", lambda m: m.switches().cuda_fails(802)),
    ("fabric-manager", 1, "580.95.05 and", lambda m: m.switches().fabric_manager("580.95.05").cuda_fails(802)),
    ("fabric-manager", 1, "not running", lambda m: m.switches().fabric_manager(RELEASE).cuda_fails(802)),
    ("gpu-init-failed", 1, "will not start here", lambda m: m.set(FAKE_GPU_NAME="GeForce RTX 4090").cuda_fails(802)),
    ("uvm-after-suspend", 1, "rmmod", lambda m: m.write("sys/power/suspend_stats/success", "2").cuda_fails(999)),
    ("gpu-init-failed", 1, "NVML sees", lambda m: m.cuda_fails(999)),
    ("uvm-node-missing", 1, "nvidia-modprobe -c 0 -u", lambda m: m.remove("dev/nvidia-uvm").cuda_fails(999)),
    ("mps-failed", 1, "MPS", lambda m: m.cuda_fails(805)),
    ("secure-boot", 1, "no enrolled key", lambda m: m.unloaded().write(SECURE_BOOT, ON).on_disk(signed=False)),
    ("secure-boot", 1, "sudo modprobe nvidia", lambda m: m.unloaded().write(SECURE_BOOT, ON)),
    ("module-not-loaded", 1, "sudo modprobe nvidia", lambda m: m.unloaded().write(SECURE_BOOT, "\x06\0\0\0\0")),
    ("module-not-loaded", 1, "off.conf", lambda m: m.unloaded().write("etc/modprobe.d/off.conf", "blacklist nvidia\n")),
    ("other-kernel-driver-bound", 1, "install nouveau /bin/true", lambda m: m.unloaded(driver="nouveau")),
    ("other-kernel-driver-bound", 1, "blacklist nova_core", lambda m: m.unloaded(driver="NovaCore")),
    ("other-kernel-driver-bound", 1, "virtual machine", lambda m: m.unloaded(driver="vfio-pci")),
    ("module-missing-for-kernel", 1, "6.8.0-49-generic", not_built),
    ("module-missing-for-kernel", 1, "headers are missing", lambda m: not_built(m).card(driver="nouveau")),
    ("driver-dropped-gpu", 1, "580 branch", lambda m: m.unloaded(device=PASCAL).on_disk("595.58.03")),
    ("driver-older-than-gpu", 1, "570 or later", lambda m: m.unloaded(device=BLACKWELL).on_disk("550.163.01")),
    ("wrong-kernel-module-flavour", 1, "needs the proprietary", lambda m: m.no_adapter(device=PASCAL)),
    (
        "wrong-kernel-module-flavour",
        1,
        "nvidia-driver-570-open",
        lambda m: m.no_adapter(device=BLACKWELL).loaded("570.169", "proprietary"),
    ),
    (
        "gpu-init-failed",
        1,
        "Above 4G",
        lambda m: m.no_adapter(device=BLACKWELL).logs("NVRM: GPU 0000:0a:00.0: RmInitAdapter failed! (0x22:0x56:884)"),
    ),
    (
        "gpu-init-failed",
        1,
        "GSP",
        lambda m: m.no_adapter(device=BLACKWELL).logs("NVRM: GPU 0000:0a:00.0: RmInitAdapter failed! (0x62:0x1f:2015)"),
    ),
    ("gpu-init-failed", 1, "dmesg", lambda m: m.no_adapter().set(CUDA_VISIBLE_DEVICES="1")),
    ("gpu-init-failed", 1, "dmesg", hidden("0")),
    ("visible-devices-hides-gpu", 1, "an empty value", hidden("")),
    ("visible-devices-hides-gpu", 1, "only GPU 0", hidden("2")),
    ("visible-devices-hides-gpu", 1, "numbers the GPUs that it was given", lambda m: hidden("1")(m.container())),
    ("visible-devices-hides-gpu", 1, "twice", hidden("0,0", 101)),
    (
        "visible-devices-hides-gpu",
        0,
        "CUDA_VISIBLE_DEVICES=0,1",
        lambda m: m.card(bus=11).set(CUDA_VISIBLE_DEVICES="0;1", FAKE_NVML_COUNT=2),
    ),
    (
        "device-order",
        0,
        "CUDA_DEVICE_ORDER=PCI_BUS_ID",
        lambda m: m.card(bus=11).set(FAKE_GPU_COUNT=2, FAKE_PCI_REVERSED=1, FAKE_GPU_NAME_1="GeForce GTX 1660"),
    ),
    ("wsl-linux-driver-shadows", 1, "/usr/lib/wsl/lib", lambda m: m.wsl().libcuda_in("lib").cuda_fails(100)),
    ("wsl-container-toolkit-old", 1, "1.14.4", lambda m: m.wsl().container().cuda_fails(500)),
    ("mig-mode", 1, "-mig 0", lambda m: m.set(FAKE_MIG=1).cuda_fails(100)),
    ("exclusive-compute-mode", 3, "another", lambda m: m.set(FAKE_FAIL_cuDevicePrimaryCtxRetain=46, FAKE_ATTR_20=3)),
    ("ptx-jit-library-missing", 1, "ptxjitcompiler", lambda m: m.set(FAKE_FAIL_cuModuleLoadData=221)),
    ("ecc-memory-fault", 1, "waiting for a reset", lambda m: m.set(FAKE_REMAPPED_ROWS=4, FAKE_REMAP_PENDING=1)),
    ("ecc-memory-fault", 1, "reset", lambda m: m.set(FAKE_REMAP_PENDING=1, FAKE_FAIL_cuDevicePrimaryCtxRetain=214)),
    ("ecc-memory-fault", 1, "12 uncorrectable", lambda m: m.set(FAKE_UNCORRECTED_ERRORS=12)),
    ("gpu-off-bus", 1, "0000:0b:00.0", second_gpu_lost),
    ("gpu-off-bus", 0, "0000:0b:00.0", lambda m: second_gpu_lost(m).set(CUDA_VISIBLE_DEVICES="0")),
    ("gpu-off-bus", 1, "reseat", lambda m: m.no_adapter().logs("NVRM: GPU 0000:0a:00.0: GPU has fallen off the bus.")),
    ("gpu-off-bus", 1, "has fallen", lambda m: second_gpu_lost(m).set(CUDA_VISIBLE_DEVICES="0,1")),
    (
        "wrong-kernel-module-flavour",
        1,
        "0000:0b:00.0",
        lambda m: m.card(bus=11, device=BLACKWELL).loaded(flavour="proprietary"),
    ),
    (
        "gpu-init-failed",
        1,
        "0000:0b:00.0",
        lambda m: m.card(bus=11).logs("NVRM: GPU 0000:0b:00.0: RmInitAdapter failed!"),
    ),
    ("gpu-init-failed", 1, "pci=realloc", lambda m: m.unloaded().write(SECURE_BOOT, ON).logs("NVRM: BAR1 is 0M @ 0x0")),
    (
        "driver-older-than-gpu",
        1,
        "vGPU",
        lambda m: m.unloaded().logs("NVRM: installed in this system is not supported by the"),
    ),
    ("gpu-init-failed", 1, "uvm_disable_hmm", lambda m: m.cuda_fails(3)),
    (
        "gpu-init-failed",
        1,
        "wsl --shutdown",
        lambda m: m.wsl().libcuda_in("wsl/lib", "libcuda.so.1.1").cuda_fails(100).nvml_fails(17),
    ),
    ("mig-mode", 1, "MIG UUID", lambda m: m.container().set(FAKE_MIG=1).cuda_fails(100)),
    ("no-driver", 1, "nvidia-driver-580", lambda m: m.unloaded(device=PASCAL).without_libraries()),
    (
        "module-missing-for-kernel",
        1,
        "linux-modules-nvidia-580-open-$(uname -r)",
        lambda m: not_built(m).write("lib/modules/6.8.0-49-generic/modules.dep", "kernel/nvidia-580-open/nvidia.ko:\n"),
    ),
    ("module-missing-for-kernel", 1, "ubuntu-drivers", lambda m: not_built(m).remove("lib/modules/6.8.0-49*")),
    (
        "container-no-driver",
        1,
        "nvidia.com/gpu: 1",
        lambda m: m.write("proc/self/mountinfo", POD).remove("dev/*").without_libraries(),
    ),
    ("throttling", 0, "57 C", lambda m: m.set(FAKE_MAX_OPERATING_C=57)),
    ("throttling", 0, "far below its limit", lambda m: m.set(**CAPPED, FAKE_POWER_W=400)),
    ("pcie-downgraded", 0, "Gen2", lambda m: m.set(**BUSY, FAKE_PCIE_GEN=2)),
    ("no-gpu", 3, "AMD graphics", lambda m: m.unloaded(vendor="0x1002", driver="amdgpu")),
    ("no-gpu", 3, "in Windows", lambda m: m.wsl().remove("usr/lib/wsl").without_libraries()),
]

WORKING = {
    "a healthy machine": lambda m: m,
    "a container given one of four GPUs": lambda m: m.container().card(bus=11).card(bus=12).card(bus=13),
    "a container with every capability": lambda m: m.container().set(NVIDIA_DRIVER_CAPABILITIES="all"),
    "another container's GPU fell off the bus": lambda m: m.container().card(bus=11).logs(OFF_BUS),
    "an old Xid, and the GPU is back": lambda m: m.card(bus=11).set(FAKE_GPU_COUNT=2).logs(OFF_BUS),
    "a Jetson without NVML": lambda m: m.remove("sys/bus", "proc/driver", "dev/*").write("dev/nvgpu").nvml_fails(12),
    "GB10 without a memory figure": lambda m: m.set(FAKE_GPU_CC=121, FAKE_FAIL_nvmlDeviceGetMemoryInfo=3),
    "WSL with the library of Windows": lambda m: m.wsl(),
    "a name from NVML that is not valid text": lambda m: m.wsl().set(FAKE_GPU_NAME="\udcf8"),
    "an NVML that gives no UUID": lambda m: m.set(FAKE_FAIL_nvmlDeviceGetUUID=999),
    "forward compatibility at work": lambda m: m.container().libcuda_in(
        "usr/local/cuda/compat", "libcuda.so.595.45.04"
    ),
    "stubs later on the path": lambda m: m.set(LD_LIBRARY_PATH=f"{m.libraries}:/usr/local/cuda/lib64/stubs"),
    "empty files of an older driver": lambda m: m.container().write("usr/lib64/libcuda.so.418.56"),
    "an update on disk, not yet in use": lambda m: m.on_disk("580.178.04"),
    "Secure Boot with a signed module": lambda m: m.write(SECURE_BOOT, ON),
    "resumed from suspend": lambda m: m.write("sys/power/suspend_stats/success", "2"),
    "NVSwitches that are set up": lambda m: m.switches().fabric_manager(RELEASE),
    "Pascal on its last branch": lambda m: m.card(device=PASCAL).loaded(flavour="proprietary"),
    "Blackwell on the open module": lambda m: m.card(device=BLACKWELL),
    "another GPU passed through": lambda m: m.card(bus=11, driver="vfio-pci"),
    "an old card for the display": lambda m: m.card(bus=11, device=KEPLER, driver=None),
    "Intel graphics beside it": lambda m: m.card(bus=2, vendor="0x8086", driver="i915"),
    "a list longer than the machine's": lambda m: m.set(CUDA_VISIBLE_DEVICES="0,1"),
    "one of two GPUs chosen": lambda m: m.card(bus=11).set(CUDA_VISIBLE_DEVICES="0", FAKE_NVML_COUNT=2),
    "identical GPUs in another order": lambda m: m.card(bus=11).set(FAKE_GPU_COUNT=2, FAKE_PCI_REVERSED=1),
    "different GPUs in PCI order": lambda m: m.card(bus=11).set(FAKE_GPU_COUNT=2, FAKE_GPU_NAME_1="GeForce GTX 1660"),
    "one of several MIG instances": lambda m: m.set(FAKE_MIG=1, FAKE_MIG_INSTANCES=3),
    "an exclusive GPU that is free": lambda m: m.set(FAKE_ATTR_20=3),
    "rows that were remapped long ago": lambda m: m.set(FAKE_REMAPPED_ROWS=4),
    "an idle link at Gen1": lambda m: m.set(FAKE_PCIE_GEN=1),
    "a busy GB10, whose memory is the host's": lambda m: m.set(**BUSY, FAKE_PCIE_GEN=1, FAKE_ATTR_18=1),
    "a busy GH200, which NVLink joins to its host": lambda m: m.set(**BUSY, FAKE_PCIE_GEN=1, FAKE_ATTR_100=1),
    "capped at its power limit": lambda m: m.set(**CAPPED, FAKE_POWER_W=690),
}


@pytest.fixture
def machine(fake, fake_libraries):
    return Machine(fake.root, fake_libraries)


def probe(fake, machine):
    if (machine.root / "few").exists() and ctypes.util.find_library("cuda"):
        pytest.skip("this machine's own libcuda cannot be hidden")
    return fake("probe", **machine.variables)


@pytest.mark.parametrize(
    ("code", "status", "words", "stage"), BROKEN, ids=[f"{code}: {words}" for code, _, words, _ in BROKEN]
)
def test_a_cause_is_found_once_and_again_from_the_saved_facts(fake, machine, code, status, words, stage):
    ran = probe(fake, stage(machine))
    assert (ran.codes, ran.exit) == ([code], status)
    assert words in "{message} {fix}".format(**ran.finding(code))
    again = diagnose(Report.model_validate_json(ran.out).facts)
    assert json.loads(json.dumps([each.model_dump() for each in again])) == ran.report["findings"]


@pytest.mark.parametrize("stage", WORKING.values(), ids=WORKING)
def test_a_machine_that_works_raises_no_alarm(fake, machine, stage):
    ran = probe(fake, stage(machine))
    assert (ran.report["status"], [each for each in ran.report["findings"] if each["severity"] != "info"]) == (
        "pass",
        [],
    )


def test_under_wsl_a_crash_of_nvml_alone_is_a_warning(fake, machine):
    ran = probe(fake, machine.wsl().nvml_fails("segv"))
    assert (ran.exit, ran.codes) == (0, ["driver-crash"])


def test_only_the_named_variables_are_collected(fake):
    ran = fake("probe", CUDA_HOME="/opt/cuda", CUDA_SECRET_TOKEN="hunter2")
    assert ran.report["facts"]["host"]["variables"]["CUDA_HOME"] == "/opt/cuda"
    assert "hunter2" not in ran.out


def test_verify_names_a_lost_gpu_too(fake, machine):
    assert fake("verify", *THREE_CHECKS, **second_gpu_lost(machine).variables).codes == ["gpu-off-bus"]


# These cases are built from facts, since a file system cannot make a device node refuse root.
GPUS = tuple(PciGpu(f"0000:0{bus}:00.0", "NVIDIA", "2330", "nvidia") for bus in (1, 2))
HOST = HostFacts(
    "Linux",
    "3.12.3",
    pci_gpus=GPUS,
    module=KernelModule(RELEASE, "open"),
    device_nodes=("/dev/nvidia0", "/dev/nvidia1", "/dev/nvidiactl", "/dev/nvidia-uvm"),
)
NO_DEVICE = CudaFacts(True, "13.0", 0, "cuInit", 100, "cuInit returned CUDA_ERROR_NO_DEVICE (100)")
ONE = NvmlFacts(driver_release=RELEASE, device_count=1, boards=(Board(0, "GPU-1a2b3c4d", "H100", GPUS[0].address),))


@pytest.mark.parametrize(
    ("host", "errors", "code", "words"),
    [
        ({"in_slurm_job": True}, {"0": "EPERM", "1": "EPERM"}, "gpu-not-allocated", "sbatch"),
        ({"container": "lxc"}, {"-uvm": "EPERM"}, "container-cgroup-denied", "major number"),
        ({}, {"ctl": "EACCES"}, "device-permissions", "usermod"),
        ({"container": "docker"}, {"0": "EPERM", "1": "EPERM", "ctl": "EPERM"}, "container-cgroup-denied", "Restart"),
    ],
)
def test_the_errno_of_a_device_node_tells_the_causes_apart(host, errors, code, words):
    evidence = DriverEvidence(node_errors={f"/dev/nvidia{name}": error for name, error in errors.items()})
    (found,) = missing_gpus(Facts(replace(HOST, **host), NO_DEVICE, NvmlFacts(device_count=0), clues=evidence))
    assert (found.code, words in found.fix) == (code, True)


@pytest.mark.parametrize(
    ("evidence", "codes"),
    [
        (DriverEvidence(node_errors={"/dev/nvidia1": "EPERM"}), []),
        (DriverEvidence(node_errors={"/dev/nvidia1": "EPERM"}, silent_addresses=(GPUS[1].address,)), []),
        (DriverEvidence(node_errors={"/dev/nvidia1": "EIO"}), ["gpu-init-failed"]),
        (DriverEvidence(silent_addresses=(GPUS[1].address,)), ["gpu-off-bus"]),
        (None, []),
    ],
)
def test_a_gpu_that_a_scheduler_withholds_is_not_one_that_failed(evidence, codes):
    facts = Facts(HOST, CudaFacts(True, "13.0", 1), ONE, devices=[DeviceFacts(0)], clues=evidence)
    assert [each.code for each in missing_gpus(facts)] == codes


@pytest.mark.parametrize(
    ("evidence", "scope"),
    [
        ({"uptime_s": 40, "fabric_manager_release": RELEASE, "fabric_manager_running": False}, "environment"),
        ({"uptime_s": 40}, "environment"),
        ({"uptime_s": 9000, "fabric_manager_running": True}, "environment"),
        ({"uptime_s": 9000, "fabric_manager_release": RELEASE, "fabric_manager_running": False}, "host"),
        ({"uptime_s": 9000}, "host"),
        ({"uptime_s": 40, "fabric_manager_release": "580.95.05"}, "host"),
    ],
)
def test_a_fabric_that_may_still_be_starting_is_not_the_hosts_fault(evidence, scope):
    waiting = replace(NO_DEVICE, error_code=802)
    (found,) = missing_gpus(Facts(replace(HOST, nvswitches=4), waiting, ONE, clues=DriverEvidence(**evidence)))
    assert (found.code, found.severity, found.scope) == ("fabric-manager", "error", scope)
    assert found.fix.startswith("Retry") == (scope == "environment")


@pytest.mark.parametrize(
    ("value", "words"),
    [
        *((each, None) for each in ("0,1", "0,", "00", "+0", "0x", "0;1", "0 1", "0,-1,0", " 0", "GPU-1a2b")),
        ("-1", "negative"),
        ("1,0", "only GPU 0"),
        ('"0"', "quotes"),
        ("[0]", "brackets"),
        ("all", "NVIDIA_VISIBLE_DEVICES"),
        ("-bash", "neither"),
        ("GPU-", "neither"),
        ("GPU-ffff", "that UUID"),
        ("gpu-1a2b3c4d", "capitals"),
        ("1a2b3c4d-0000", "capitals"),
    ],
)
def test_the_variable_is_read_as_the_driver_reads_it(value, words):
    (found,) = missing_gpus(Facts(replace(HOST, variables={"CUDA_VISIBLE_DEVICES": value}), NO_DEVICE, ONE))
    assert found.code == ("visible-devices-hides-gpu" if words else "gpu-init-failed")
    assert (words or "") in found.message


@pytest.mark.parametrize(("system", "words"), [("Darwin", "macOS has no CUDA"), ("Windows", "cannot check the PCI")])
def test_another_system_says_what_it_cannot_check(system, words):
    found = diagnose(Facts(HostFacts(system, "3.12.3"), CudaFacts(False, error_code=-1)))
    assert found[0].code == "no-gpu"
    assert words in " ".join(each.message for each in found)


@pytest.mark.parametrize(
    ("host", "severities"),
    [
        ({}, ["warning"]),
        ({"container": "docker"}, []),
        ({"in_slurm_job": True}, []),
        ({"device_nodes": ("/dev/nvidia0",)}, []),
    ],
)
def test_a_gpu_that_only_the_bus_lists_is_a_warning_where_nothing_withholds_it(host, severities):
    facts = Facts(
        replace(HOST, **host), CudaFacts(True, "13.0", 1), ONE, devices=[DeviceFacts(0)], clues=DriverEvidence()
    )
    assert [each.severity for each in missing_gpus(facts)] == severities

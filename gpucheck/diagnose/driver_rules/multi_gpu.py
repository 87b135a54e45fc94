"""Rules for what NCCL and data loaders need from the host or the container.

The source is the troubleshooting chapter of NCCL's user guide. None of these stops a program on one GPU.
"""

from collections.abc import Iterator

from gpucheck.machine.facts import Facts
from gpucheck.machine.host_model import HostFacts
from gpucheck.report.model import Finding, finding, with_severity
from gpucheck.util.words import count, size

_SHM_BYTES_PER_GPU, _AMPLE_SHM_BYTES = 128 << 20, 1 << 30  # the guide's example gives a container 1 GiB
_LOW_MEMLOCK_BYTES = 128 << 20  # above the usual defaults, which are 64 KiB, 8 MiB and 64 MiB


def communication_limits(facts: Facts) -> Iterator[Finding]:
    """Yield the limits that would stop several GPUs, or several nodes, from working together."""
    host, gpus = facts.host, len(facts.devices)
    rdma = host.rdma and host.variables.get("NCCL_IB_DISABLE") != "1" and gpus > 0
    needed_bytes = min(gpus * _SHM_BYTES_PER_GPU, _AMPLE_SHM_BYTES)
    if (gpus > 1 or rdma) and host.shm_bytes and host.shm_bytes < needed_bytes:
        yield small_shared_memory(host)
    if rdma and host.memlock_bytes is not None and host.memlock_bytes < _LOW_MEMLOCK_BYTES:
        yield low_locked_memory(host)
    if sum(each.over_pcie is not False for each in facts.devices) > 1:
        yield from _peer_routing(facts)


def small_shared_memory(host: HostFacts) -> Finding:
    amount = f"holds only {size(host.shm_bytes)}" if host.shm_bytes else "is too small"
    message = f"/dev/shm {amount}. NCCL and the workers of data loaders share memory there, and fail when it is full."
    if host.container == "kubernetes":
        fix = "Mount an emptyDir volume with `medium: Memory` at /dev/shm in the pod."
    elif host.container:
        fix = "Start the container with `--shm-size=8g` or `--ipc=host`."
    else:
        fix = "Make it larger: sudo mount -o remount,size=8G /dev/shm"
    return finding("shared-memory-small", message, fix, shm_bytes=host.shm_bytes)


def low_locked_memory(host: HostFacts) -> Finding:
    amount = "too little memory" if host.memlock_bytes is None else f"only {size(host.memlock_bytes)}"
    message = (
        f"A process may lock {amount} (memlock, `ulimit -l`). Over InfiniBand or RoCE, NCCL locks its buffers, and "
        "fails in ibv_reg_mr or ibv_create_qp when it cannot."
    )
    if host.container == "kubernetes":
        fix = "Give the container the IPC_LOCK capability in its securityContext."
    elif host.container in ("docker", "podman"):
        fix = "Start the container with `--ulimit memlock=-1`."
    else:
        fix = "Run `ulimit -l unlimited` first. If that is refused, add `* - memlock unlimited` to limits.conf."
        fix += (
            " Slurm passes on the limit of the shell that submits, unless given `--propagate=NONE`." * host.in_slurm_job
        )
    return finding("locked-memory-low", message, fix, memlock_bytes=host.memlock_bytes)


def _peer_routing(facts: Facts) -> Iterator[Finding]:
    """Report an IOMMU or ACS that diverts PCIe traffic between the GPUs.

    A virtual machine needs both, and GPUs on NVSwitches do not use PCIe for that traffic. It is only a note for GeForce
    cards, whose driver does not offer it, and for ACS on root ports, whose traffic goes through the CPU anyway.
    """
    host, routing = facts.host, facts.host.peer_routing
    if not routing or routing.virtual_machine or host.nvswitches or host.variables.get("NCCL_P2P_DISABLE") == "1":
        return
    causes, steps = [], []
    if routing.iommu == "translating":
        causes.append("the IOMMU translates their addresses")
        steps.append("boot with iommu=pt or with the IOMMU off")
    if routing.acs_bridges:
        causes.append(f"ACS redirection is on in {count(len(routing.acs_bridges), 'PCI bridge')} above them")
        steps.append("turn ACS off in the firmware's set-up")
    if not causes:
        return
    message = f"Direct copies between the GPUs over PCIe may hang or be slow, since {' and '.join(causes)}."
    fix = f"If NCCL hangs, confirm the cause with NCCL_P2P_DISABLE=1. Then {', and '.join(steps)}."
    found = finding("peer-traffic-redirected", message, fix, iommu=routing.iommu, bridges=list(routing.acs_bridges))
    harmless = routing.iommu == "passthrough" and not routing.acs_on_switch
    geforce = sum("GeForce" not in (each.name or "") for each in facts.devices) < 2
    yield with_severity(found, "info") if harmless or geforce else found

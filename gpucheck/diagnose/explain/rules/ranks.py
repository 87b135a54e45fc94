"""Rules for jobs of several ranks: NCCL, its network, and the rendezvous before it."""

from gpucheck.diagnose.explain.facts import TextFacts
from gpucheck.diagnose.explain.rules.module import HARDWARE
from gpucheck.diagnose.explain.rules.resources import LOCKED_MEMORY, SHARED_MEMORY
from gpucheck.diagnose.explain.scan import Hit
from gpucheck.diagnose.explain.symptom import Cause, RuleSet, certain, first_of, likely, possible

RULES = RuleSet()

_COMPLETION = r"Got completion (?:from peer [^\n]{0,80})?with (?:error |status=)"
_PROTECTION = r"(?:4\b|IBV_WC_LOC_PROT_ERR)"  # the adapter could not reach memory that was registered with it
_WARNS = r"[0-9]+ (?:\(\w+\) )?(?:NCCL )?WARN "  # follows the name of one of NCCL's source files
_JOB = "nccl|gloo|torch|c10d|socket has failed|rendezvous|p2p"
_DEBUG = "Run with NCCL_DEBUG=INFO, and explain the whole log: its first WARN line has the cause."
_INTERFACE = likely(
    "ranks-cannot-connect",
    "The ranks cannot reach each other: the wrong network interface was chosen, or a firewall is in the way.",
    "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the interface that joins the nodes, as `ip addr` names it, and "
    "open all TCP ports between them. Containers need `--network=host`.",
    "With NCCL_DEBUG=INFO, the `Bootstrap` line names an interface such as docker0 or lo, or an unreachable address.",
)
_PEER_TO_PEER = possible(
    "peer-traffic-redirected",
    "Transfers between the GPUs are lost on the PCIe bus, as happens with ACS or the IOMMU on.",
    "Turn ACS and the IOMMU off in the BIOS, or boot with iommu=pt. To do without direct transfers: "
    "export NCCL_P2P_DISABLE=1",
    "The very first collective hangs with the GPUs at 100%, and NCCL_P2P_DISABLE=1 cures it.",
)
_OUT_OF_STEP = possible(
    "ranks-out-of-step",
    "The ranks did not make the same collective call: one took another branch, ran out of data, or was busy for "
    "longer than the timeout.",
    "Make every rank run the same collectives and the same number of batches. If one rank is meant to work alone, as "
    "in saving or preprocessing, raise the timeout of init_process_group.",
    "It stops at the same step each time, and `py-spy dump` shows the ranks in different places.",
)
_RANK_DIED = possible(
    "rank-lost",
    "Another rank failed first, and this message only follows from that.",
    "Explain the logs of all ranks and nodes together. The earliest error is the cause.",
    "Another rank's log has an earlier error, or its process was killed.",
)
_INFINIBAND = likely(
    "infiniband-failed",
    "InfiniBand or RoCE does not carry NCCL's traffic: a link is down or lossy, or the wrong adapter or GID is used.",
    "Check the ports with `ibstat` and `ib_write_bw`, and name the working adapters in NCCL_IB_HCA. For RoCE, set "
    "NCCL_IB_GID_INDEX. To use TCP meanwhile: export NCCL_IB_DISABLE=1",
    "It works with NCCL_IB_DISABLE=1.",
)

RULES.add(
    ["Duplicate GPU detected", "Multiple Ranks are using the same GPU"],
    certain(
        "wrong-device-index",
        "Two ranks use the same GPU, which NCCL does not allow.",
        "Start no more ranks on a node than it has GPUs, and call torch.cuda.set_device(local_rank) in each before "
        "its first collective.",
    ),
)
RULES.add(
    [
        r"(?:server socket|TCPStore|DistNetworkError)[^\n]{0,200}address already in use",
        "RuntimeError: Address already in use",
        r"code: -[0-9]+, name: EADDRINUSE\b",
    ],
    certain(
        "ranks-cannot-connect",
        "The rendezvous port is taken, by another job or by processes that an earlier run left behind.",
        "Stop those, or choose another port with `--master-port` or MASTER_PORT.",
    ),
    near=f"{_JOB}|RuntimeError: Address",
    role="failure",
)
RULES.add(
    [
        "no socket interface found",
        "Bootstrap : no socket",
        r"Unable to find (?:address|interface) for: ",
        r"No interface found in the same subnet",
        r"(?:NET/Socket|Net) ?: no interface found",
        "is neither AF_INET",
        "Socket creation failed : Address family not supported",
    ],
    certain(
        _INTERFACE.code,
        "No usable network interface was found: the one in NCCL_SOCKET_IFNAME does not exist, or none has an address.",
        _INTERFACE.fix,
    ),
)
RULES.add(
    [
        r"NCCL WARN (?![^\n]{0,40}ibv_)[^\n]{0,200}(?:No route to host|Network is unreachable|Connection timed out)",
        r"socket(?:Start|Poll|Finalize)?Connect\w{0,10}:? [^\n]{0,200}(?:failed|returned|exceeded)",
        r"Call to connect (?:returned|failed|timeout)",
        r"WARN [^\n]{0,40}Connect to \S+ failed",
        r"Gloo connectFullMesh failed",
        r"gloo[^\n]{0,200}connect [^\n]{0,80}(?:Connection refused|No route|unreachable|timed out)",
        r"NCCL WARN [^\n]{0,200}(?:Connection refused|Software caused connection abort|wrong (?:magic|type))",
    ],
    _INTERFACE,
    _RANK_DIED,
    role="failure",
)
RULES.add(
    [
        r"The client socket has (?:timed out after|failed to connect to any network address)",
        r"network addresses of \([^\n]{0,120}\) cannot be retrieved",
        r"store->get\('[0-9]+'\) got error: (?:Socket Timeout|wait timeout)",
        r"Timed out after [0-9]+ seconds waiting for clients",
        r"Timed out initializing process group in store based barrier",
        r"DistStoreError: (?:Socket Timeout|wait timeout)",
        r"Rendezvous(?:Connection|Timeout)Error",
        r"connect\(\) timed out\. Original timeout",
    ],
    likely(
        "ranks-cannot-connect",
        "Not every rank reached the rendezvous: its address or port is wrong or blocked, or fewer ranks were started.",
        "Give every node the same MASTER_ADDR, port and world size, and its own node rank. The address must not be "
        "loopback, and the port must be open.",
        "`nc -z ADDRESS PORT` from another node fails while rank 0 waits.",
    ),
    _RANK_DIED,
)
RULES.add(
    [
        rf"{_COMPLETION}(?!{_PROTECTION})",
        rf"(?:net_ib|ibvwrap)\.cc?u?:{_WARNS}(?!.{{0,200}}(?:ibv_reg|ibv_create|completion|async))",
        r"NET/OFI[^\n]{0,100}(?:completed with error|Couldn't|Unable to)",
        r"ibv_(?:modify_qp|open_device) failed",
        r"network IB not found",
        r"Try selecting NICs of only one link type",
        r"IBV_WC_RETRY_EXC_ERR",
    ],
    _INFINIBAND,
    _RANK_DIED,
    role="failure",
)
RULES.add([r"NET/IB ?: [^\n]{0,40}Got (?:non-fatal )?async (?:error )?event"], _INFINIBAND, role="warning")
RULES.add(
    [r"ibv_reg_mr\w{0,12} failed with error (?:Bad address|Invalid argument)"],
    likely(
        "infiniband-failed",
        "The adapter cannot register the GPU's memory, as GPUDirect RDMA is not working.",
        "Load nvidia_peermem on the host. To do without: export NCCL_NET_GDR_LEVEL=0",
        "`lsmod` lacks nvidia_peermem, and it works with that variable.",
    ),
    LOCKED_MEMORY.rated("possible"),
)
RULES.add(
    [
        r"Failed to bind NVLink SHARP \(NVLS\) Multicast memory",
        r"transport/nvls\.cc:[0-9]+ (?:\(\w+\) )?NCCL WARN Cuda failure",
    ],
    likely(
        "fabric-manager",
        "NVLink's multicast could not be set up, as happens when the fabric manager was restarted or has failed.",
        "Reboot, or reset the GPUs and restart nvidia-fabricmanager. Meanwhile: export NCCL_NVLS_ENABLE=0",
        "It works with NCCL_NVLS_ENABLE=0.",
    ),
    follows_from="out-of-memory",
)
RULES.add(
    [
        "peer access is not supported between these two devices",
        "doesn't support faster communication broadband via P2P or IB",
        "peer mapping resources exhausted",
        r"transport/p2p\.cc:[0-9]+ (?:\(\w+\) )?NCCL WARN (?:Cuda failure|failed to open CUDA IPC)",
    ],
    likely(
        _PEER_TO_PEER.code,
        "These GPUs cannot reach each other's memory directly, and NCCL tried to.",
        "Update the driver, or do without direct transfers: export NCCL_P2P_DISABLE=1",
        "It works with NCCL_P2P_DISABLE=1.",
    ),
    follows_from="out-of-memory driver-older-major",
)
RULES.add(
    [
        r"nvidia [0-9a-f:.]+ AMD-Vi: Event logged \[IO_PAGE_FAULT",
        r"DMAR: \[DMA (?:Read|Write)[^\n]{0,200}fault.{0,600}(?:nvidia|NVRM|NCCL)",
    ],
    _PEER_TO_PEER.rated("likely"),
    role="failure",
)
RULES.add(
    [r"ACSCtl: SrcValid\+", r"Missing 'iommu=pt' from kernel command line"], _PEER_TO_PEER, role="warning", near=_JOB
)
RULES.add(
    [
        "Detected mismatch between collectives on ranks",
        "this may be caused by a collective mismatch",
        "DDP expects same model across all ranks",
        r"Message truncated : received [0-9]+ bytes instead of",
    ],
    _OUT_OF_STEP.rated("likely"),
)
RULES.add(
    ["Expected to have finished reduction in the prior iteration"],
    certain(
        "program-mistake",
        "Some parameters of the model took no part in the loss, and DistributedDataParallel waits for their gradients.",
        "Remove or freeze them, or give DistributedDataParallel find_unused_parameters=True.",
    ),
)
RULES.add(
    [
        r"environment variable (?:RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT) expected, but not set",
        "Default process group has not been initialized",
    ],
    certain(
        "program-mistake",
        "The program expects to be one rank of a job, and was not started or initialised as one.",
        "Start it with torchrun, and call torch.distributed.init_process_group before any collective.",
    ),
)
RULES.add(
    [r"Distributed package doesn't have NCCL built in"],
    certain(
        "cpu-only-build",
        "This PyTorch has no NCCL, as on Windows, macOS and Jetson, and in CPU-only builds.",
        "Use the gloo backend, or a CUDA build of PyTorch for Linux.",
    ),
)


@RULES.on(
    r"Watchdog caught collective operation timeout(?:: WorkNCCL\(SeqNum=(?P<first>[0-9])\b)?",
    r"WorkNCCL\((?:SeqNum=(?P<first>[0-9])\b)?[^\n]{0,200}milliseconds before timing out",
    "ProcessGroupNCCL's watchdog got stuck",
    "NCCL timeout in",
    r"Timed out waiting [0-9]+ms for (?:recv|send) operation",
    role="aftermath",
)
def _timeout(hit: Hit, _facts: TextFacts) -> list[Cause]:
    interface = _INTERFACE.rated("possible")
    if hit["first"]:  # nothing has been exchanged yet
        return first_of(_PEER_TO_PEER, _OUT_OF_STEP, interface)
    return first_of(_OUT_OF_STEP, _RANK_DIED, _PEER_TO_PEER)


RULES.add(
    [
        rf"{before}.{{0,380}}{after}"
        for word in (r"\bhangs?\b", r"\bstuck\b")
        for before, after in ((word, "via P2P/"), ("via P2P/", word))
    ],
    _PEER_TO_PEER,
    _OUT_OF_STEP,
    role="aftermath",
)
RULES.add(
    [r"ncclSystemError", "unhandled system error"],
    possible(
        SHARED_MEMORY.code, SHARED_MEMORY.message, SHARED_MEMORY.fix, f"`df -h /dev/shm` shows it small. {_DEBUG}"
    ),
    _INTERFACE.rated("possible"),
    LOCKED_MEMORY.rated("possible"),
    role="aftermath",
)
RULES.add(
    [r"ncclUnhandledCudaError", r"NCCL WARN Cuda failure", "unhandled cuda error"],
    possible("out-of-memory", "The GPU has no memory left for NCCL's buffers.", "Lower the batch size.", _DEBUG),
    possible(
        "driver-older-major",
        "The NCCL that is loaded was built for a newer CUDA than the driver supports.",
        "Update the driver, or reinstall the nvidia-nccl wheel of the framework's own CUDA version.",
        "With NCCL_DEBUG=INFO, the CUDA major in `NCCL version` is above the one that `nvidia-smi` shows.",
    ),
    _PEER_TO_PEER.rated("possible", "It works with NCCL_P2P_DISABLE=1."),
    role="aftermath",
    follows_from=HARDWARE,
)
RULES.add(
    [
        r"ncclRemoteError",
        "remote process exited or there was a network error",
        r"Connection closed by (?:remote )?peer",
        r"(?:NCCL|c10d|gloo|TCPStore)[^\n]{0,200}Connection reset by peer",
    ],
    _RANK_DIED,
    _INTERFACE.rated("possible"),
    role="aftermath",
    near=_JOB,
)
RULES.add(
    [_COMPLETION + _PROTECTION],
    likely(
        _PEER_TO_PEER.code,
        "The network adapter cannot reach the GPU's memory (GPUDirect RDMA), as happens with ACS or the IOMMU on.",
        "Turn ACS off in the BIOS, and boot with iommu=pt or none. To do without: export NCCL_NET_GDR_LEVEL=0",
        "It works with NCCL_NET_GDR_LEVEL=0, and `sudo lspci -vvv | grep ACSCtl` shows `SrcValid+`.",
    ),
    _INFINIBAND.rated("possible"),
    role="failure",
)
RULES.add(
    [r"Verification error @ element [0-9]+: val = "], _PEER_TO_PEER.rated("likely", "It passes with the IOMMU off.")
)
RULES.add(
    [
        r"Could not find real path of /sys/",
        r"Attribute \w+ of node \w+ not found",
        r"nvmlDeviceGet\w+\(\) failed: Not (?:Found|Supported)",
        r"graph/(?:xml|topo|paths|search)\.(?:cc|h):[0-9]+ (?:\(\w+\) )?NCCL WARN",
    ],
    likely(
        "nccl-failed",
        "NCCL cannot read the machine's topology from /sys or NVML, as in some containers, virtual machines and WSL.",
        "Upgrade NCCL. Mount the real /sys in the container, or give the provider's file in NCCL_TOPO_FILE.",
        "It works on the host, or with a later NCCL.",
    ),
    follows_from=f"{HARDWARE} mig-mode",
)
RULES.add(
    [r"ncclInvalidUsage", r"NCCL error[^\n]{0,200}invalid usage"],
    possible(
        "wrong-device-index",
        "Two ranks use the same GPU, which NCCL does not allow.",
        "Start no more ranks on a node than it has GPUs, and call torch.cuda.set_device(local_rank) in each.",
        _DEBUG,
    ),
    _INTERFACE.rated("possible"),
    role="aftermath",
)
RULES.add(
    [
        r"ncclInternalError",
        r"NCCL (?:error|failure)[^\n]{0,200}internal error",
        r"(?:socket|bootstrap)\.(?:h|cc|cu):[0-9]+ (?:\(\w+\) )?(?:NCCL )?WARN (?![^\n]{0,80}(?:closed|reset) by)",
    ],
    _INTERFACE.rated("possible"),
    _RANK_DIED,
    role="aftermath",
)
RULES.add(
    [r"Mismatched NCCL version detected"],
    certain("nccl-failed", "The ranks load different releases of NCCL.", "Give every node the same environment."),
)
RULES.add(
    [r"use_libuv was requested but PyTorch was buil[dt] without libuv"],
    certain(
        "package-version-conflict",
        "The rendezvous asks for libuv, which this build of PyTorch lacks, as those for Windows do.",
        "Set the variable USE_LIBUV to 0, or add ?use_libuv=False to init_method.",
    ),
)
RULES.add(
    ["Expected to mark a variable ready only once"],
    certain(
        "program-mistake",
        "A parameter got its gradient twice in one step of DistributedDataParallel, as with re-entrant checkpointing.",
        "Checkpoint with use_reentrant=False, and turn find_unused_parameters off.",
    ),
)

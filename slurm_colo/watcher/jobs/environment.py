"""What the plugin gives to each task of a --colo job. jobdir.py describes the files."""

from pathlib import Path

from slurm_colo import client
from slurm_colo.atomic import write_whole
from slurm_colo.gpu.mps import MpsDaemon
from slurm_colo.model import Options, Role, format_size, printable
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.jobdir import NodeDir, holds
from slurm_colo.watcher.observe.processes import shm_identity

WITHOUT_MPS = "so this job takes turns on its GPU, with no thread or memory limit; tell your admin"
_PRIVATE_SHM = f"MPS cannot be reached from a private /dev/shm, {WITHOUT_MPS}"
_OF_FREE = "so a fraction of free memory, such as SGLang's, is a fraction of that"
_BIN = Path(__file__).with_name("bin")  # the plugin puts it first on PATH
_CLIENT = "slurm_colo/client"
_MODULES = [*Path(client.__file__).parent.glob("*.py")]
_CUDA_MIB, _NCCL_MIB = 1024, 512  # what they take for themselves on each GPU, with a margin


def write(job: NodeJob, options: Options, daemon: MpsDaemon | None, folder: NodeDir) -> None:
    """The plugin reads `task` and its alternative after it has become the user. No other may."""
    notices, uid = job.record.environment.notices, job.record.slurm.uid
    if daemon:
        plain = _task(job, options, None, folder, [*notices, _PRIVATE_SHM])
        job.write("task-without-mps", plain, 0o600, uid)
        job.write("shm", shm_identity("self") or "", 0o644)
    job.write("hook", str(folder.hook_socket))
    job.write("task", _task(job, options, daemon, folder, notices), 0o600, uid)


def files(job: NodeJob) -> list[str]:
    """The names that `write` puts into the job's folder."""
    if not job.record.request:
        return []
    for_mps = ["task-without-mps", "shm"] if job.record.mps.attached else []
    return ["task", "hook", *for_mps]


def share_client(folder: NodeDir) -> None:
    """With no __init__.py above it, this copy yields to a whole slurm_colo on a job's path."""
    copy = folder.python / _CLIENT
    for level in folder.python, copy.parent, copy:
        level.mkdir(exist_ok=True)
        level.chmod(0o755)
    for module in _MODULES:
        write_whole(copy / module.name, module.read_bytes(), 0o644)


def client_is_shared(folder: NodeDir) -> bool:
    return holds(folder.python / _CLIENT, [module.name for module in _MODULES])


def memory_fraction(room_mib: int, total_mib: int, gpus: int = 1) -> str:
    """The share of the GPU to give vLLM or JAX. They do not count CUDA's own memory in it."""
    usable_mib = max(room_mib - _CUDA_MIB - _NCCL_MIB * (gpus > 1), room_mib / 2)
    return f"{max(1, int(1000 * min(0.95, usable_mib / total_mib))) / 1000:g}"


def _preload(job: NodeJob, library: str, cap_mib: int | None, folder: NodeDir) -> dict[str, str]:
    variables = {"COLO_PRELOAD": library, "COLO_PRELOAD_SOCKET": str(folder.preload_socket)}
    if cap_mib:
        variables["COLO_MEM_CAP_MIB"] = str(cap_mib)
    if host_mib := job.record.swap.host_mib:
        variables["COLO_SWAP_MIB"] = str(host_mib)
        variables["NCCL_GRAPH_REGISTER"] = "0"  # or its graphs hang once their buffers have moved
    return variables


def _task(
    job: NodeJob, options: Options, daemon: MpsDaemon | None, folder: NodeDir, notices: list[str]
) -> str:
    record, given = job.record, job.record.environment
    room_mib = options.mem_mib or job.reserved_mib or job.gpu.total_mib
    variables = {
        "COLO_SOCKET": str(folder.job_socket),
        "COLO_PYTHONPATH": str(folder.python),
        "COLO_MEM_MIB": str(room_mib),
        "COLO_MEM_FRACTION": memory_fraction(room_mib, job.gpu.total_mib, len(job.uuids)),
        "COLO_GPU_UUIDS": ",".join(job.uuids),
    }
    if given.port:
        variables["COLO_PORT"] = str(given.port)
    if given.preload:
        variables |= _preload(job, given.preload, options.mem_mib or job.borrowed_mib, folder)
    if given.preload and options.role is Role.INFER and options.mem_mib:
        size = format_size(options.mem_mib)
        notices = [*notices, f"CUDA shows only this job's {size} as free, {_OF_FREE}"]
    if daemon:
        variables |= daemon.client_environment(
            given.threads_pct, options.mem_mib or job.borrowed_mib
        )
        variables["COLO_BIN"] = str(_BIN)
        variables["CUDA_MPS_CLIENT_PRIORITY"] = "1" if options.role is Role.TRAIN else "0"
    if names := given.naming.names(record.gpus, record.mps.served if daemon else None):
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    if given.pci_order:
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    lines = [f"{name}={value}" for name, value in variables.items()]
    lines += [f"gpu {n} {uuid}" for n, uuid in zip(record.numbers, job.uuids, strict=True)]
    lines += [f">{printable(notice)}" for notice in notices]
    return "".join(f"{line}\n" for line in lines)

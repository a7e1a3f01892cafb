"""Work out this process's place in the job from what its launcher left in the environment."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from itw.cluster import elastic
from itw.errors import LaunchError

LOOPBACK = "127.0.0.1"
# Below Linux's ephemeral range, so that no outgoing connection can hold the port.
_FIRST_PORT, _PORTS = 15000, 14009
FIRST_SPECIAL_STEP = 0xFFFFFFF0

Environment = Mapping[str, str]


@dataclass(frozen=True)
class Launch:
    """What the launcher says. `None` means that it does not say."""

    launcher: str = "python"
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = 0
    local_world_size: int | None = 1
    address: str | None = None
    port: int | None = None
    notice: str | None = None

    @property
    def one_node(self) -> bool:
        return self.local_world_size == self.world_size


def detect(env: Environment = os.environ) -> Launch:
    """Recognise the launcher. The innermost one wins, as workers inherit the outer ones' too."""
    launch = _torch(env) or _horovodrun(env) or _mpirun(env) or _srun(env) or _plain(env)
    if not 0 <= launch.rank < launch.world_size:
        raise LaunchError(
            f"{launch.launcher} says this is worker {launch.rank} of {launch.world_size}. "
            "Unset stale RANK and WORLD_SIZE variables, or correct them."
        )
    address = env.get("MASTER_ADDR") or (LOOPBACK if launch.one_node else launch.address)
    return replace(launch, address=address, port=_number(env, "MASTER_PORT") or launch.port)


def job_identity(env: Environment = os.environ) -> str:
    """A name for the batch job or elastic launch that stays the same when it is restarted."""
    if "SLURM_JOB_ID" in env:
        return f"slurm {env.get('SLURM_CLUSTER_NAME', '')} {env['SLURM_JOB_ID']}"
    name = elastic.launch_name() or env.get("TORCHELASTIC_RUN_ID")
    return "" if name is None else f"elastic {name}"


def first_host(nodes: str) -> str:
    """The first name in a Slurm node list such as `gpu-a[007-009,12],b3`."""
    first = re.match(r"(?:[^,\[]|\[[^\]]*\])*", nodes.strip())
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", first[0] if first else nodes)


def _torch(env: Environment) -> Launch | None:
    rank, size = _number(env, "RANK"), _number(env, "WORLD_SIZE")
    if rank is None or size is None:
        return None
    if "ACCELERATE_MIXED_PRECISION" in env:
        name = "accelerate"
    elif "TORCHELASTIC_RUN_ID" in env:
        name = "torchrun"
    else:
        name = "deepspeed" if "CROSS_RANK" in env else "environment"
    local_size = _number(env, "LOCAL_WORLD_SIZE") or _number(env, "LOCAL_SIZE")
    return Launch(name, rank, size, _number(env, "LOCAL_RANK"), 1 if size == 1 else local_size)


def _horovodrun(env: Environment) -> Launch | None:
    names = [f"HOROVOD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    address = env.get("HOROVOD_GLOO_RENDEZVOUS_ADDR")
    return _from(env, "horovodrun", names, address, env.get("HOROVOD_GLOO_RENDEZVOUS_PORT", ""))


def _mpirun(env: Environment) -> Launch | None:
    address: str | None
    if "SLURM_JOB_NODELIST" in env:
        address = first_host(env["SLURM_JOB_NODELIST"])
    else:
        home = re.search(r"tcp://([\d.]+)", env.get("OMPI_MCA_orte_hnp_uri", ""))
        address = home[1] if home else None
    names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", "")
    if launch := _from(env, "mpirun", names, address, job):
        return launch
    # MPICH and Intel MPI name no job, but the workers of one node share a parent.
    names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
    one_node = env.get("PMI_SIZE") == env.get("MPI_LOCALNRANKS")
    job = str(os.getppid()) if one_node else env.get("SLURM_JOB_ID", "")
    return _from(env, "mpirun", names, address, job)


def _from(
    env: Environment, launcher: str, names: list[str], address: str | None, job: str
) -> Launch | None:
    rank, size, local_rank, local_size = (_number(env, name) for name in names)
    if rank is None or size is None or local_rank is None:
        return None
    port = _FIRST_PORT + zlib.crc32(job.encode()) % _PORTS
    return Launch(launcher, rank, size, local_rank, local_size, address, port)


def _srun(env: Environment) -> Launch | None:
    rank, size = _number(env, "SLURM_PROCID"), _number(env, "SLURM_STEP_NUM_TASKS")
    step = _number(env, "SLURM_STEP_ID") or 0
    # In an interactive shell only one task exists, whatever the allocation says.
    interactive = not 0 <= step < FIRST_SPECIAL_STEP or "SLURM_PTY_PORT" in env
    if rank is None or size is None or interactive:
        return None
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
    port = _FIRST_PORT + ((_number(env, "SLURM_JOB_ID") or 0) * 101 + step) % _PORTS
    local_size = size if _number(env, "SLURM_STEP_NUM_NODES") == 1 else None
    local_rank = _number(env, "SLURM_LOCALID")
    return Launch("srun", rank, size, local_rank, local_size, nodes and first_host(nodes), port)


def _plain(env: Environment) -> Launch:
    tasks = _number(env, "SLURM_NTASKS") or 1
    if tasks > 1:
        return Launch(
            notice=f"Slurm granted {tasks} tasks, but this process was not started by srun, so "
            "it runs on 1 worker. Use `srun python ...` to train on all of them."
        )
    if "ACCELERATE_USE_CPU" in env and "MASTER_ADDR" in env:
        return Launch(
            notice="`accelerate launch` started only one process, so this runs on 1 worker. "
            "Add --multi_gpu (which also starts CPU workers), or use torchrun."
        )
    return Launch()


def _number(env: Environment, name: str) -> int | None:
    try:
        return int(env[name]) if env.get(name) else None
    except ValueError:
        raise LaunchError(f"{name} is {env[name]!r}, but must be a whole number.") from None

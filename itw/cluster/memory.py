"""How much memory a worker has used, and how much more it can get."""

import contextlib
import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
_FAILED_ALLOCATION = re.compile("can't allocate memory|out of memory|ALLOC_FAILED|bad_alloc")


def peak_bytes(device: torch.device) -> int:
    """The most that this process has had: allocated on a GPU, resident on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":
        # There, getrusage would start from the peak of the process that launched this one.
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def used_bytes(device: torch.device) -> int:
    """The same, at this moment."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return int(psutil.Process().memory_info().rss)


def free_bytes(device: torch.device, neighbours: int) -> int:
    """What this worker can still allocate. The `neighbours` on a node share its main memory."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + torch.cuda.memory_reserved(device), allowed) - used_bytes(device)
    return int(min([psutil.virtual_memory().available, *_room_in_cgroups()])) // neighbours


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation has failed, on any device."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_FAILED_ALLOCATION.search(str(error)))


def _room_in_cgroups() -> Iterator[int]:
    """Slurm and containers set their limits there, on this process's group or one above it."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if files := _CGROUP_FILES.get(controllers):
            for group in (Path(path), *Path(path).parents):
                folder = CGROUPS / controllers / group.relative_to("/")
                with contextlib.suppress(OSError, ValueError, KeyError):  # Or it has no limit.
                    limit, used = (int((folder / name).read_text()) for name in files[:2])
                    stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield limit - used + int(stat[files[2]])  # The kernel can drop cached files.

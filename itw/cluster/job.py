"""This process's membership of the job. It is made once, reused, and closed at exit.

docs/process.md lists what that changes in the process, and what outlives a run.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from itw.cluster import cores, outputs, rendezvous, workers
from itw.cluster.devices import choose_device
from itw.cluster.launcher import LOOPBACK, Launch, detect
from itw.cluster.lockstep import Lockstep
from itw.cluster.mesh import Group
from itw.cluster.watchdog import Watchdog
from itw.errors import LaunchError
from itw.messages import notice

# The watchdog detects stalls, and can say whose fault one is; torch's own timeout cannot.
_NEVER = timedelta(days=20)
_joins = itertools.count()
_current: Job | None = None


class Job:
    """The workers, their process groups and their watchdog."""

    def __init__(self, requested_device: str | None) -> None:
        self.launch = launch = detect()
        self._owns_group = not dist.is_initialized()
        self.rank, self.world_size = _place(launch)
        store = self._open_store()
        address = LOOPBACK if self.world_size == 1 else launch.address
        me = rendezvous.Member.this_one(address)
        self._meeting, self.members = rendezvous.meet(store, self.rank, self.world_size, me)
        neighbours = [rank for rank, other in enumerate(self.members) if other.host == me.host]
        self.local_world_size = len(neighbours)
        self.local_rank = neighbours.index(self.rank)
        if launch.world_size > 1 and launch.local_rank is not None:
            self.local_rank = launch.local_rank
        self.address = rendezvous.job_address(self.members, self.rank)
        self.interface = os.environ.get("GLOO_SOCKET_IFNAME") or rendezvous.interface_of(
            self.address
        )
        self.store = self._meeting
        if launch.world_size > 1 and workers.started_here(launch):
            # These workers save when their launcher is killed, and its store goes with it.
            self.store = rendezvous.move_to_main(self._meeting, self.rank, LOOPBACK)

        self.engine_calls = 0
        self._counting = threading.Lock()
        self._held_count: int | None = None
        self._world: Any = None
        self._begun: dict[int, int] = {}
        self._subgroups: dict[tuple[Any, str | None], Any] = {}
        self._keys = itertools.count()
        self._arrivals = 0
        self.watchdog = Watchdog(
            self.rank, [other.host for other in self.members], self._calls, self._subgroup_calls
        )
        if self.world_size > 1:
            self.watchdog.connect(self._meeting, self.address)
        if launch.notice:
            notice(launch.notice)

        self.lockstep = Lockstep(self.watchdog, self.rank, lambda: self.new_group("gloo"))
        self.control: Any = None
        if self.world_size > 1:
            with self.watchdog.reporting():
                self.start_group(self.device(requested_device))
                self.control = self.new_group("gloo")

        self._users = 0
        self._default_threads = torch.get_num_threads()
        # Already now, since a script may prepare its data between joining and training.
        self._changes: contextlib.ExitStack | None = self._change_process()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Held by each strategy from `init` to `clean_up`. The last one gives the process back."""
        self._changes = changes = self._changes or self._change_process()
        self._users += 1
        try:
            with environment({"GLOO_SOCKET_IFNAME": self.interface}), outputs.errors_ignored():
                yield
        finally:
            self._users -= 1
            if not self._users:
                self._changes = None
                changes.close()

    def device(self, requested: str | None) -> torch.device:
        device = choose_device(self.local_rank, torch.cuda.device_count(), requested)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return device

    def start_group(self, device: torch.device) -> None:
        """Make sure that torch's default process group exists and can serve `device`."""
        if "FSDP_CPU_RAM_EFFICIENT_LOADING" in os.environ:
            # `accelerate launch` sets it. With a group, transformers would then leave the models
            # of all but a node's first worker unloaded, also after the run: the group stays.
            os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
        if not dist.is_initialized():
            if device.type == "cuda":
                self._refuse_shared_gpus(device)
            with environment({"GLOO_SOCKET_IFNAME": self.interface}):
                dist.init_process_group(
                    "nccl" if device.type == "cuda" else "gloo",
                    store=dist.PrefixStore(f"group{next(self._keys)}", self._meeting),
                    rank=self.rank,
                    world_size=self.world_size,
                    timeout=_NEVER,
                )
            self._owns_group = True
        if device.type == "cpu" and dist.get_backend() == "nccl":
            raise LaunchError(
                "This process already has an NCCL process group, which cannot train on the CPU. "
                "Use one device type per process."
            )
        if self._world is None:
            atexit.register(_leave)
        self._world = dist.group.WORLD

    def new_group(self, backend: str | None = None) -> Any:
        """Another group of all workers, on the job's network and with no timeout of its own."""
        with environment({"GLOO_SOCKET_IFNAME": self.interface}):
            return dist.new_group(backend=backend, timeout=_NEVER)

    def process_group(self, group: Group, *, on_cpu: bool = True) -> Any:
        """torch's group for one of a mesh's. The first call for each is a collective of all."""
        if group.size == self.world_size:
            return self.control if on_cpu else dist.group.WORLD
        key = group.partition, "gloo" if on_cpu or dist.get_backend() == "gloo" else None
        if key not in self._subgroups:
            with environment({"GLOO_SOCKET_IFNAME": self.interface}):
                self._subgroups[key], _ = dist.new_subgroups_by_enumeration(
                    list(map(list, group.partition)), _NEVER, key[1]
                )
        return self._subgroups[key]

    @contextlib.contextmanager
    def as_one_collective(self) -> Iterator[None]:
        """For exchanges between pairs, which torch would count differently on each worker."""
        self._held_count = self._calls() + 1
        try:
            yield
        finally:
            with self._counting:
                self.engine_calls += self._held_count - self._count_calls()
                self._held_count = None

    def everyone_arrives(self, seconds: float) -> bool:
        """Like a barrier, but returns False if some worker does not make the same call in time."""
        key = f"arrival{self._arrivals}"
        deadline = time.monotonic() + seconds
        with contextlib.suppress(dist.DistError):
            arrived = self.store.add(key, 1)
            while arrived < self.world_size and time.monotonic() < deadline:
                time.sleep(0.01)
                arrived = self.store.add(key, 0)
            # A worker that gives up takes its arrival back, so that all can meet on a later call.
            if arrived >= self.world_size or self.store.add(key, -1) + 1 >= self.world_size:
                self.store.add(key, self.world_size)
                self._arrivals += 1
                return True
        return False

    def is_current(self) -> bool:
        """False once the user has destroyed or replaced the process group."""
        if self._world is None:
            return not dist.is_initialized() and detect().world_size == 1
        return dist.is_initialized() and self._world is dist.group.WORLD

    def close(self) -> None:
        self.watchdog.close()
        if self._changes:
            self._changes.close()
        if self._world is not None and self.is_current():
            if self._owns_group:
                dist.destroy_process_group()
            else:
                own = self.control, self.lockstep.group, *self._subgroups.values()
                for group in filter(None, own):
                    dist.destroy_process_group(group)
        self._world = self.control = self.lockstep.group = None
        self._subgroups = {}

    def _change_process(self) -> contextlib.ExitStack:
        changes = contextlib.ExitStack()
        if self.world_size > 1:
            changes.enter_context(self.watchdog.reporting_uncaught())
        changes.enter_context(cores.fair_threads(self.members, self.rank, self._default_threads))
        return changes

    def _open_store(self) -> dist.Store:
        if self.world_size == 1:
            return dist.HashStore()
        if dist.is_initialized():
            store = dist.distributed_c10d._get_default_store()
        else:
            store = rendezvous.open_store(self.launch)
        return dist.PrefixStore(f"itw/{next(_joins)}", store)

    def _refuse_shared_gpus(self, device: torch.device) -> None:
        self.store.set(f"gpu/{self.rank}", str(torch.cuda.get_device_properties(device).uuid))
        cards = self.store.multi_get([f"gpu/{rank}" for rank in range(self.world_size)])
        if len(set(cards)) < len(cards):
            raise LaunchError(
                f"{len(cards)} workers share {len(set(cards))} GPUs, and NCCL needs one each. "
                "Start fewer workers, or hide the GPUs with CUDA_VISIBLE_DEVICES=''."
            )

    def _calls(self) -> int:
        """Collectives begun so far. A worker that waits for another has begun more than it."""
        with self._counting:  # The watchdog's thread asks too.
            counted = self._count_calls()
            return self._held_count or counted

    def _count_calls(self) -> int:
        groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
        for group in groups:
            if group.size() == self.world_size > 1:
                # Kept by id, so that the total does not fall when a group is destroyed.
                with contextlib.suppress(RuntimeError):
                    self._begun[id(group)] = group._get_sequence_number_for_group()
        return self.engine_calls + sum(self._begun.values())

    def _subgroup_calls(self) -> dict[str, int]:
        """The same in each group of a mesh, under a name that its members share."""
        begun = {}
        for group in list(self._subgroups.values()):
            with contextlib.suppress(RuntimeError):
                begun[group.group_name] = group._get_sequence_number_for_group()
        return begun


def join(requested_device: str | None = None) -> Job:
    """The job that this process belongs to, joining it on first use."""
    global _current
    if _current is not None and not _current.is_current():
        _leave()
    if _current is None:
        _current = Job(requested_device)
    return _current


def _leave() -> None:
    global _current
    if _current is not None:
        job, _current = _current, None
        job.close()


def _place(launch: Launch) -> tuple[int, int]:
    if not dist.is_initialized():
        return launch.rank, launch.world_size
    if launch.world_size not in (1, dist.get_world_size()):
        raise LaunchError(
            f"{launch.launcher} started {launch.world_size} workers, but the existing process "
            f"group has {dist.get_world_size()}. Let itw create the group, or correct its size."
        )
    return dist.get_rank(), dist.get_world_size()


@contextlib.contextmanager
def environment(values: Mapping[str, object]) -> Iterator[None]:
    """Set environment variables for a while. `None` unsets one."""

    before = {name: os.environ.get(name) for name in values}
    _assign(values)
    try:
        yield
    finally:
        _assign(before)


def _assign(values: Mapping[str, object]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = str(value)

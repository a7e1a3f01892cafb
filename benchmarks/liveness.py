"""What watching the workers costs worker 0, and how soon a fault ends a large job.

Every worker is a real watchdog on the loopback interface. Worker 0 has a process to itself, and the
others share a few, where counters stand in for training. The cost is the CPU time of worker 0's
process, in which only the coordinator and the watchdog run. It includes the kernel's part.
"""

import argparse
import contextlib
import faulthandler
import multiprocessing
import os
import resource
import sys
import time
from functools import partial
from typing import Any

import torch.distributed as dist

from itw.cluster import activity
from itw.cluster.watchdog import Watchdog

FORK = multiprocessing.get_context("fork")
PER_PROCESS = 128
TIMEOUT = 600.0
SETTLING = 3.0


def simulate(ranks: range, workers: int, seconds: float, port: Any, shared: Any) -> None:
    """Run these workers until the last one of the job raises, and the watchdogs end them."""
    if ranks[0] == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        port.value = store.port
    else:
        while not port.value:
            time.sleep(0.05)
        store = dist.TCPStore("127.0.0.1", port.value)
        # These two serve a whole process, and would be slow in one that holds many workers.
        faulthandler.dump_traceback_later = lambda *_, **__: None
        activity.main_frame = lambda: None
        sys.setswitchinterval(1)  # Or each thread that waits for the interpreter wakes every 5 ms.
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stderr.fileno())

    def calls(rank: int) -> int:
        """Twenty collectives a second. After the fault, the others wait in one more."""
        fault = shared["fault"].value
        return int(20 * fault) + (rank < workers - 1) if fault else int(20 * time.monotonic())

    hosts = [f"node{rank // 8}" for rank in range(workers)]
    watchdogs = [Watchdog(rank, hosts, partial(calls, rank), dict) for rank in ranks]
    with contextlib.ExitStack() as stack:
        for watchdog in watchdogs:
            watchdog.connect(store, "127.0.0.1")
            stack.enter_context(watchdog.watching(TIMEOUT, strict=True))
        shared["started"].wait()
        if ranks[0] == 0:
            time.sleep(SETTLING)
            before = time.process_time()
            time.sleep(seconds)
            shared["share"].value = (time.process_time() - before) / seconds
        elif ranks[-1] == workers - 1:
            while not shared["share"].value:
                time.sleep(0.1)
            shared["fault"].value = time.monotonic()
            watchdogs[-1].fail(ValueError("simulated"))
        time.sleep(TIMEOUT)


def measure(workers: int, seconds: float) -> tuple[float, float]:
    """Worker 0's share of a core, and the seconds from one worker's error until all have exited."""
    port = FORK.RawValue("i")
    shared: dict[str, Any] = {name: FORK.RawValue("d") for name in ("share", "fault")}
    others = range(1, workers)
    groups = [
        range(1),
        *(others[at : at + PER_PROCESS] for at in range(0, len(others), PER_PROCESS)),
    ]
    shared["started"] = FORK.Barrier(len(groups))
    processes = [
        FORK.Process(target=simulate, args=(ranks, workers, seconds, port, shared), daemon=True)
        for ranks in groups
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + seconds + 120
    for process in processes:
        process.join(deadline - time.monotonic())
    if not shared["fault"].value or any(process.is_alive() for process in processes):
        sys.exit(f"The job of {workers} workers did not end as planned.")
    return shared["share"].value, time.monotonic() - shared["fault"].value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 128, 1024])
    parser.add_argument("--seconds", type=float, default=30)
    arguments = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    print("| Workers | Share of a core on worker 0 | From an error to the last exit |")
    print("|---|---|---|", flush=True)
    for workers in arguments.workers:
        share, ending = measure(workers, arguments.seconds)
        print(f"| {workers:,} | {share:.2%} | {ending:.1f} s |", flush=True)


if __name__ == "__main__":
    main()

"""Run trials on this machine.

Each of the `parallel` slots is a process, `python -m itw.tools.sweep.local`, that launches one run
after another. It forks their workers, so that no trial but its first waits for torch's import.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue

from itw.cluster.fork_server import ForkServer
from itw.cluster.workers import cpu_count, run_workers
from itw.errors import LaunchError
from itw.tools.sweep.runs import FOLDER, WORKER, Ending, Run

_STOPS = {128 + number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}


class LocalRunner:
    def __init__(self, workers: int | None, parallel: int) -> None:
        import torch

        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        count = torch.cuda.device_count()
        self._gpus = visible[:count] if any(visible) else list(map(str, range(count)))
        self.workers, self._parallel = workers or max(1, count // parallel), parallel
        self._slots: dict[int, tuple[subprocess.Popen[bytes], Connection]] = {}
        self._busy: dict[Run, int] = {}

    def environment(self, slot: int) -> dict[str, str]:
        """A slot's share of the CPUs and GPUs. Too few GPUs are dealt out again from the first."""
        threads = max(1, cpu_count() // (self.workers * self._parallel))
        env = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads)}
        if gpus := self._gpus:
            places = range(slot * self.workers, (slot + 1) * self.workers)
            own = dict.fromkeys(gpus[place % len(gpus)] for place in places)
            env["CUDA_VISIBLE_DEVICES"] = ",".join(own)
        return env

    def start(self, run: Run) -> None:
        slot = min({*range(self._parallel)} - {*self._busy.values()})
        if slot not in self._slots:
            line, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-m", __name__, str(theirs.fileno()), str(self.workers)],
                    env=os.environ | self.environment(slot),
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            self._slots[slot] = process, line
        with contextlib.suppress(OSError):  # `poll` finds that it has ended.
            self._slots[slot][1].send(str(run.folder))
        self._busy[run] = slot

    def adopt(self, run: Run) -> bool:
        return False

    def poll(self, run: Run) -> Ending | None:
        slot = self._busy[run]
        process, line = self._slots[slot]
        if not line.poll():
            return None
        del self._busy[run]
        try:
            return Ending(*line.recv())
        except (EOFError, OSError):
            del self._slots[slot]
            line.close()
            return Ending(f"Its launcher ended with code {process.wait()}", was_stopped=True)

    def stop(self, number: int) -> bool:
        for slot in self._busy.values():
            self._slots[slot][0].send_signal(signal.SIGTERM)
        return True

    def close(self) -> None:
        """Workers that still run are killed, as by a second Ctrl-C."""
        for _ in range(2 * bool(self._busy)):
            for slot in self._busy.values():
                self._slots[slot][0].send_signal(signal.SIGINT)
            time.sleep(0.25)
        for _, line in self._slots.values():
            line.close()
        for process, _ in self._slots.values():
            process.wait()


def _serve(line: Connection, workers: int) -> None:
    folders: SimpleQueue[str] = SimpleQueue()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                folders.put(line.recv())
        os.kill(os.getpid(), signal.SIGTERM)  # The search is over or was killed.
        folders.put("")

    for stop in (signal.SIGINT, signal.SIGTERM):  # During a run, they go to its workers instead.
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    threading.Thread(target=listen, daemon=True).start()
    with contextlib.closing(ForkServer()) as server, contextlib.suppress(OSError, LaunchError):
        for folder in iter(folders.get, ""):
            outcome = run_workers(["-m", WORKER], workers, env={FOLDER: folder}, server=server)
            was_stopped = bool(outcome.signalled) or outcome.code in _STOPS
            line.send((outcome.describe() if outcome.code else "", was_stopped))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))

"""Run trials under Slurm: each as a job of its own, or as a step of the current allocation."""

import os
import signal
import subprocess
import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from itw.cluster.launcher import FIRST_SPECIAL_STEP
from itw.errors import ConfigurationError, LaunchError, unknown_name
from itw.messages import notice
from itw.tools.submit import render, render_step, submit_script
from itw.tools.sweep.runs import WORKER, Ending, Run

_FAULTS = {"COMPLETED", "FAILED", "OUT_OF_MEMORY"}
_ENDED = {*_FAULTS, "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE"}
_SILENT_SECONDS = 600
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")


@dataclass
class Options:
    """Those of `itw submit`."""

    nodes: int | None = None
    gpus_per_node: int = 0
    site: str | Path | None = None
    time: str | None = None
    partition: str | None = None
    account: str | None = None
    name: str | None = None
    sbatch: Sequence[str] = ()
    min_nodes: int | None = None
    max_restarts: int | None = None

    @property
    def site_file(self) -> Path | None:
        return Path(self.site) if self.site else None

    @property
    def means_steps(self) -> bool:
        """Inside an allocation, unless an option is given that only a job can have."""
        of_jobs = (self.time, self.partition, self.account, self.name, self.sbatch or None)
        asks_for_jobs = any(x is not None for x in (*of_jobs, self.min_nodes, self.max_restarts))
        return "SLURM_JOB_ID" in os.environ and not asks_for_jobs

    def layout(self, workers: int | None) -> tuple[int, int]:
        """A trial's nodes, and its workers on each."""
        gpus = self.gpus_per_node
        if (self.nodes is not None and self.nodes < 1) or gpus < 0:
            raise ConfigurationError("--nodes must be 1 or more, and --gpus-per-node 0 or more.")
        nodes = self.nodes or (-(-workers // gpus) if workers and gpus else 1)
        workers = workers or nodes * (gpus or 1)
        if workers % nodes or (gpus and workers // nodes > gpus):
            each = f" of {gpus} GPUs" * bool(gpus)
            raise ConfigurationError(
                f"{workers} workers do not spread evenly over {nodes} node(s){each}. Change -n or "
                "--nodes."
            )
        return nodes, workers // nodes


class JobRunner:
    """A run's job is known by its name, so a later command finds it and waits for it."""

    def __init__(self, options: Options, workers: int | None) -> None:
        self._options = options
        self._nodes, self._per_node = options.layout(workers)
        self.workers = self._nodes * self._per_node
        self._jobs: dict[Run, str] = {}
        self._queue: dict[str, tuple[str, str]] = {}
        self._changed = self._answered = time.monotonic()
        self._asked = -float("inf")

    def script(self, run: Run) -> str:
        options, per_node = self._options, self._per_node
        named = {"partition": options.partition, "account": options.account}
        named["ntasks-per-node"] = None if options.gpus_per_node else str(per_node)
        return render(
            ["python", "-m", WORKER, str(run.folder)],
            nodes=self._nodes,
            gpus_per_node=per_node if options.gpus_per_node else 0,
            time=options.time,
            options=[
                *(f"--{key}={value}" for key, value in named.items() if value),
                *options.sbatch,
                f"--job-name={options.name or 'itw-sweep'}-{_mark(run)}",
                f"--output={str(run.log).replace('%', '%%')}",
            ],
            name=options.name or "itw-sweep",
            site=options.site_file,
            min_nodes=options.min_nodes,
            max_restarts=options.max_restarts,
        )

    def start(self, run: Run) -> None:
        script = self.script(run)
        (run.folder / "job.sh").write_text(script)
        # Or a search that is itself a job would pass its own size on.
        env = {k: v for k, v in os.environ.items() if k[:6] != "SLURM_" or k in _KEPT_VARIABLES}
        job = self._jobs[run] = str(submit_script(script, env))
        self._queue[job], self._changed = ("PENDING", ""), time.monotonic()

    def adopt(self, run: Run) -> bool:
        while not self._refresh():
            time.sleep(1)
        for job, (state, name) in self._queue.items():
            if name.endswith(f"-{_mark(run)}") and state not in _ENDED:
                self._jobs[run] = job
                notice(f"Slurm job {job} is still working on {run.folder}, so it is waited for.")
        return run in self._jobs

    def poll(self, run: Run) -> Ending | None:
        self._refresh()
        job = self._jobs[run]
        state = self._queue.get(job, ("", ""))[0]  # Slurm forgets a job minutes after its end.
        if state and state not in _ENDED:
            return None
        del self._jobs[run]
        self._changed = time.monotonic()
        was_stopped = state not in _FAULTS if state else not run.first_error
        return Ending(f"Slurm job {job} ended{f' as {state}' if state else ''}", was_stopped)

    def stop(self, number: int) -> bool:
        """Only Ctrl-C cancels the jobs. They outlive a closed terminal."""
        if number == signal.SIGINT and self._jobs:
            subprocess.run(["scancel", *self._jobs.values()], check=False)
            self._changed = time.monotonic()
        elif self._jobs:
            notice(f"Slurm job(s) {', '.join(self._jobs.values())} go on.")
        return number == signal.SIGINT

    def close(self) -> None:
        """Jobs that are left go on, for the next command to take up."""

    def _refresh(self) -> bool:
        """Ask once for all jobs, less often as time passes. Says if the last try was answered."""
        now = time.monotonic()
        if now - self._asked < min(30, 0.5 + (now - self._changed) / 20):
            return self._answered >= self._asked
        self._asked = now
        env = {name: value for name, value in os.environ.items() if name[:7] != "SQUEUE_"}
        words = ["squeue", "--me", "--all", "--noheader", "--states=all", "--format=%A %T %j"]
        try:
            asked = subprocess.run(words, capture_output=True, text=True, errors="replace", env=env)
        except FileNotFoundError:
            raise LaunchError(
                "squeue is not on PATH. Run this on the cluster's login node."
            ) from None
        if asked.returncode:
            if now - self._answered > _SILENT_SECONDS:
                raise LaunchError(f"squeue does not answer: {asked.stderr.strip()}")
            return False
        rows = (line.split(" ", 2) for line in asked.stdout.splitlines())
        self._queue = {row[0]: (row[1], row[2]) for row in rows if len(row) == 3}
        self._answered = now
        return True


class StepRunner:
    def __init__(self, options: Options, workers: int | None, parallel: int) -> None:
        self._options, granted = options, int(os.environ.get("SLURM_JOB_NUM_NODES") or 1)
        self._nodes, self._per_node = options.layout(workers)
        step = os.environ.get("SLURM_STEP_ID", "")
        if step.isdecimal() and int(step) < FIRST_SPECIAL_STEP:
            raise LaunchError(
                "This command runs in a step of srun's, whose resources the trials would wait for. "
                "Start it from a batch script or salloc, or add --time to make them jobs."
            )
        if self._nodes > granted:
            raise ConfigurationError(
                f"A trial needs {self._nodes} nodes, but this allocation has {granted}. Ask for "
                "fewer, or add --time to submit each trial as a job."
            )
        self.workers, self._sharing = (
            self._nodes * self._per_node,
            -(-parallel * self._nodes // granted),
        )
        self._steps: dict[Run, subprocess.Popen[bytes]] = {}
        self._is_stopping = False

    def script(self, run: Run) -> str:
        return render_step(
            ["python", "-m", WORKER, str(run.folder)],
            nodes=self._nodes,
            workers_per_node=self._per_node,
            gpus_per_node=self._per_node if self._options.gpus_per_node else 0,
            steps_per_node=self._sharing,
            site=self._options.site_file,
        )

    def start(self, run: Run) -> None:
        (file := run.folder / "job.sh").write_text(self.script(run))
        with run.log.open("ab") as log:
            self._steps[run] = subprocess.Popen(
                ["bash", str(file)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def adopt(self, run: Run) -> bool:
        return False

    def poll(self, run: Run) -> Ending | None:
        if (code := self._steps[run].poll()) is None:
            if self._is_stopping:
                # srun answers SIGTERM with SIGKILL. Repeated, since a trainer may not listen yet.
                self._steps[run].send_signal(signal.SIGUSR1)
            return None
        del self._steps[run]
        was_stopped = code < 0 or code == 128 + signal.SIGTERM
        return Ending(f"Its Slurm step ended with code {code}" * bool(code), was_stopped)

    def stop(self, number: int) -> bool:
        self._is_stopping = True
        return True

    def close(self) -> None:
        for step in self._steps.values():
            step.terminate()
            step.wait()


def runner_for(
    given: Mapping[str, Any], workers: int | None, parallel: int
) -> JobRunner | StepRunner:
    names = [each.name for each in fields(Options)]
    for name in given.keys() - names:
        raise unknown_name("Slurm option", name, names)
    options = Options(**given)
    steps = options.means_steps
    runner = StepRunner(options, workers, parallel) if steps else JobRunner(options, workers)
    runner.script(Run(Path("trial")))  # A wrong option should fail before anything is written.
    return runner


def requeue() -> None:
    """The allocation's time is nearly up. Its script will run again, and continue the search."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    job = f"{array}_{task}" if array and task else os.environ["SLURM_JOB_ID"]
    notice(f"The trials are saved. Requeueing job {job}.")
    subprocess.run(["scontrol", "requeue", job], check=False)


def _mark(run: Run) -> str:
    trial = "-".join(run.folder.parts[-1 - run.folder.name.startswith("fold") :])
    return f"{trial}-{zlib.crc32(os.fsencode(run.folder)):08x}"

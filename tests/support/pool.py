"""Real workers that stay up between tests, since a launch costs more than most checks."""

import contextlib
import os
import runpy
import select
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Listener, wait
from pathlib import Path
from unittest import mock

import cloudpickle
import pytest

from tests.support.needs import need_module
from tests.support.processes import Command, torchrun

WORKER = Path(__file__).with_name("worker.py")


class Pool:
    def __init__(self, workers, launcher=None, env=None):
        self.workers, self._env = workers, env
        self._launcher = launcher or torchrun(workers)
        self._stack = None
        self.output = ""
        """What the workers printed during the last call."""

    def run(self, function, folder, timeout=120):
        """Call `function` on every worker, in `folder`, and return the results by rank."""
        if self._stack is None:
            self._start()
        start = len(self._command.output)
        try:
            for line in self._lines:
                line.send_bytes(cloudpickle.dumps((str(folder), function)))
            replies = self._replies(timeout)
        except (EOFError, OSError):
            replies = {None: (False, "A worker ended.")}
        except BaseException:
            self.close(gently=False)
            raise
        self.output = self._command.output[start:]
        failures = [f"Worker {rank}: {text}" for rank, (ok, text) in replies.items() if not ok]
        if failures:
            if len(failures) < self.workers or None in replies:
                self.close(gently=False)  # They may no longer be in step.
            pytest.fail(f"{failures[0]}\nOutput:\n{self.output[-5000:]}", pytrace=False)
        return [replies[rank][1] for rank in range(self.workers)]

    def run_script(self, script, *words, cwd, timeout=240):
        """What torchrun would do with a script, without starting the workers again."""
        argv = [str(word) for word in (script, *words)]
        self.run(lambda: _run_as_main(argv), cwd, timeout)

    def close(self, gently=True):
        if self._stack is None:
            return
        stack, self._stack = self._stack, None
        with stack:
            if gently:
                for line in self._lines:
                    line.send_bytes(b"")
                assert self._command.wait(60) == 0, self._command.output[-5000:]

    def _replies(self, timeout):
        replies, deadline = {}, time.monotonic() + timeout
        while len(replies) < self.workers:
            failed = not all(ok for ok, _ in replies.values())
            ready = wait(self._lines, 10 if failed else deadline - time.monotonic())
            if not ready:
                return replies | {None: (False, "No answer in time.")}
            for line in ready:
                replies[self._lines.index(line)] = cloudpickle.loads(line.recv_bytes())
        return replies

    def _start(self):
        with contextlib.ExitStack() as stack:
            folder = tempfile.mkdtemp(prefix="itw-pool-")
            stack.callback(shutil.rmtree, folder)
            listener = stack.enter_context(Listener(os.path.join(folder, "socket")))
            python = [] if Path(self._launcher[0]).name == "torchrun" else [sys.executable]
            words = [*self._launcher, *python, WORKER, listener.address]
            self._command = stack.enter_context(Command(*words, cwd=folder, env=self._env))
            lines, deadline = {}, time.monotonic() + 120
            while len(lines) < self.workers:
                if select.select([listener._listener._socket], [], [], 0.5)[0]:
                    line = stack.enter_context(listener.accept())
                    lines[line.recv()] = line
                elif self._command.returncode is not None or time.monotonic() > deadline:
                    pytest.fail(f"The workers did not start:\n{self._command.output}")
            self._lines = [lines[rank] for rank in range(self.workers)]
            self._stack = stack.pop_all()


def _run_as_main(argv):
    folder = Path(argv[0]).parent
    with (
        mock.patch.object(sys, "argv", argv),
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
        mock.patch.dict(os.environ),
    ):
        try:
            runpy.run_path(argv[0], run_name="__main__")
        except SystemExit as ended:
            if ended.code:
                raise
        finally:
            # The next script may have neighbours of the same names.
            for file in folder.glob("*.py"):
                if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):
                    del sys.modules[file.stem]


def zero(stage, **options):
    return {"name": "deepspeed", "zero_stage": stage, **options}


STRATEGIES = {
    "none": "none",
    "ddp": "ddp",
    "accelerate": "accelerate",
    "horovod": "horovod",
    "fsdp": "fsdp",
    "zero0": zero(0),
    "zero1": zero(1),
    "zero2": zero(2),
    "zero3": zero(3, config={"zero_optimization": {"stage3_param_persistence_threshold": 0}}),
    "zero2-offload": zero(2, offload_optimizer=True),
    "zero3-offload": zero(3, offload_optimizer=True, offload_parameters=True),
}
ENGINES = ["ddp", "accelerate", "horovod", "fsdp", "zero0", "zero1", "zero2", "zero3"]
ONE_OF_EACH_KIND = ["ddp", "horovod", "fsdp", "zero2", "zero3"]


def need_engine(label):
    package = "deepspeed" if label.startswith("zero") else label
    if package in ("accelerate", "deepspeed", "horovod"):
        need_module(package)


@dataclass
class Job:
    """A strategy on a pool. A function sent to the workers gets the strategy as its argument."""

    label: str
    pool: Pool
    folder: Path

    @property
    def workers(self):
        return self.pool.workers

    @property
    def output(self):
        return self.pool.output

    def run(self, function, timeout=120):
        strategy = STRATEGIES[self.label]
        return self.pool.run(lambda: function(strategy), self.folder, timeout)


def on(labels=ENGINES, workers=(2,)):
    """Run a test, through its `job` fixture, under these strategies and worker counts."""
    cases = [(label, n) for n in workers for label in labels if label != "none" or n == 1]
    return pytest.mark.parametrize("job", cases, indirect=True, ids=[f"{s}-{n}" for s, n in cases])


everywhere = on(STRATEGIES, (1, 2, 3))

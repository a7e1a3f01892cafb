"""Run real commands with a time limit, and leave nothing running."""

import contextlib
import os
import random
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
STARTUP = Path(__file__).with_name("startup")


def environment(**extra):
    return {
        **os.environ,
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT}{os.pathsep}{STARTUP}",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        **{name: str(value) for name, value in extra.items()},
    }


class Command:
    """A started command. Leaving the `with` block ends it and everything it started."""

    def __init__(self, *words, cwd, env=None):
        # Launchers put workers in new sessions, so descendants are known by an inherited mark.
        self._mark = uuid.uuid4().hex
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        env = environment(**(env or {}), ITW_TEST_MARK=self._mark)
        self.process = self._start([str(word) for word in words], cwd, env)

    def _start(self, words, cwd, env):
        return subprocess.Popen(
            words,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def _owns(self, process):
        return process.environ().get("ITW_TEST_MARK") == self._mark

    @property
    def output(self):
        if not self._log.closed:
            size = os.fstat(self._log.fileno()).st_size
            self._output = os.pread(self._log.fileno(), size, 0).decode(errors="replace")
        return self._output

    @property
    def returncode(self):
        return self.process.poll()

    def wait(self, timeout=240):
        try:
            return self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            pytest.fail(f"Still running after {timeout} s:\n{self.output[-6000:]}")

    def wait_for(self, text, timeout=120):
        deadline = time.monotonic() + timeout
        while True:
            ended = self.returncode is not None
            if text in self.output:
                return
            if ended or time.monotonic() > deadline:
                pytest.fail(f"{text!r} never appeared:\n{self.output[-6000:]}")
            time.sleep(0.02)

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if self._owns(process):
                    found.append(process)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.alive():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.kill()
        self.process.wait()
        self._output = self.output
        self._log.close()


def run(*words, cwd, env=None, timeout=240, check=True):
    """Run to the end; the result has `returncode` and `output` (stdout and stderr)."""
    with Command(*words, cwd=cwd, env=env) as command:
        command.wait(timeout)
    if check and command.returncode:
        pytest.fail(f"Exit {command.returncode}:\n{command.output[-8000:]}")
    return command


def run_as_typed(line, folder, **options):
    """Run a line that is written for the repository's root, but keep its output out of there."""
    if not (folder / "use_cases").exists():
        (folder / "use_cases").symlink_to(ROOT / "use_cases")
    return run(*shlex.split(line, comments=True), cwd=folder, **options)


def free_port():
    """Below the kernel's own range, so that no other connection takes it in the meantime."""
    while True:
        port = random.SystemRandom().randrange(15_000, 20_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def torchrun(workers):
    return (BIN / "torchrun", "--standalone", f"--nproc-per-node={workers}")

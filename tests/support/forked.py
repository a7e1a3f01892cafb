"""Scripts that need a process of their own, to die in, but not a fresh import of torch."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from functools import partial
from multiprocessing.connection import Client
from pathlib import Path

from tests.support.processes import Command

SERVER = Path(__file__).with_name("fork_server.py")


@contextlib.contextmanager
def fork_server():
    """Yields a function that starts a Python script, with the arguments of `Command`."""
    with tempfile.TemporaryDirectory(prefix="itw-fork-") as folder:
        address = os.path.join(folder, "socket")
        env = {"CUDA_VISIBLE_DEVICES": ""}
        with Command(sys.executable, SERVER, address, cwd=folder, env=env) as server:
            server.wait_for("ready")
            yield partial(Forked, address)


class Forked(Command):
    def __init__(self, address, *words, **options):
        self._address = address
        super().__init__(*words, **options)

    def _start(self, words, cwd, env):
        line = Client(self._address)
        line.send((words, str(cwd), env, self._log.name))
        return _Child(line)

    def _owns(self, process):
        # /proc shows the environment of the server, which has another mark.
        return os.getsid(process.pid) == self.process.pid or super()._owns(process)


class _Child:
    """What `Command` needs of a `Popen`."""

    def __init__(self, line):
        self._line, self.pid, self._code = line, line.recv(), None

    def poll(self, timeout=0):
        if self._code is None and self._line.poll(timeout):
            with self._line:
                self._code = self._line.recv()
        return self._code

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self._code

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

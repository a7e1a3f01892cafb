"""`fork_server.py SOCKET` imports torch and itw once, then forks a process for each request.

multiprocessing's own server would not do: its children skip `sys.excepthook` and `atexit`.
"""

import gc
import os
import runpy
import signal
import sys
from multiprocessing.connection import Listener

import torch._dynamo  # noqa: F401  The first optimizer would import it.

import itw.trainers.trainer  # noqa: F401


def serve(address):
    """Returns a request, and only in the process that was forked for it."""
    listener = Listener(address)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready")
    while True:
        with listener.accept() as line:
            if os.fork():
                continue
            # This one stays between the server and the script, to pass on the exit code.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            request = line.recv()
            if child := os.fork():
                line.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
                os._exit(0)
            os.setsid()
            line.send(os.getpid())
            return request


if __name__ == "__main__":
    gc.freeze()
    sys.argv, folder, env, log = serve(sys.argv[1])
    os.chdir(folder)
    os.environ.update(env)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    runpy.run_path(sys.argv[0], run_name="__main__")

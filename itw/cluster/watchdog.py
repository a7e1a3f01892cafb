"""Each worker's watchdog: sends heartbeats, and ends the process when the job cannot go on.

It has its own sockets and thread, so it works while the main thread is stuck in a collective.
"""

import contextlib
import faulthandler
import json
import os
import secrets
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from itw.cluster import failure_detector as detector
from itw.cluster.activity import Observer, main_frame
from itw.cluster.coordinator import Connection, HeartbeatCoordinator
from itw.cluster.failure_detector import Status, Verdict, lost, silence_limit
from itw.cluster.rendezvous import listen, startup_timeout
from itw.cluster.roll_call import beat_of, calm_interval
from itw.messages import write_to_stderr

_STDERR = 2
# The culprit goes first, so that a launcher which reports the first failure reports the right one.
_BYSTANDER_DELAY = 1.0
_UNWIND_LIMIT = 3.0
_EXIT_LIMIT = _UNWIND_LIMIT + 3


class Watchdog:
    def __init__(
        self,
        rank: int,
        hosts: list[str],
        calls: Callable[[], int],
        subgroup_calls: Callable[[], dict[str, int]],
    ) -> None:
        self._rank, self._hosts, self._calls = rank, hosts, calls
        self._subgroup_calls = subgroup_calls
        self._beat = beat_of(len(hosts))
        self._status, self._observer = Status(), Observer(len(hosts))
        self._timeout: float | None = None
        self.place, self.furthest = (0, 0), [0, 0, 0]
        """For `Lockstep`: what this worker reports, and `FailureDetector.furthest`."""
        self._long_tasks, self._reported = 0, 0.0
        self._error: BaseException | None = None
        self._shown = False
        self._answered = threading.Event()
        self._reporting = threading.Lock()
        self._coordinator: HeartbeatCoordinator | None = None
        self._coordinator_left_at: int | None = None
        self._main_is_excused = True
        self._is_connected = self.ending = False
        # A loader process that kept these sockets open would hide this worker's death.
        os.register_at_fork(after_in_child=self._disconnect)

    def connect(self, store: Any = None, address: str = "") -> None:
        """Start the heartbeat. A lone worker needs neither a store nor an address."""
        self._status.state, self._coordinator_left_at = "running", None
        if self._rank == 0:
            here, there = socket.socketpair()
            self._connection = Connection(here)
            connections = [Connection(there), *_admit(store, address, len(self._hosts))]
            self._coordinator = HeartbeatCoordinator(connections, self._hosts)
        else:
            host, port, token = json.loads(store.get("coordinator"))
            self._connection = Connection(socket.create_connection((host, port), startup_timeout()))
            self._connection.socket.sendall(f"{token}{self._rank:08d}".encode())
        self._is_connected = True
        self._thread = threading.Thread(target=self._run, name="itw-watchdog", daemon=True)
        self._thread.start()

    @property
    def errors(self) -> int:
        """How many errors this worker has told the others of."""
        return self._status.errors

    def tick(self) -> None:
        """Note that work is being done."""
        self._status.ticks += 1

    @contextlib.contextmanager
    def watching(self, timeout: float | None, *, strict: bool) -> Iterator[None]:
        """Inside, a stall of `timeout` seconds ends the job."""
        # A lone worker has only itself to watch, so its threads last no longer than this block.
        if temporary := timeout is not None and len(self._hosts) == 1 and not self._is_connected:
            self.connect()
        before = self._timeout, self._status.strict
        self._timeout, self._status.strict = timeout, strict
        self._report()
        try:
            yield
        finally:
            self._timeout, self._status.strict = before
            self._report()
            if temporary:
                self.close()

    @contextlib.contextmanager
    def long_task(self) -> Iterator[None]:
        """Inside, on any one worker, nobody counts as stalled."""
        self._long_tasks += 1
        self._report()
        if self._coordinator and self._timeout and len(self._hosts) > 1:
            # The task may hold the interpreter and so stop the coordinator: tell the others now.
            self._coordinator.excuse()
        try:
            yield
        finally:
            self._long_tasks -= 1
            self._report()

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Inside, `furthest` is kept up to date."""
        self._status.asking = True
        self._report()
        try:
            yield
        finally:
            self._status.asking = False

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Tell the other workers of an error raised inside."""
        try:
            yield
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            self.fail(error)
            raise

    @contextlib.contextmanager
    def reporting_uncaught(self) -> Iterator[None]:
        """Inside, tell the other workers of an error that reaches `sys.excepthook`."""

        def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
            self.fail(error)
            previous(kind, error, trace)

        previous, sys.excepthook = sys.excepthook, hook
        try:
            yield
        finally:
            if sys.excepthook is hook:
                sys.excepthook = previous

    def fail(self, error: BaseException) -> None:
        """Report an error. Returns if it is this worker's to raise, and exits if it is an echo.

        An error that every worker raises stays an ordinary exception, which may be caught.
        """
        if len(self._hosts) == 1 or error is self._error or not self._is_connected:
            return
        self._error = error
        self._answered.clear()
        summary = f"{type(error).__name__}: {error}"
        with self._reporting:
            self._status.state, self._status.error = "failed", summary[:2000].rstrip(".")
            self._status.errors += 1
        self._report()
        if not self._answered.wait(detector.FAILURE_GRACE + 3) or self.ending:
            error.add_note(f"Raised on worker {self._rank} of {len(self._hosts)}.")

    def close(self) -> None:
        if not self._is_connected:
            return
        if self.ending:
            self._exit()
        self._timeout, self._status.state = None, "left"
        self._report()
        if self._coordinator:
            self._coordinator.thread.join(2)
        with contextlib.suppress(OSError):
            self._connection.socket.shutdown(socket.SHUT_RD)
        self._thread.join(2)
        self._disconnect()

    def _report(self, *, sends: bool = True) -> None:
        if not self._is_connected:
            return
        with self._reporting:
            watched = self._status.timeout is not None
            self._status.calls, self._status.place = self._calls(), self.place
            self._status.subgroup_calls = self._subgroup_calls()
            self._status.activity = self._observer.look(self._status.calls)
            self._status.timeout = timeout = None if self._long_tasks else self._timeout
            if sends:
                self._reported = time.monotonic()
                self._connection.send(**vars(self._status))
            # Fires only if this thread cannot run again: native code is holding the interpreter.
            if timeout is not None:
                faulthandler.dump_traceback_later(timeout + 1, exit=True, file=_STDERR)
            elif watched:
                faulthandler.cancel_dump_traceback_later()

    def _run(self) -> None:
        incoming = select.poll()  # `select.select` refuses the descriptors of a large job.
        incoming.register(self._connection.socket, select.POLLIN)
        heard = looked = time.monotonic()
        while self._status.state != "left":
            if self._coordinator_left_at is not None:
                self._go_on_alone(self._coordinator_left_at)
                continue
            called = False
            # A little over a beat, so that the roll call usually comes first.
            if incoming.poll(1200 * self._beat):
                heard, called = time.monotonic(), self._read()
            now, timeout = time.monotonic(), self._status.timeout
            if timeout is None or self._main_is_excused:
                heard = now
            elif now - heard > silence_limit(timeout, self._beat) and self._rank != 0:
                self._end(lost(self._hosts, 0, detector.SILENT))
            if called or now - looked >= self._beat * 0.9:
                # Answers arrive together, which wakes worker 0 least. If it was held up and made
                # no call, it must still find that this worker is alive.
                overdue = now - self._reported > calm_interval(len(self._hosts), timeout)
                looked = now
                self._report(sends=called or overdue)

    def _read(self) -> bool:
        """Act on worker 0's messages, and say whether it asks for a heartbeat."""
        messages = self._connection.receive()
        if messages is None and self._status.state != "left":
            self._end(lost(self._hosts, 0, detector.DIED))
        for message in messages or ():
            self._main_is_excused = message.get("excused", self._main_is_excused)
            self.furthest = message.get("furthest", self.furthest)
            if "left" in message:
                self._coordinator_left_at = message["left"]
            elif message.get("verdict"):
                verdict = Verdict(**message["verdict"])
                if verdict.kind != "together":
                    self._end(verdict)
                self._status.state, self._status.error = "running", ""
                self._answered.set()
        return any("roll_call" in message for message in messages or ())

    def _go_on_alone(self, last_call: int) -> None:
        """Worker 0 has exited in good order, which is fine unless we still talk to it."""
        if self._calls() > last_call:
            self._end(lost(self._hosts, 0, detector.LEFT))
        self._answered.set()
        self._report()
        time.sleep(0.05)

    def _end(self, verdict: Verdict) -> NoReturn:
        self.ending = True
        faulthandler.cancel_dump_traceback_later()
        # Saying why can block too, if nothing reads the output.
        threading.Timer(_EXIT_LIMIT, os._exit, [1]).start()
        guilty = self._rank in verdict.culprits
        if guilty and verdict.kind == "failed":
            # Let the error unwind as usual, but do not wait on clean-up that needs the others.
            self._answered.set()
            time.sleep(_UNWIND_LIMIT)
        elif guilty and verdict.kind == "stalled":
            stack = "".join(traceback.format_stack(main_frame())).rstrip()
            write_to_stderr(f"{verdict.text}.\nStack of worker {self._rank}:\n{stack}")
        else:
            write_to_stderr(f"{verdict.text}. Stopping worker {self._rank}.")
            if verdict.kind != "lost":
                time.sleep(_BYSTANDER_DELAY)
            self._shown = True
        self._exit()

    def _exit(self) -> NoReturn:
        # Python keeps an uncaught error, which it has shown, in `sys.last_value`.
        shown = self._shown or getattr(sys, "last_value", None) is self._error
        if self._status.state == "failed" and self._error and not shown:
            self._shown = True
            traceback.print_exception(self._error)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(1)

    def _disconnect(self) -> None:
        if self._is_connected:
            self._is_connected = False
            self._connection.socket.close()
            for connection in self._coordinator.connections if self._coordinator else ():
                connection.socket.close()


def _admit(store: Any, address: str, world_size: int) -> list[Connection]:
    """Accept a connection from each other worker, then stop listening."""
    if world_size == 1:
        return []
    token = secrets.token_hex(16).encode()
    admitted: dict[int, Connection] = {}
    with listen(address, 0) as listener:
        listener.settimeout(startup_timeout())
        store.set("coordinator", json.dumps([address, listener.getsockname()[1], token.decode()]))
        while len(admitted) < world_size - 1:
            connection = Connection(listener.accept()[0])
            try:
                greeting = connection.socket.recv(len(token) + 8)
            except OSError:
                greeting = b""
            if greeting.startswith(token):
                admitted[int(greeting[len(token) :])] = connection
            else:
                connection.socket.close()
    return [admitted[rank] for rank in sorted(admitted)]

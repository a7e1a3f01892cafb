"""The thread on worker 0 that hears every watchdog's heartbeat, and announces the verdicts."""

import contextlib
import json
import os
import selectors
import socket
import threading
import time
from typing import Any

from itw.cluster.activity import ADVICE
from itw.cluster.failure_detector import FailureDetector, Status, name
from itw.cluster.roll_call import RollCall, beat_of
from itw.messages import notice

_NOTICE_AFTER = 60.0
_DEAD_LINK_MS = 300_000


class Connection:
    """JSON messages over a socket, one a line."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self._unread = b""
        self._sending = threading.Lock()
        connected.settimeout(5)
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Ends a link that is cut during a long task, when no timeout applies.
            if hasattr(socket, "TCP_USER_TIMEOUT"):
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAD_LINK_MS)

    def send(self, **message: Any) -> None:
        self.send_line(_line(message))

    def send_line(self, line: bytes) -> None:
        # A broken connection is noticed by the reading side.
        with self._sending, contextlib.suppress(OSError):
            # A socket's own methods poll first, which doubles the system calls.
            with contextlib.suppress(BlockingIOError):
                line = line[os.write(self.socket.fileno(), line) :]
            if line:
                self.socket.sendall(line)

    def receive(self) -> list[dict[str, Any]] | None:
        """The messages that have arrived whole, or None if the other end is gone.

        It does not wait for any.
        """
        try:
            data = os.read(self.socket.fileno(), 1 << 16)
        except BlockingIOError:
            return []
        except OSError:
            return None
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line.decode()) for line in lines] if data else None


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


class HeartbeatCoordinator:
    def __init__(self, connections: list[Connection], hosts: list[str]) -> None:
        self.connections, self._hosts, self._beat = connections, hosts, beat_of(len(hosts))
        self._detector = FailureDetector(hosts, time.monotonic(), self._beat)
        self._roll_call = RollCall(self._detector)
        self._gone: set[int] = set()
        self._notice_at = _NOTICE_AFTER
        self.thread = threading.Thread(target=self._serve, name="itw-coordinator", daemon=True)
        self.thread.start()

    def excuse(self) -> None:
        """Tell the workers at once, from any thread, that worker 0 may fall silent."""
        self._announce(excused=True)
        self._roll_call.excused = True

    def _serve(self) -> None:
        with selectors.DefaultSelector() as selector:
            for rank, connection in enumerate(self.connections):
                selector.register(connection.socket, selectors.EVENT_READ, rank)
            next_beat = 0.0
            while self._detector.statuses[0].state != "left":
                urgent = self._listen(selector, next_beat - time.monotonic())
                now = time.monotonic()
                if now < next_beat and not urgent:
                    continue
                news = self._roll_call.news(now)
                if now >= next_beat or "roll_call" in news:
                    next_beat = now + self._beat
                if news:
                    self._announce(**news)
                if "verdict" in news and news["verdict"]["kind"] != "together":
                    return
                self._mention_waiting(now)
        self._announce(left=self._detector.statuses[0].calls)

    def _listen(self, selector: selectors.BaseSelector, seconds: float) -> bool:
        """Pass the waiting reports to the detector, and say whether any is bad news."""
        urgent = False
        for key, _ in selector.select(seconds):
            reports = self.connections[key.data].receive()
            if reports is None:
                selector.unregister(key.fileobj)
                self._gone.add(key.data)
                self._detector.lose(key.data, time.monotonic())
            for report in reports or ():
                self._detector.hear(key.data, Status(**report), time.monotonic())
            urgent |= self._detector.statuses[key.data].is_urgent
        return urgent

    def _announce(self, **message: Any) -> None:
        line = _line(message)
        # Worker 0 hears last, because it may exit at once and take this thread along.
        for rank in reversed(range(len(self.connections))):
            if rank not in self._gone:
                self.connections[rank].send_line(line)

    def _mention_waiting(self, now: float) -> None:
        idle = self._detector.idle_for(now)
        if idle < _NOTICE_AFTER:
            self._notice_at = _NOTICE_AFTER
        if idle <= self._notice_at:
            return
        laggards = self._detector.laggards()
        running = sum(status.state == "running" for status in self._detector.statuses)
        activity = self._detector.activity(laggards)
        if len(laggards) < running or activity == "collective":
            self._notice_at *= 2
            text = f"{name(self._hosts, laggards)} has kept the others waiting for {idle:.0f} s."
            text += f" {ADVICE[activity]}." * bool(activity)
            # The stalled thread may hold a lock of `logging`, and this one must not wait for it.
            threading.Thread(target=notice, args=[text], daemon=True).start()

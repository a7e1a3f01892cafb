"""How many heartbeats a large job has, and how soon it hears of a fault, on a simulated clock."""

import os
import resource
import select
import socket
from dataclasses import replace
from unittest import mock

import pytest

from itw.cluster.coordinator import Connection
from itw.cluster.failure_detector import FailureDetector, Status
from itw.cluster.roll_call import RollCall, beat_of
from itw.cluster.watchdog import Watchdog


class Job:
    """Workers that answer each roll call with what `status(rank, now)` gives, if anything."""

    def __init__(self, workers=1024, timeout=600.0):
        self.workers, self.timeout, self.now, self.heartbeats = workers, timeout, 0.0, 0
        self.detector = FailureDetector(["node"] * workers, 0, beat_of(workers))
        self.roll_call = RollCall(self.detector)

    def working(self, calls=None):
        calls = int(self.now) if calls is None else calls
        return Status(calls=calls, timeout=self.timeout, strict=True)

    def run(self, seconds, status=None, until="verdict"):
        """The first news of the kind `until`, if there is any within so many seconds."""
        end = self.now + seconds
        while self.now < end:
            news = self.roll_call.news(self.now)
            for rank in range(self.workers) if "roll_call" in news else ():
                if report := status(rank) if status else self.working():
                    self.heartbeats += 1
                    self.detector.hear(rank, report, self.now)
            if until in news:
                return news[until]
            self.now += beat_of(self.workers)
        return None


@pytest.mark.parametrize(
    ("workers", "timeout", "interval"),
    [(8, 600, 0.25), (128, 600, 1), (1024, 600, 8), (1024, None, 8), (1024, 100, 2), (1024, 4, 1)],
)
def test_a_calm_job_has_few_heartbeats_unless_its_timeout_is_short(workers, timeout, interval):
    job = Job(workers, timeout)
    assert job.run(32) is None
    assert job.heartbeats == workers * 32 / interval


@pytest.mark.parametrize(("state", "kind"), [("failed", "failed"), ("left", "lost")])
def test_an_error_or_an_exit_does_not_wait_for_the_next_heartbeat(state, kind):
    job = Job()
    job.run(2)
    job.detector.hear(700, ended := Status(state, calls=2), job.now)
    verdict = job.run(2, lambda rank: ended if rank == 700 else job.working(3))
    assert (verdict["kind"], verdict["culprits"]) == (kind, [700])


def test_a_worker_that_asks_learns_who_has_gone_on_and_then_the_job_is_calm_again():
    job = Job()
    assert job.run(2, until="furthest") is None
    job.detector.hear(3, asking := replace(job.working(), place=(6, 0), asking=True), job.now)

    def status(rank):
        return asking if rank == 3 else replace(job.working(), place=(5, 40 + (rank == 9)))

    job.run(1, status, until="nothing")
    assert job.run(1, until="furthest") == [5, 41, 9]
    before = job.heartbeats
    job.run(8)
    assert job.heartbeats == before


def test_a_stall_is_named_at_most_one_heartbeat_late():
    job = Job(512, 200.0)
    job.run(1)
    verdict = job.run(300, lambda rank: job.working(1 if rank == 70 else 2))
    assert (verdict["kind"], verdict["culprits"]) == ("stalled", [70])
    assert 200 < job.now - 1 <= 200 + 4 + 1


def test_progress_just_before_the_timeout_is_seen():
    job = Job(512, 202.0)  # Between two calm heartbeats, at 200 and 204 s.
    assert job.run(210, lambda _: job.working(int(job.now >= 201))) is None


def test_a_silent_worker_is_named_before_the_timeout():
    job = Job(512, 200.0)
    job.run(1)
    verdict = job.run(199, lambda rank: rank != 70 and job.working())
    assert (verdict["kind"], verdict["culprits"]) == ("lost", [70])


def test_the_end_of_worker_0s_long_task_is_announced_on_the_next_beat():
    job = Job()
    job.run(2, lambda rank: job.working() if rank else Status())
    assert job.roll_call.news(job.now) == {}
    job.detector.hear(0, job.working(), job.now)
    assert job.roll_call.news(job.now) == {"excused": False}


def test_a_watchdog_answers_at_once_whatever_its_descriptor():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    here, there = socket.socketpair()
    # As on worker 0 of a large job, which has a connection from each worker to its store.
    with here, there, socket.socket(fileno=os.dup2(here.fileno(), 2000)) as high:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        watchdog, coordinator = Watchdog(1, ["node"] * 1024, lambda: 7, dict), Connection(there)
        with mock.patch.object(socket, "create_connection", return_value=high):
            watchdog.connect({"coordinator": '["node", 0, ""]'})
        try:
            assert there.recv(8) == b"00000001"
            for _ in range(3):
                coordinator.send(roll_call=True)
                select.select([there], [], [], 5)
                assert [report["calls"] for report in coordinator.receive()] == [7]
        finally:
            watchdog.close()

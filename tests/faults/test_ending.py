"""Promise 3: a worker that raises, dies or stalls ends the job, and is the one named."""

import re
import signal
import time

import pytest

import itw
from tests.faults.conftest import FAULTY
from tests.support import problems as p
from tests.support.pool import need_engine
from tests.support.processes import run, torchrun


def end_of(bare_workers, label, fault, culprit, count=2):
    """Each worker's output, once all have ended, and the seconds that took after the fault."""
    need_engine(label)
    workers = bare_workers(count, label, fault, culprit)
    codes = [worker.wait(120) for worker in workers]
    ended = time.time()
    assert not [process for worker in workers for process in worker.alive()]
    outputs = [worker.output for worker in workers]
    assert all(codes), outputs
    named = set(re.findall(r"Workers? (\d+) \(host", "".join(outputs)))
    assert named == {str(culprit)}, outputs
    for rank, output in enumerate(outputs):
        assert rank == culprit or "Traceback" not in output, output
    return outputs, ended - float(re.search(r"fault at (\S+)", outputs[culprit])[1])


@pytest.mark.parametrize(
    ("label", "fault", "culprit"),
    [
        ("ddp", "raise-data", 1),
        ("horovod", "raise-data", 1),
        ("fsdp", "raise-backward", 0),
        ("zero2", "raise-data", 1),
        ("accelerate", "raise-data", 1),
        ("ddp", "raise-loop", 1),
    ],
)
def test_a_worker_that_raises_shows_its_own_error(bare_workers, label, fault, culprit):
    outputs, seconds = end_of(bare_workers, label, fault, culprit)
    assert seconds < 10
    assert (
        "in go_wrong" in outputs[culprit] and f"Raised on worker {culprit} of 2" in outputs[culprit]
    )
    assert outputs[culprit].count("in go_wrong") == 1
    assert "failed with ValueError: this sample is bad" in outputs[1 - culprit]


@pytest.mark.parametrize(
    ("label", "fault", "culprit", "count", "said"),
    [
        ("ddp", "die-backward", 1, 3, "died"),
        ("horovod", "die-forward", 0, 2, "died"),
        ("fsdp", "exit-data", 1, 2, "exit"),
        ("tensor", "die-forward", 2, 4, "died"),
    ],
)
def test_a_worker_that_dies_is_named(bare_workers, tmp_path, label, fault, culprit, count, said):
    outputs, seconds = end_of(bare_workers, label, fault, culprit, count)
    assert seconds < 10
    assert all(said in output.lower() for rank, output in enumerate(outputs) if rank != culprit)
    survivor = itw.load_weights(tmp_path / "saved")
    updates = p.batches(p.data(60), 6)
    assert any(
        all((survivor[key] - value).abs().max() < 1e-5 for key, value in weights.items())
        for weights in (p.plain_loop(p.network(), updates[:steps])[0] for steps in (2, 3))
    )


@pytest.mark.parametrize(
    ("label", "fault", "culprit", "count"),
    [
        ("ddp", "stall-backward", 1, 3),
        ("horovod", "stall-backward", 0, 2),
        ("zero3", "stall-forward", 1, 2),
        ("fsdp", "freeze-forward", 0, 2),
        ("accelerate", "freeze-data", 1, 2),
        ("ddp", "stall-loop", 0, 2),
        ("none", "stall-data", 0, 1),
        ("ddp", "lock-forward", 0, 2),
        ("tensor", "stall-backward", 3, 4),
    ],
)
def test_a_worker_that_stalls_is_named_with_its_stack(bare_workers, label, fault, culprit, count):
    outputs, seconds = end_of(bare_workers, label, fault, culprit, count)
    assert 2 < seconds < 4 + 10
    assert "in go_wrong" in outputs[culprit]


def test_a_worker_that_raises_after_the_run_is_named_by_those_that_wait(bare_workers):
    main, failed = bare_workers(2, "ddp", "raise-afterwards", 1)
    assert main.wait(60) == failed.wait(60) == 1
    assert re.search(r"Worker 1 \(host .*\) exited while the other workers still", main.output)
    assert failed.output.count("ValueError: this sample is bad") == 1


def test_under_torchrun_the_culprits_traceback_is_what_shows(tmp_path):
    result = run(*torchrun(2), FAULTY, "ddp", "raise-data", 1, cwd=tmp_path, check=False)
    assert result.returncode and "Raised on worker 1 of 2" in result.output
    assert "Connection" not in result.output


def test_a_second_ctrl_c_stops_at_once(bare_workers):
    main, stuck = bare_workers(2, "ddp", "stall-patient-forward", 1)
    stuck.wait_for("fault at")
    stuck.process.send_signal(signal.SIGINT)
    stuck.wait_for("Press Ctrl-C again")
    time.sleep(0.5)
    stuck.process.send_signal(signal.SIGINT)
    assert stuck.wait(10) == -signal.SIGINT and main.wait(10) == 1


def test_a_worker_that_never_starts_is_named(bare_workers):
    (main,) = bare_workers(2, "ddp", "none", 0, only=[0], ITW_STARTUP_TIMEOUT=1)
    assert main.wait() and "for worker 1 of 2 to start" in main.output


def test_a_worker_that_stalls_on_its_first_sample_is_named(bare_workers):
    outputs, _ = end_of(bare_workers, "ddp", "stall-first", 1)
    assert "in go_wrong" in outputs[1]

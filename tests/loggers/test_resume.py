import json
import shutil
import signal
import subprocess
import sys

import pytest

from itw.loggers import get_logger
from tests.support.trackers import STORES, csv_rows, need_tracker, read_metrics, run_folders

pytestmark = pytest.mark.filterwarnings("error::itw.messages.ItwWarning")
FILES = ("csv", "jsonl", "tensorboard")


def job(spec, steps, *, save_at=None, rank=0, offset=0, **options):
    """Log some steps, and return the state that a checkpoint at `save_at` would hold."""
    state = None
    with get_logger(spec).start_logging(rank, **options) as loggers:
        for step in steps:
            loggers.log(step + offset, "loss", step=step)
            if step == save_at:
                state = json.loads(json.dumps(loggers.state_dict()))
            # An epoch's row follows a mid-epoch checkpoint of the same step.
            loggers.log(-step, "val", step=step)
    return state


def rows(steps, offset=0):
    return [row for step in steps for row in (("loss", step, step + offset), ("val", step, -step))]


def tear(store, savedir):
    """Leave half a row at the end of each log, as a kill does."""
    halves = {
        "csv": ("*.csv", b'9,"text","note","half\n'),
        "jsonl": ("log.jsonl", b'{"step": 9, "ki'),
        "tensorboard": ("events.*", b"\x40" + bytes(20)),
        "wandb": ("sent.jsonl", b'{"step": 9, "ki'),
        "mlflow": ("nothing", b""),
    }
    pattern, half = halves[store]
    for path in savedir.glob(f"{store}/*/{pattern}"):
        with path.open("ab") as file:
            file.write(half)


def test_all_workers_continue_their_runs_from_the_main_workers_state(store, savedir):
    spec = {"name": store, "savedir": savedir, "log_on_workers": [0, 2]}
    states = [job(spec, [1, 2, 3, 4], save_at=2, rank=r, offset=r, key="k") for r in (2, 1, 0)]
    tear(store, savedir)
    for rank in range(3):
        with get_logger(spec).start_logging(rank, state=states[-1]) as loggers:
            for name, step, value in rows([2, 3, 4, 5], offset=rank)[1:]:
                loggers.log(value, name, step=step)
    assert read_metrics(store, savedir) == [rows(range(1, 6)), rows(range(1, 6), offset=2)]


def test_a_killed_job_is_continued(savedir):
    # W&B writes from a process of its own, which a test must not leave behind.
    names = [name for name in STORES if name != "wandb"]
    for name in names:
        need_tracker(name, savedir)
    spec = [{"name": name, "savedir": str(savedir)} for name in names]
    code = f"""
import json, os
from itw.loggers import get_logger
loggers = get_logger({spec!r})
loggers.create_logger_context()
for step in (1, 2, 3):
    loggers.log(step, "loss", step=step)
    loggers.log(-step, "val", step=step)
    if step < 3:
        print(json.dumps(loggers.state_dict()), flush=True)
os.kill(os.getpid(), 9)
"""
    killed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    job(spec[::-1], [2, 3, 4], state=json.loads(killed.stdout.splitlines()[0]))
    for name in names:
        assert read_metrics(name, savedir) == [rows([1, 2, 3, 4])], name


def test_a_new_run_never_takes_an_old_ones_place(store, savedir, capsys):
    spec = {"name": store, "savedir": savedir}
    state = job({**spec, "savedir": "elsewhere"} if store != "mlflow" else spec, [1], save_at=1)
    if store == "mlflow":
        spec["experiment_name"] = "other"
    else:
        job(spec, [1])
    job(spec, [2], state=state)
    assert "starts a new run: the resumed run" in capsys.readouterr().err
    for rank in (2, 1, 0):
        job(spec, [3], rank=rank)
    assert read_metrics(store, savedir) == [rows([1]), rows([2]), rows([3])]


@pytest.mark.parametrize("store", FILES)
def test_files_take_the_new_values_and_may_move(store, savedir):
    need_tracker(store)
    state = job({"name": store, "savedir": "old"}, [1, 2, 3], save_at=1)
    shutil.move("old", savedir)
    spec = ["console", {"name": store, "savedir": savedir}]
    for offset in (10, 20):
        job(spec, [2], state=state, offset=offset)
    assert read_metrics(store, savedir) == [[("loss", 1, 1), *rows([2], offset=20)]]


def test_rows_that_are_cut_are_set_aside(savedir):
    spec = {"name": "csv", "savedir": savedir}
    job(spec, [], state=job(spec, [1, 2], save_at=1))
    (folder,) = run_folders("csv", savedir)
    assert '2,"loss",2.0' in (folder / "superseded" / "metrics.csv.1").read_text()


def test_a_checkpoint_of_an_abandoned_branch_leaves_the_files_alone(savedir, capsys):
    spec = {"name": "csv", "savedir": savedir}
    with get_logger(spec).start_logging() as loggers:
        early = loggers.state_dict()
        loggers.log(7, "loss", step=1)
    job(spec, [1, 2], state=early)
    job(spec, [2], state=loggers.state_dict())
    assert "no longer holds the rows" in capsys.readouterr().err
    assert read_metrics("csv", savedir) == [rows([1, 2]), rows([2])]


def test_a_worker_without_the_key_starts_a_run_that_later_jobs_continue(savedir, capsys):
    spec = {"name": "csv", "savedir": savedir, "log_on_workers": -1}
    state = job(spec, [1], save_at=1)
    for steps in ([2, 3], [3, 4]):
        job(spec, steps, rank=1, state=state)
    assert capsys.readouterr().err.count("on worker 1 starts a new run") == 1
    assert read_metrics("csv", savedir)[1] == rows([2, 3, 4])


def test_items_without_a_step_go_on_counting(savedir):
    loggers = get_logger({"name": "csv", "savedir": savedir})
    state = None
    for text in ("a", "b"):
        with loggers.start_logging(state=state):
            loggers.log(text, "note", "text")
        state = loggers.state_dict()
    notes = csv_rows(loggers.loggers[0].run_dir / "notes.csv")
    assert [(row["step"], row["value"]) for row in notes] == [("0", "a"), ("1", "b")]

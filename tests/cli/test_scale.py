"""`itw scale`: its runs, and the arithmetic on their timings."""

import pandas as pd
import pytest
from PIL import Image

from itw.tools.scale import results
from itw.tools.scale.slurm import Queue
from tests.cli import toy
from tests.support.processes import BIN, run


def timing(workers, samples, seconds, data=0.0, peak=100, error=0.0):
    return {
        "workers": workers,
        "device": "cpu",
        "global_batch_size": samples,
        "batch_size": samples // workers,
        "seconds": seconds,
        "standard_error": error,
        "data_seconds": data,
        "peak_bytes": peak,
    }


ONE, SHARE = timing(1, 64, 0.8), timing(1, 16, 0.25, data=0.05)


def choice(**runs):
    rows = [results.row("strong", name, each, ONE, SHARE) for name, each in runs.items()]
    return results.choice(pd.DataFrame(rows))


def test_the_figures_follow_from_the_timings():
    row = results.row("strong", "ddp", timing(4, 64, 0.4, data=0.04), ONE, SHARE)
    expected = {"samples_per_second": 160, "speedup": 2, "efficiency": 0.5}
    expected |= {"data_seconds": 0.04, "compute_seconds": 0.2, "communication_seconds": 0.16}
    assert {key: row[key] for key in expected} == pytest.approx(expected)


def test_the_choice():
    lean = timing(4, 64, 0.41, peak=50)
    assert choice(ddp=timing(4, 64, 0.4), fsdp=lean).startswith("Pick ddp on 4 workers: 2.00")
    assert choice(ddp=timing(4, 64, 0.4, error=0.02), fsdp=lean).startswith("Pick fsdp")
    assert choice(ddp=timing(4, 64, 0.9)).startswith("Pick one process")


def test_a_local_study(tmp_path):
    words = ("--workers", "1,2", "--updates", 8, "--warmup", 3)
    words += ("device_peak_tflops=1e-6", "--", "slow")
    output = run("itw", "scale", toy.SCRIPT, *words, cwd=tmp_path, timeout=600).output
    frame = pd.read_csv(tmp_path / "scaling/scaling.csv")
    assert frame[["scaling", "workers", "global_batch_size", "batch_size"]].values.tolist() == [
        ["strong", 1, 8, 8],
        ["strong", 2, 8, 4],
        ["weak", 1, 8, 8],
        ["weak", 2, 16, 8],
    ]
    # Each timed update sleeps for 50 ms, which is neither data nor communication.
    assert (frame.compute_seconds > 0.049).all() and (frame.peak_memory_bytes > 1e7).all()
    # Three weights, each with 2 FLOPs forward and 2 for its gradient.
    assert list(frame.mfu * frame.workers * 1e6 / frame.samples_per_second) == pytest.approx(
        4 * [12]
    )
    assert "MFU" in output and "tokens_per_second" not in frame
    assert output.splitlines()[-1].startswith("Pick ")
    assert Image.open(tmp_path / "scaling/scaling.png").format == "PNG"
    assert {path.name for path in tmp_path.rglob("*")} == {"scaling", "scaling.csv", "scaling.png"}


@pytest.mark.slurm
def test_a_study_as_slurm_jobs(cluster, tmp_path):
    words = ("--slurm", "--workers", 2, "--scaling", "weak", "--updates", 3, "--warmup", 1)
    command = map(str, (BIN / "itw", "scale", toy.SCRIPT, *words))
    cluster.run(*command, cwd=tmp_path, env={"ITW_SITE": ""}, timeout=600)
    frame = pd.read_csv(tmp_path / "scaling/scaling.csv")
    assert frame[["workers", "global_batch_size"]].values.tolist() == [[1, 8], [2, 16]]


def test_workers_fill_whole_nodes():
    queue = Queue(4, 1, "15", [], None)
    assert [queue.layout(workers) for workers in (2, 4, 16)] == [(1, 2), (1, 4), (4, 4)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--workers", "1"], "a count above 1"),
        (["--scaling", "wek"], "Did you mean 'weak'"),
        (["--gpus-per-node", 4], "need --slurm"),
        (["--slurm", "--gpus-per-node", 4, "--workers", 6], "multiple of 4"),
        (["--output", "."], "holds an earlier study"),
    ],
)
def test_wrong_options_are_refused(itw_here, tmp_path, words, message):
    (tmp_path / "scaling.csv").touch()
    assert message in itw_here("scale", toy.SCRIPT, *words).error

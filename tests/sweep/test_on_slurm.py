"""Searches on the two-node cluster, with trials as jobs and as steps."""

import json
import shlex

import pandas as pd
import pytest

from itw.tools.submit import render_step
from tests.slurm.cluster import wait_until
from tests.support.needs import need_module
from tests.support.processes import BIN, ROOT
from tests.sweep import toy
from tests.sweep.test_search import MNIST, SHORT, assert_mnist_search_is_whole, results_in

pytestmark = pytest.mark.slurm
ENV = {"ITW_SITE": "", "OMP_NUM_THREADS": 1}


def in_background(cluster, folder, *words):
    """Start a command on the login host. Returns its process id there, and its output's file."""
    line = f"{shlex.join(map(str, words))} >command.log 2>&1 & echo $!"
    return cluster.run(
        "bash", "-c", line, cwd=folder, env=ENV
    ).stdout.strip(), folder / "command.log"


def test_the_mnist_search_is_killed_and_continued_as_jobs(cluster, itw_here, tmp_path):
    need_module("mlxtend")
    (tmp_path / "use_cases").symlink_to(ROOT / "use_cases")
    words, folder = [*shlex.split(MNIST), *SHORT, "--parallel", 3], tmp_path / "outputs/mnist-sweep"
    pid, log = in_background(cluster, tmp_path, *words, "--slurm")

    def is_halfway():
        queued = cluster.run("squeue", "--noheader", "--format=%j").stdout
        return len(results_in(folder)) >= 6 and "itw-sweep-0007" in queued

    wait_until(is_halfway, log.read_text, 500)
    cluster.run("kill", "-KILL", pid)
    ended = results_in(folder)
    cluster.run(*words, "--nodes", 2, cwd=tmp_path, env=ENV, timeout=600)
    # No trial had two jobs, not even those that were under way.
    names = cluster.run(
        "squeue", "--states=all", "--noheader", "--format=%j %Z"
    ).stdout.splitlines()
    assert len([name for name in names if name.endswith(str(tmp_path))]) <= 12
    assert "2 worker(s) on 2 node(s)" in (folder / "trials/0011/output.log").read_text()
    repeated, best = assert_mnist_search_is_whole(folder, ended, itw_here)
    assert repeated == pytest.approx(best, abs=1e-3)  # Two workers round their sums otherwise.


def test_trials_survive_a_requeue_as_jobs_and_as_steps(cluster, tmp_path):
    job, as_jobs, as_steps = toy.write_job(tmp_path / "job"), tmp_path / "jobs", tmp_path / "steps"
    config = {"method": "grid", "parameters": {"optim_lr": {"values": [0.05, 0.1]}}}
    (tmp_path / "s.json").write_text(json.dumps(config))
    words = [BIN / "itw", "sweep", job, tmp_path / "s.json", "callbacks.0.kind=wait"]
    as_jobs.mkdir(), as_steps.mkdir()
    _, log = in_background(cluster, as_jobs, *words, "--run-cap", 1, "--name", "single")
    line = shlex.join(map(str, [*words, "--slurm", "--parallel", 2]))
    options = ["--nodes=2", "--requeue", "--open-mode=append", f"--wrap=exec {line}"]
    allocation = cluster.sbatch(*options, cwd=as_steps, env=ENV)

    def waiting():
        return len(list(tmp_path.glob("*/sweep/trials/*/checkpoints/*/waited")))

    wait_until(lambda: waiting() == 3, lambda: log.read_text() + allocation.output, 400)
    steps = cluster.run("squeue", "--steps", "--noheader", "--format=%i %N").stdout
    assert {f"{allocation.id}.0", f"{allocation.id}.1"} <= set(steps.split())
    jobs = cluster.run("squeue", "--noheader", "--format=%A").stdout.split()
    (single,) = set(jobs) - {allocation.id}
    cluster.run("scancel", "--batch", "--signal=USR1", single)
    cluster.run("scancel", "--batch", "--signal=USR1", allocation.id)

    allocation.succeed(restarts=1)
    wait_until(lambda: "The best is" in log.read_text(), log.read_text, 300)
    for folder, rates in ((as_jobs, [0.05]), (as_steps, [0.05, 0.1])):
        scores = pd.read_csv(folder / "sweep/trials.csv").validation_loss.tolist()
        assert scores == pytest.approx([toy.plain_curve(lr)[-1] for lr in rates], abs=1e-5)
        assert "(epoch 0, step 2)" in (folder / "sweep/trials/0000/output.log").read_text()


def test_steps_run_side_by_side_on_gpus_of_their_own(cluster, tmp_path):
    meet = 'touch "seen-$(hostname)-$CUDA_VISIBLE_DEVICES-$OMP_NUM_THREADS"; '
    meet += 'until [ "$(ls seen-* | wc -l)" = 4 ]; do sleep 0.1; done'
    layout = {"nodes": 1, "workers_per_node": 1, "gpus_per_node": 1, "steps_per_node": 2}
    (tmp_path / "step.sh").write_text(render_step(["sh", "-c", meet], **layout))
    steps = "--wrap=for step in 1 2 3 4; do bash step.sh & done; wait"
    cluster.sbatch(
        "--nodes=2", "--gpus-per-node=2", "--cpus-per-gpu=2", steps, cwd=tmp_path
    ).succeed()
    expected = {f"seen-node{node}-{gpu}-2" for node in (1, 2) for gpu in (0, 1)}
    assert {file.name for file in tmp_path.glob("seen-*")} == expected

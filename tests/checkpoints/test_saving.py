"""When checkpoints are written, and which are kept."""

import json
import os
import threading
import time

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import itw
from itw.checkpoint.export import export_weights
from tests.support import problems as p
from tests.support.pool import ENGINES, on


def names(run):
    return sorted(path.name.split("-", 1)[1] for path in run.iterdir() if path.is_dir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saving(epochs=1, config=(), **arguments):
    return p.trainer("none", None, epochs, config=config, checkpoints_location="saved", **arguments)


def test_the_best_and_the_last_are_saved_by_default(here):
    trainer = saving(6, {"max_steps": 28})
    weights, history = p.fit(trainer, p.data(), p.data(7, seed=5))
    best = history[:-1].validation_loss.idxmin()
    assert names(trainer.run_folder) == sorted([f"step{history.step[best]}-best", "step28-last"])
    p.assert_same(itw.load_weights("saved"), weights, 0)
    expected, _ = p.plain_loop(p.network(), (best + 1) * p.batches(p.data(), 6))
    p.assert_same(itw.load_weights("saved/best"), expected)


@pytest.mark.parametrize(
    ("config", "choose"),
    [
        ({"best_metric": "train_loss", "best_mode": "max"}, lambda h: h.train_loss.idxmax()),
        ({"best_metric": "validation_accuracy"}, lambda h: h.validation_accuracy.idxmax()),
    ],
)
def test_the_best_metric_and_its_direction_can_be_set(here, config, choose):
    trainer = saving(6, config, metrics={"accuracy": MulticlassAccuracy(3)})
    _, history = p.fit(trainer, p.data(), p.data())
    (best,) = [name for name in names(trainer.run_folder) if "best" in name]
    assert best.startswith(f"step{history.step[choose(history)]}-")


def test_periodic_saves_and_keeping_the_last_few(here):
    trainer = saving(4, checkpoint_every=2)
    p.fit(trainer)
    assert names(trainer.run_folder) == ["step10-periodic", "step20-periodic-last"]
    trainer = saving(2, {"checkpoint_every_steps": 3, "keep_checkpoints": 2})
    p.fit(trainer)
    assert names(trainer.run_folder) == ["step10-last", "step9-periodic"]


@on(["ddp"])
def test_saving_every_so_many_minutes(job):
    class Pause(itw.Callback):
        def on_step_end(self, trainer):
            time.sleep(0.1)

    def work(strategy):
        config = {"checkpoint_every_minutes": 0.05 / 60}
        p.fit(p.trainer(strategy, config=config, callbacks=[Pause()], checkpoints_location="saved"))

    job.run(work)
    assert len([name for name in names(job.folder / "saved/run-0001") if "periodic" in name]) >= 2


def test_no_location_writes_nothing(here):
    p.fit(p.trainer("none", config={"checkpoint_every_steps": 1}), p.data(), p.data())
    assert not list(here.iterdir())


def test_a_fresh_run_leaves_earlier_ones_alone_and_auto_takes_the_latest(here):
    p.fit(saving(3, checkpoint_every=1))
    before = contents(here / "saved")
    p.fit(
        saving(
            1,
            {"keep_checkpoints": 1, "checkpoint_every_steps": 1, "max_steps": 2, "optim_lr": 0.01},
        )
    )
    weights, history = p.fit(saving(1, {"optim_lr": 0.01}, resume="auto"))
    model = p.network()
    p.assert_same(weights, p.plain_loop(model, p.batches(p.data(), 6), p.sgd(model, 0.01))[0])
    assert history.step.tolist() == [5]

    earlier = next((here / "saved/run-0001").glob("*-step5-*"))
    branch = saving(2, {"keep_checkpoints": 1}, resume=earlier)
    assert p.fit(branch)[1].step.tolist() == [5, 10] and branch.run_folder.name == "run-0003"
    assert contents(here / "saved/run-0001") == before


def test_resuming_a_finished_run_trains_and_saves_nothing(here):
    first = saving(resume="auto")
    weights, history = p.fit(first, p.data(), None, p.data())
    saved = names(first.run_folder)
    again, same_history = p.fit(saving(resume="auto"), p.data(), None, p.data())
    p.assert_same(again, weights, 0)
    assert same_history.equals(history) and names(first.run_folder) == saved


def test_a_restarted_job_continues_its_own_run_only(here, monkeypatch):
    with monkeypatch.context() as patch:
        for job, steps in (("11", 1), ("12", 2)):
            patch.setenv("SLURM_JOB_ID", job)
            p.fit(saving(config={"max_steps": steps}))
        patch.setenv(
            "ITW_OVERRIDES", json.dumps({"continue_job": True, "config": {"max_steps": 0}})
        )
        for job, folder, step in (("11", "run-0001", 1), ("13", "run-0003", 0)):
            patch.setenv("SLURM_JOB_ID", job)
            trainer = saving()
            p.fit(trainer)
            assert (trainer.run_folder.name, trainer.train_glob_step) == (folder, step)


@on(ENGINES)
def test_one_worker_may_ask_for_a_save(job):
    class Asking(itw.TorchTrainer):
        def compute_loss(self, batch):
            if self.strategy.is_main_worker and self.train_glob_step == 1:
                self.save_checkpoint("mine")
            return super().compute_loss(batch)

    def work(strategy):
        trainer = p.trainer(strategy, kind=Asking, checkpoints_location="saved")
        p.fit(trainer)
        trainer.save_checkpoint("afterwards")

    job.run(work)
    for name, updates in (("mine", 2), ("afterwards", 5)):
        expected, _ = p.plain_loop(p.network(), p.batches(p.data(), 6)[:updates])
        p.assert_same(itw.load_weights(job.folder / "saved" / name), expected)


@on(["ddp", "fsdp"])
def test_the_main_worker_alone_saving_afterwards_succeeds_or_is_told(job):
    def work(strategy):
        trainer = p.trainer(strategy, checkpoints_location="saved")
        p.fit(trainer)
        try:
            return trainer.strategy.is_main_worker and trainer.save_checkpoint("alone")
        except itw.CheckpointError as error:
            return str(error)

    outcome = job.run(work)[0]
    if job.label == "fsdp":
        assert "call save_checkpoint on every worker" in outcome
    else:
        p.assert_same(
            *(itw.load_weights(job.folder / "saved" / name) for name in ("alone", "last"))
        )


class Mixed(p.Tied):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(7)
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("mask", torch.tensor([0.0] * 6 + [-torch.inf]))

    def forward(self, tokens):
        return self.norm(super().forward(tokens)) * self.temperature


@on([*ENGINES, "zero3-offload"], (3,))
def test_an_export_loads_strictly_in_plain_pytorch(job):
    def work(strategy):
        trainer = p.trainer(strategy, Mixed(), checkpoints_location="saved")
        return trainer.execute(p.tokens(24))[3].eval()(torch.arange(7))

    outputs = job.run(work)[2]
    export_weights(job.folder / "saved", job.folder / "model.safetensors")
    for weights in (
        itw.load_weights(job.folder / "saved"),
        load_file(job.folder / "model.safetensors"),
    ):
        model = Mixed().eval()
        model.load_state_dict(weights, strict=True)
        p.assert_same(model(torch.arange(7)), outputs, 0)
        assert model.norm.num_batches_tracked == 4 and model.temperature != 1.5
    (checkpoint,) = (job.folder / "saved/run-0001").glob("*-last")
    assert len(list(checkpoint.glob("shard-*.safetensors"))) == 3


def test_a_safetensors_file_can_be_the_initial_weights(here):
    weights, _ = p.fit(saving())
    export_weights("saved", here / "model.safetensors")
    config = {"initial_weights": here / "model.safetensors", "max_steps": 0}
    p.assert_same(p.fit(p.trainer("none", config=config))[0], weights, 0)


def test_saves_are_synced_before_they_appear_and_written_in_the_background(here, monkeypatch):
    synced, real_sync = [], os.fsync
    training_went_on = threading.Event()

    def slow_sync(descriptor):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        if path.endswith(".safetensors"):
            assert training_went_on.wait(30)
        synced.append(os.path.basename(path))
        real_sync(descriptor)

    class Later(itw.Callback):
        def on_step_end(self, trainer):
            if trainer.train_glob_step == 5:
                training_went_on.set()

    monkeypatch.setattr(os, "fsync", slow_sync)
    p.fit(saving(config={"checkpoint_every_steps": 3}, callbacks=[Later()]))
    first = synced[synced.index("shard-00000.safetensors") :]
    assert {".manifest.json.tmp", ".SHA256SUMS.tmp"} <= set(first[: first.index("run-0001")])
    assert "000001-step3-periodic.partial" in first[: first.index("run-0001")]
    expected, _ = p.plain_loop(p.network(), p.batches(p.data(), 6)[:3])
    p.assert_same(itw.load_weights("saved/run-0001/000001-step3-periodic"), expected)

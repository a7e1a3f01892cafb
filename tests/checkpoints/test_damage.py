"""Checkpoints that are broken, foreign, or cannot be written."""

import hashlib
import json
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import itw
from tests.checkpoints.relay import assert_same_run, leg
from tests.support import problems as p
from tests.support.pool import on
from tests.support.processes import run

SHARD = "shard-00001.safetensors"


def truncate(file):
    file.write_bytes(file.read_bytes()[:-9])


def flip_bit(file):
    data = bytearray(file.read_bytes())
    data[-20] ^= 1
    file.write_bytes(data)


def checkpoints(folder):
    return sorted((folder / "saved/run-0001").glob("0*"))


@pytest.mark.parametrize("damage", [truncate, flip_bit, Path.unlink])
@pytest.mark.parametrize("name", [SHARD, "manifest.json", "SHA256SUMS"])
def test_auto_falls_back_and_says_why_but_a_path_is_an_error(jobs, tmp_path, damage, name):
    job = jobs("ddp", 2)
    unbroken = job.run(leg(epochs=1, checkpoint_every_steps=3))[0]
    newest = checkpoints(tmp_path)[-1]
    damage(newest / name)
    with pytest.raises(itw.DamagedCheckpointError, match=f"{newest.name}/.*{name}|{name}.*cut"):
        itw.load_weights(newest)

    def work(strategy):
        with pytest.raises(itw.DamagedCheckpointError, match=name):
            leg(arguments={"resume": newest})(strategy)
        return leg(epochs=1)(strategy)

    assert_same_run(job.run(work)[1], unbroken, tolerance=0)
    assert f"Passing over a damaged checkpoint: {newest}" in job.output
    assert "step 3)" in job.output


def test_with_none_whole_the_run_does_not_start_again(here):
    leg(epochs=1, checkpoint_every_steps=3)("none")
    for checkpoint in checkpoints(here):
        flip_bit(checkpoint / "shard-00000.safetensors")
    with pytest.raises(itw.DamagedCheckpointError, match="No checkpoint in .* is whole"):
        leg()("none")
    assert len(checkpoints(here)) == 2


KILLED_IN_A_SAVE = """
import os, signal
from itw.checkpoint import writing
from tests.checkpoints.relay import leg

def save_half(tensors, file, save=writing.save_file):
    save(tensors, file)
    if "step4" in str(file):
        os.truncate(file, 100)
        os.kill(os.getpid(), signal.SIGKILL)

writing.save_file = save_half
leg(checkpoint_every_steps=2, keep_checkpoints=1)("none")
"""


def test_a_kill_halfway_through_a_save_keeps_the_one_before(here, forked, capsys):
    (here / "killed.py").write_text(KILLED_IN_A_SAVE)
    with forked("killed.py", cwd=here) as killed:
        assert killed.wait() == -signal.SIGKILL
    assert_same_run(leg()("none"), leg(None)("none"), tolerance=0)
    said = capsys.readouterr().err
    assert "step4-periodic.partial: the job ended before that save" in said and "step 2)" in said
    assert not list((here / "saved").rglob("*.partial"))


def test_another_models_checkpoint_lists_what_differs(here):
    leg(epochs=1)("none")
    model = nn.Sequential(nn.Linear(5, 8), nn.Linear(8, 3))
    config = {"optimizer": "adamw"}
    with pytest.raises(itw.CheckpointError) as error:
        p.fit(p.trainer("none", model, config=config, resume="saved"))
    assert "model.0.weight: (7, 5) in the checkpoint, (8, 5) here" in str(error.value)
    assert "model.1.bias: missing in the checkpoint, (3,) here" in str(error.value)
    assert "model.3.bias: (3,) in the checkpoint, missing here" in str(error.value)


@pytest.mark.parametrize(
    ("config", "dataset", "message"),
    [
        ({"optimizer": "sgd"}, p.data(), "SGD now, but a AdamW.*initial_weights"),
        ({"optimizer": "adamw", "freeze": "0"}, p.data(), "groups differ.*model/0.bias"),
        ({"optimizer": "adamw"}, p.data(30), "epoch of 25 samples.*now has 30"),
    ],
)
def test_a_run_that_cannot_continue_says_why(here, config, dataset, message):
    leg(max_steps=2)("none")
    with pytest.raises(itw.CheckpointError, match=message):
        p.fit(p.trainer("none", p.network(nn.Dropout()), config=config, resume="saved"), dataset)


def test_a_missing_checkpoint_is_an_error(here):
    with pytest.raises(itw.CheckpointError, match="no checkpoint at nowhere"):
        p.fit(p.trainer("none", resume="nowhere"))


def test_a_newer_format_says_so(here):
    leg(epochs=1)("none")
    (checkpoint,) = checkpoints(here)
    manifest = checkpoint / "manifest.json"
    manifest.write_text(json.dumps({"format": 2}))
    digest = hashlib.sha256(manifest.read_bytes()).hexdigest()
    (checkpoint / "SHA256SUMS").write_text(f"{digest}  manifest.json\n")
    with pytest.raises(itw.CheckpointError, match="format 2, newer than this itw reads"):
        leg()("none")


def test_an_unusable_folder_is_an_error_before_training(here):
    (here / "file").touch()
    trainer = p.trainer("none", checkpoints_location="file/saved")
    with pytest.raises(itw.CheckpointError, match="cannot be used.*checkpoints_location"):
        p.fit(trainer)
    assert trainer.train_glob_step == 0


def test_too_little_space_is_an_error_before_training(here, monkeypatch):
    usage = shutil.disk_usage(here)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(itw.CheckpointError, match="0 MB free"):
        leg()("none")


@on(["ddp", "fsdp"])
def test_a_disk_that_fills_up_is_an_error_and_earlier_saves_stay_whole(job):
    class FillUp(itw.Callback):
        def on_step_end(self, trainer):
            if trainer.train_glob_step == 4 and trainer.strategy.global_rank() == 1:
                while not list(trainer.run_folder.glob("*-step2-periodic")):
                    time.sleep(0.01)
                resource.setrlimit(resource.RLIMIT_FSIZE, (200, resource.RLIM_INFINITY))

    def work(strategy):
        try:
            with pytest.raises(itw.CheckpointError) as error:
                leg(checkpoint_every_steps=2, arguments={"callbacks": [FillUp()]})(strategy)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, 2 * (resource.RLIM_INFINITY,))
        return str(error.value)

    for message in job.run(work):
        assert "Could not write" in message and "worker 1" in message
    assert [path.name for path in checkpoints(job.folder)] == ["000001-step2-periodic"]
    assert_same_run(job.run(leg())[0], job.run(leg(None))[0], tolerance=0)


def test_a_second_job_cannot_continue_a_run_that_is_being_written(here, forked):
    (here / "second.py").write_text("from tests.checkpoints.relay import leg; leg()('none')")

    class Intruder(itw.Callback):
        def on_run_end(self, trainer):
            with forked("second.py", cwd=here) as self.outcome:
                assert self.outcome.wait() == 1

    intruder = Intruder()
    leg(epochs=1, arguments={"callbacks": [intruder]})("none")
    assert "Another job is still writing" in intruder.outcome.output


FORMAT_1 = Path(__file__).with_name("format-1")


@on(["none", "fsdp", "zero2"], (1, 2))
def test_the_stored_format_1_checkpoint_opens_and_resumes(job):
    """It was written by three ZeRO 3 workers, after 7 updates of this job. Never regenerate it."""
    config = {"optimizer": "adamw", "optim_lr": 0.01, "lr_scheduler": "linear"}
    model, updates = p.Tied(), 2 * p.batches(p.tokens(), 6)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)
    decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10)
    stored, losses = p.plain_loop(model, updates[:7], optimizer, after=decay.step)
    p.assert_same(itw.load_weights(FORMAT_1), stored)
    expected, more = p.plain_loop(model, updates[7:], optimizer, after=decay.step)
    weights, history = job.run(
        lambda s: p.fit(p.trainer(s, p.Tied(), 2, config=config, resume=FORMAT_1), p.tokens())
    )[0]
    p.assert_same(weights, expected)
    by_epoch = torch.tensor(losses + more).view(2, 5) @ torch.tensor([6.0, 6, 6, 6, 1]) / 25
    assert history.train_loss.tolist() == pytest.approx(by_epoch.tolist(), abs=1e-5)


def test_opening_a_checkpoint_needs_no_engine_and_unpickles_nothing(tmp_path):
    code = f"""
import sys
import time
sys.modules.update(dict.fromkeys(["deepspeed", "horovod", "accelerate"]))
import itw
load = itw.load_weights
sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit("unpickled"))
print(sorted(load({str(FORMAT_1)!r})))
"""
    assert (
        str(sorted(p.Tied().state_dict())) in run(sys.executable, "-c", code, cwd=tmp_path).output
    )

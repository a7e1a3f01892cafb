"""The weather use case: its solver against an exact wave, and its script whole and split."""

import json
import math

import pytest
import torch

from tests.support import problems as p
from tests.support.processes import ROOT, run
from tests.use_cases.test_workloads import is_drawn, part, train

SMALL = ("points=18", "train_runs=4", "frames=9", "spin_up=2", "test_runs=4", "forecast_steps=3")
SMALL += ("width=6", "depth=1", "rollout_steps=2", "lr_scheduler=null", "batch_size=4")


def test_a_rossby_wave_drifts_west_at_its_exact_speed():
    y, x = torch.meshgrid(*2 * [torch.arange(48) * math.tau / 48], indexing="ij")
    frames = part("weather", "simulation")["solve"]((2 * x + y).cos()[None], 1, 2.0, beta=1.5)
    p.assert_same(frames[0, 1], (2 * x + y + 1.5 * 2 / 5 * 2.0).cos())


def test_it_beats_persistence_and_learns_the_same_whole_or_split(pools, tmp_path):
    def trained(workers, strategy):
        (folder := tmp_path / str(workers)).mkdir()
        history = train(pools[workers], "weather", strategy, folder, *SMALL, "epochs=6")
        assert is_drawn(folder / "forecast.png")
        return history, json.loads((folder / "results.json").read_text())

    history, errors = trained(1, "none")
    split_history, split_errors = trained(4, ROOT / "strategies/fsdp-split-samples.yaml")
    assert all(map(float.__lt__, errors["forecast"], errors["persistence"]))
    assert split_errors["forecast"] == pytest.approx(errors["forecast"], abs=1e-5)
    losses = history.validation_loss.tolist()
    assert split_history.validation_loss.tolist() == pytest.approx(losses, abs=1e-5)


def test_verify_and_scale_take_layouts(tmp_path):
    script, presets = ROOT / "use_cases/weather/train.py", ROOT / "strategies"
    split = presets / "ddp-split-samples.yaml"
    output = run("itw", "verify", script, *SMALL, "--strategies", split, cwd=tmp_path).output
    assert "The result is the same" in output and "ddp-split-samples.yaml" in output
    words = ("--strategies", split, "--workers", 2, "--updates", 2, "--warmup", 1)
    output = run("itw", "scale", script, *SMALL, *words, "--scaling", "strong", cwd=tmp_path).output
    assert "ddp-split-samples.yaml on 2 workers" in output

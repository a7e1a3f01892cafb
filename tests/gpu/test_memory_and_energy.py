"""`batch_size: auto`, the out-of-memory note, and the figures that only a GPU has."""

import contextlib
import json
import time

import pytest
import torch
from torch import nn

import itw
from itw.cluster import energy
from itw.cluster.peaks import peak_tflops
from tests.gpu.models import Transformer, device, fit, on_cpu, sentences
from tests.support import problems as p
from tests.support.pool import on
from tests.training.test_auto_batch import DATA, MB, Hungry, auto, plain

pytestmark = [pytest.mark.gpu]


@contextlib.contextmanager
def room_for(megabytes):
    """torch's allocator refuses this worker any more."""
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + megabytes * MB
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.cuda_only
@pytest.mark.essential
@on(["ddp", "fsdp", "zero3"], (1, 2))
def test_auto_survives_the_worker_that_runs_out(job):
    class Sudden(Hungry):
        """No line through smaller sizes could foresee what it needs for more than six samples."""

        def forward(self, hidden):
            for _ in range(10 if len(hidden) > 6 else 1):
                hidden = super().forward(hidden)
            return hidden

    def work(strategy):
        engine = itw.get_strategy(strategy)
        engine.device()
        is_last = engine.global_rank() == engine.global_world_size() - 1
        with room_for(2000) if is_last else contextlib.nullcontext():
            trainer = p.trainer(strategy, p.network(Sudden(100)), config=auto(0.9))
            return on_cpu(p.fit(trainer, DATA)[0]), trainer.config.batch_size

    for weights, size in job.run(work):
        assert size == 6
        p.assert_same(weights, plain())


@on(["ddp", "fsdp"], (2,))
def test_the_search_leaves_no_trace_in_the_devices_random_numbers(job):
    def work(strategy):
        sizes = ({"batch_size": size} for size in ("auto", 4))
        return [fit(strategy, Transformer(), sentences(), config=each)[0] for each in sizes]

    p.assert_same(*job.run(work)[0])


@pytest.mark.cuda_only
@on(["ddp"], (1,))
def test_running_out_says_that_activations_filled_the_gpu(job):
    def work(strategy):
        trainer = p.trainer(strategy, p.network(Hungry(1000)))
        with room_for(2000), pytest.raises(torch.OutOfMemoryError) as raised:
            p.fit(trainer)
        return raised.value.__notes__

    ((note,),) = job.run(work)
    assert "GB of activations" in note and "set batch_size below 6" in note.splitlines()[1]


@pytest.mark.cuda_only
@pytest.mark.essential
@pytest.mark.parametrize("compiles", [False, True])
@on(["ddp"], (1,))
def test_mfu_memory_and_energy_are_plausible(job, compiles):
    def work(strategy):
        width, rows = 4096, torch.ones(4, 2048, 4096, device=device())
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(4)))
        config = {"global_batch_size": 4, "steps_per_epoch": 100, "loss": "mse", "optim_lr": 1e-6}
        peak = peak_tflops(device(), "bf16")
        config |= {"precision": "bf16", "compile": compiles, "device_peak_tflops": peak or 1000}
        trainer = p.trainer(strategy, model, 2, config=config, checkpoints_location="saved")
        began = time.perf_counter()
        trainer.execute(lambda: (rows, rows))
        row = json.loads((trainer.run_folder / "history.json").read_text())[-1]
        flops = row["mfu"] * config["device_peak_tflops"] * 1e12 / row["samples_per_second"]
        return row, flops, time.perf_counter() - began, bool(energy.counters_of(device()))

    ((row, flops, seconds, has_counter),) = job.run(work, 300)
    assert flops == pytest.approx((6 * 4 - 2) * 2048 * 4096**2) and 0 < row["mfu"] < 1
    assert row["peak_memory_bytes"] > 3 * 4 * 4 * 4096**2
    assert has_counter, "Neither NVML nor ROCm SMI can be read here."
    assert 1 < row["energy_kwh"] * 3.6e6 / seconds < 1500

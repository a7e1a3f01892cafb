"""The callback through which `itw scale` times a trial, on every worker."""

import statistics
import time

import torch

from itw.callbacks.base import Callback
from itw.callbacks.usage import JOULES_PER_KWH
from itw.config.training import setting
from itw.errors import DataError
from itw.tools.trials import Trial
from itw.trainers.trainer import TorchTrainer


class Probe(Callback):
    """Times each update from the end of the one before. The work between epochs is left out."""

    def __init__(self) -> None:
        self._trial = Trial.current()
        plan = self._trial.plan
        self._warmup, self._updates = plan["warmup"], plan["updates"]
        self._seconds: list[float] = []
        self._data: list[float] = []

    def on_run_start(self, trainer: TorchTrainer) -> None:
        if setting(trainer.config, "validation_every_steps"):  # It would be timed as training.
            trainer.config.validation_every_steps = None
        self._start_measuring(trainer)

    def on_epoch_start(self, trainer: TorchTrainer) -> None:
        self._began, self._data_before = time.perf_counter(), trainer.seconds["data"]

    def on_step_end(self, trainer: TorchTrainer) -> None:
        if trainer.device.type == "cuda":
            torch.cuda.synchronize()
        self._seconds.append(time.perf_counter() - self._began)
        self._data.append(trainer.seconds["data"] - self._data_before)
        if len(self._seconds) == self._warmup:
            self._start_measuring(trainer)
        if len(self._seconds) == self._warmup + self._updates:
            self._finish(trainer)
        self.on_epoch_start(trainer)

    def on_run_end(self, trainer: TorchTrainer) -> None:
        raise DataError(
            f"The job stopped itself after {len(self._seconds)} updates. Lower --updates and "
            "--warmup."
        )

    def _start_measuring(self, trainer: TorchTrainer) -> None:
        self._before, self._since = trainer._live_parts().usage.totals(), time.perf_counter()

    def _finish(self, trainer: TorchTrainer) -> None:
        seconds, data = self._seconds[self._warmup :], self._data[self._warmup :]
        totals, elapsed = trainer._live_parts().usage.totals(), time.perf_counter() - self._since
        waits = trainer.strategy.allgather_obj(statistics.fmean(data))
        report = {
            "workers": trainer.strategy.global_world_size(),
            "device": trainer.device.type,
            "batch_size": trainer.config.batch_size,
            "global_batch_size": trainer.config.global_batch_size,
            "seconds": statistics.fmean(seconds),
            "standard_error": statistics.stdev(seconds) / len(seconds) ** 0.5,
            "data_seconds": statistics.fmean(waits),
            "peak_bytes": int(totals.peak_bytes),
        }
        speed = (trainer.config.global_batch_size or 0) / statistics.fmean(seconds)
        report |= totals.rates(self._before, speed)
        if (watts := (totals.joules - self._before.joules) / elapsed) > 0:
            report["kwh_per_million_samples"] = watts / speed * 1e6 / JOULES_PER_KWH
        self._trial.finish(report)

"""What a run gets out of its devices: tokens and FLOPs per second, peak memory and energy."""

import contextlib
import math
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from itw.callbacks.flops import FlopCount
from itw.cluster import energy, memory
from itw.cluster.peaks import peak_tflops
from itw.config.training import TrainingConfiguration, setting
from itw.data.batches import leaves
from itw.loop.hooks import Hook
from itw.loop.micro_batches import MicroBatchRunner
from itw.loop.models import Models
from itw.loop.state import TrainingState
from itw.strategies.collectives import Collectives
from itw.strategies.dispatch import SEES_COMPILED_CODE

JOULES_PER_KWH = 3.6e6
_POLL_SECONDS = 30.0
# Reading a GPU's energy can take milliseconds, so it gets at most this share of the time.
_READING_SHARE = 0.002


class Totals(NamedTuple):
    """Of all workers, since training began or resumed. NaN stands for what is not known."""

    samples: float = 0.0
    """Like the tokens, counted once for each worker that computes a part of them."""
    tokens: float = 0.0
    positions: float = 0.0
    """Tokens and their padding."""
    joules: float = 0.0
    counted_flops: float = 0.0
    counted_size: float = 0.0
    """The positions, or else the samples, that those FLOPs went into."""
    peak_flops: float = math.nan
    peak_bytes: float = 0.0
    """Of the worker that had most."""
    distinct_samples: float = 0.0

    def rates(self, earlier: "Totals", samples_per_second: float) -> dict[str, float]:
        """Those that are known, for the updates between `earlier` and these totals."""
        samples = self.samples - earlier.samples
        if not (samples and (distinct := self.distinct_samples - earlier.distinct_samples)):
            return {}
        size = self.positions - earlier.positions or samples
        flops = self.counted_flops * size / self.counted_size if self.counted_size else 0.0
        per_sample = {
            "tokens_per_second": (self.tokens - earlier.tokens) / samples,
            "mfu": flops / distinct / self.peak_flops,
        }
        return {name: each * samples_per_second for name, each in per_sample.items() if each > 0}


class Usage(Hook):
    """It must come after the `Timer`, and before whatever shows a row's timings."""

    def __init__(
        self,
        peers: Collectives,
        config: TrainingConfiguration,
        models: Models,
        state: TrainingState,
        runner: MicroBatchRunner,
        update: Callable[[], Any],
    ) -> None:
        self._peers, self._state, self._runner, self._update = peers, state, runner, update
        self._peak = setting(config, "device_peak_tflops")
        self._peak = self._peak or peak_tflops(peers.device(), config.precision)
        # A few operators round otherwise while they are watched.
        is_exact = config.deterministic or setting(config, "bitwise")
        can_count = self._peak and not is_exact and (SEES_COMPILED_CODE or not config.compile)
        self._left_to_count = config.discriminator_steps if can_count else 0
        self._flops, self._counting, self._counted_size = FlopCount(), contextlib.ExitStack(), 0.0
        layers = (part for module in models.modules for part in module.modules())
        self._has_tokens = any(isinstance(part, nn.Embedding) for part in layers)
        self._samples = self._distinct_samples = self._positions = 0
        self._tokens: Any = 0
        """A tensor if the masks are on a GPU, where reading one would make the host wait."""
        self._counters: list[energy.Counter] = []
        self._joules, self._next_poll, self._next_reading = math.nan, math.inf, 0.0
        self._latest, self._earlier_kwh = Totals(), 0.0

    def on_run_start(self) -> None:
        found = energy.counters_of(self._peers.device())
        everyones = self._peers.allgather_obj([counter.name for counter in found])
        if all(everyones):  # A part of the energy would pass for all of it.
            taken = {name for names in everyones[: self._peers.job.rank] for name in names}
            self._counters = [counter for counter in found if counter.name not in taken]
            self._joules = 0.0
        if any(counter.wraps_at for counter in self._counters):
            self._next_poll = perf_counter() + _POLL_SECONDS
        self._earlier_kwh = max((t.get("energy_kwh", 0.0) for t in self._state.timings), default=0)

    def on_step_start(self) -> None:
        if self._left_to_count:
            self._size_before, self._counted = self._positions or self._samples, self._update()
            self._counting.enter_context(self._flops.of_micro_batches(self._runner))
        for micro in self._update().share.micro_batches:
            if not micro.filler:
                self._samples += micro.size
                if self._has_tokens:
                    self._count_tokens(micro.batch)

    def on_step_end(self, samples: int) -> None:
        self._distinct_samples += samples
        if self._left_to_count:
            self._counting.close()
            counted, self._counted = self._counted, None
            if counted.applied:  # A callback may have left it out.
                self._left_to_count -= 1
                self._counted_size += (self._positions or self._samples) - self._size_before
        self.on_evaluation_step_end()

    def on_evaluation_step_end(self) -> None:
        if perf_counter() > self._next_poll:
            self._next_poll = perf_counter() + _POLL_SECONDS
            self._read_energy()

    def on_history_row(self, row: dict[str, Any], timings: dict[str, float]) -> None:
        earlier, now = self._latest, self.totals(fresh=False)
        self._latest = now
        if speed := timings.get("samples_per_second"):
            timings |= now.rates(earlier, speed)
            timings["peak_memory_bytes"] = now.peak_bytes
            if now.joules > 0:
                timings["energy_kwh"] = self._earlier_kwh + now.joules / JOULES_PER_KWH

    def on_close(self) -> None:
        self._counting.close()

    def totals(self, *, fresh: bool = True) -> Totals:
        """A collective. Without `fresh`, the energy may be that of a moment ago."""
        if fresh or perf_counter() > self._next_reading:
            self._read_energy()
        peers, peak_flops = self._peers, (self._peak or math.nan) * 1e12
        counts = self._samples, float(self._tokens), self._positions, self._joules
        own = [*counts, self._flops.total, self._counted_size, peak_flops]
        peaks = [0] * len(peers.job.members)
        peaks[peers.job.rank] = memory.peak_bytes(peers.device())
        sums = peers.sum_in_place(torch.tensor(own + peaks, dtype=torch.float64)).tolist()
        return Totals._make([*sums[: len(own)], max(sums[len(own) :]), self._distinct_samples])

    def _read_energy(self) -> None:
        began = perf_counter()
        try:
            if self._counters:
                self._joules = sum(counter.joules() for counter in self._counters)
        except OSError:
            self._counters, self._joules = [], math.nan
        self._next_reading = began + (perf_counter() - began) / _READING_SHARE

    def _count_tokens(self, batch: Any) -> None:
        first = batch[0] if isinstance(batch, list | tuple) and batch else batch
        named = first if isinstance(first, Mapping) else {}
        ids = named["input_ids"] if "input_ids" in named else next(leaves(first), None)
        if not (isinstance(ids, Tensor) and ids.ndim == 2 and ids.dtype in (torch.long, torch.int)):
            self._has_tokens = bool(self._positions)
            return
        self._positions += ids.numel()
        mask = named.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == ids.shape:
            self._tokens = self._tokens + mask.count_nonzero()
        else:
            self._tokens = self._tokens + ids.numel()

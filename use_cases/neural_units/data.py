"""Recordings of spikes, and the windows that are cut from them."""

import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, Sampler

import itw

KEYS = ("spike_times", "spike_units", "unit_recordings", "unit_regions")
Index = tuple[int, tuple[float, ...]]
"""A recording, and the time at which each view of it starts."""


@dataclass
class Recording:
    units: np.ndarray
    """The ids of its units."""
    times: np.ndarray
    """Sorted, in seconds from the first spike."""
    rows: np.ndarray
    """For each spike, its unit's place in `units`."""


def read(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.lib.npyio.NpzFile(path) as file:
            arrays = {key: file[key] for key in KEYS}
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise itw.DataError(
            f"{path} cannot be used ({error}). Write it with numpy.savez, with the number or "
            f"string arrays {', '.join(KEYS)}."
        ) from None
    for first, second in (KEYS[:2], KEYS[2:]):
        if arrays[first].ndim != 1 or arrays[first].shape != arrays[second].shape:
            raise itw.DataError(f"{path}: {first} and {second} must be flat and equally long.")
    times, units, count = arrays["spike_times"], arrays["spike_units"], len(arrays["unit_regions"])
    if times.dtype.kind not in "fiu" or not np.isfinite(times).all():
        raise itw.DataError(f"{path}: spike_times must be finite numbers of seconds.")
    if units.dtype.kind not in "iu" or ((units < 0) | (units >= count)).any():
        raise itw.DataError(f"{path}: spike_units must be integers from 0 to {count - 1}.")
    return arrays


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """Gives a recording's spike counts, as (units, views, bins), and the units' ids."""

    def __init__(
        self, arrays: Mapping[str, np.ndarray], seconds: float, bin_seconds: float
    ) -> None:
        if not 0 < bin_seconds <= seconds:
            raise itw.ConfigurationError("bin_seconds must be above 0, and at most window_seconds.")
        self.seconds, self.bins = seconds, round(seconds / bin_seconds)
        self.recordings: list[Recording] = []
        names, homes = np.unique(arrays["unit_recordings"], return_inverse=True)
        spike_homes = homes[arrays["spike_units"]]
        for home, name in enumerate(names):
            units, own = np.flatnonzero(homes == home), spike_homes == home
            times, rows = arrays["spike_times"][own], units.searchsorted(arrays["spike_units"][own])
            if len(units) < 2 or not len(times) or np.ptp(times) < 2 * seconds:
                raise itw.DataError(
                    f"Recording {name} needs 2 units or more, and spikes that span two windows "
                    f"({2 * seconds:g} s). Leave it out, or lower window_seconds."
                )
            order = times.argsort()
            self.recordings.append(Recording(units, times[order] - times.min(), rows[order]))

    def last_start(self, recording: int) -> float:
        return float(self.recordings[recording].times[-1]) - self.seconds

    def log_rates(self) -> np.ndarray:
        """The logarithm of each unit's mean firing rate, by id."""
        rates = np.zeros(sum(len(recording.units) for recording in self.recordings))
        for each in self.recordings:
            spikes = np.bincount(each.rows, minlength=len(each.units))
            rates[each.units] = spikes.clip(min=1) / each.times[-1]
        return np.log(rates)

    def evenly(self, count: int) -> list[Index]:
        """Single views that cover every recording from end to end."""
        return [
            (recording, (start,))
            for recording in range(len(self.recordings))
            for start in np.linspace(0, self.last_start(recording), count).tolist()
        ]

    def __getitem__(self, index: Index) -> tuple[Tensor, Tensor]:
        recording = self.recordings[index[0]]
        counts = np.zeros((len(recording.units), len(index[1]), self.bins), np.float32)
        for view, start in enumerate(index[1]):
            inside = slice(*recording.times.searchsorted([start, start + self.seconds]))
            bins = ((recording.times[inside] - start) * self.bins / self.seconds).astype(int)
            np.add.at(counts[:, view], (recording.rows[inside], bins.clip(max=self.bins - 1)), 1)
        return torch.from_numpy(counts), torch.from_numpy(recording.units)


class RandomPairs(Sampler[Index]):
    """Two nearby windows of a random recording. The trainer seeds the generator for each epoch."""

    def __init__(self, windows: Windows, recordings: list[int], count: int, max_gap: float) -> None:
        self.windows, self.recordings = windows, recordings
        self.count, self.max_gap = count, max_gap

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Index]:
        for recording in np.random.choice(self.recordings, self.count).tolist():
            last = self.windows.last_start(recording)
            # Views that overlapped could be matched by their very spikes.
            shortest = self.windows.seconds
            gap = np.random.uniform(shortest, max(shortest, min(self.max_gap, last)))
            start = np.random.uniform(0, last - gap)
            yield recording, (start, start + gap)


def pad_units(samples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Recordings differ in their number of units. Padding has the id -1."""
    counts, ids = zip(*samples, strict=True)
    return pad_sequence(counts, batch_first=True), pad_sequence(ids, True, padding_value=-1)

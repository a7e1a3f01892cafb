"""Simulated spike trains. The regions are caricatures: nothing here is fitted to real data."""

import numpy as np

# A region's typical rhythm (Hz), regularity (the shape of its gamma intervals) and burst chance.
REGIONS = {
    "cortex": (2.0, 1.0, 0.10),
    "hippocampus": (7.0, 1.0, 0.25),
    "striatum": (4.0, 2.5, 0.05),
    "thalamus": (11.0, 2.0, 0.25),
}
SECONDS, STEP = 120.0, 0.005


def simulate(recordings: int) -> dict[str, np.ndarray]:
    """The arrays of a `--data` file. They are the same in every run and on every worker."""
    random = np.random.default_rng(0)
    clock = np.arange(0, SECONDS, STEP)
    trains, unit_recordings, unit_regions = [], [], []
    for recording in range(recordings):
        # The units of a region share a rhythm, whose pace differs from one recording to the next.
        phases = {
            name: 2 * np.pi * hertz * random.lognormal(0, 0.15) * clock
            + random.normal(0, 0.1, len(clock)).cumsum()
            for name, (hertz, _, _) in REGIONS.items()
        }
        for region in random.choice(list(REGIONS), size=random.integers(16, 49)):
            trains.append(_unit(random, clock, phases[region], *REGIONS[region][1:]))
            unit_recordings.append(recording)
            unit_regions.append(region)
    return {
        "spike_times": np.concatenate(trains),
        "spike_units": np.repeat(np.arange(len(trains)), [len(train) for train in trains]),
        "unit_recordings": np.array(unit_recordings),
        "unit_regions": np.array(unit_regions),
    }


def _unit(
    random: np.random.Generator, clock: np.ndarray, phase: np.ndarray, shape: float, bursts: float
) -> np.ndarray:
    shape, bursts = shape * random.lognormal(0, 0.4), min(bursts * random.lognormal(0, 0.5), 0.9)
    rhythm = random.uniform(0.2, 1.2) * np.cos(phase + random.uniform(0, 2 * np.pi))
    drift = np.interp(clock, np.linspace(0, SECONDS, 25), random.normal(0, 0.3, 25))
    expected = np.exp(rhythm + drift).cumsum()
    # Every region has the same spread of mean rates, so counting spikes does not reveal it.
    events = random.lognormal(np.log(12), 0.5) * SECONDS / (1 + 2 * bursts)
    arrivals = random.gamma(shape, 1 / shape, int(2 * events)).cumsum()
    times = np.interp(arrivals[arrivals < events], expected * events / expected[-1], clock)
    starts = times[random.random(len(times)) < bursts]
    return np.concatenate([times, starts + 0.005, starts + 0.011])

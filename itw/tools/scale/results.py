"""Turn the timings of `itw scale` into a table, a plot and a choice."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

PARTS = ("data", "compute", "communication")
_WHERE_KNOWN = ("tokens_per_second", "mfu", "kwh_per_million_samples")


def row(
    mode: str,
    strategy: str,
    report: Mapping[str, Any],
    one: Mapping[str, Any],
    share: Mapping[str, Any],
) -> dict[str, Any]:
    """`one` is the whole job on one process, and `share` one worker's part of it on one."""
    seconds, data = report["seconds"], min(report["data_seconds"], report["seconds"])
    compute = min(share["seconds"] - share["data_seconds"], seconds - data)
    speed = report["global_batch_size"] / seconds
    speedup = speed / (one["global_batch_size"] / one["seconds"])
    return {
        "scaling": mode,
        "strategy": strategy,
        **{key: report[key] for key in ("workers", "device", "global_batch_size", "batch_size")},
        "samples_per_second": speed,
        "relative_error": report["standard_error"] / seconds,
        "speedup": speedup,
        "efficiency": speedup / report["workers"],
        "peak_memory_bytes": report["peak_bytes"],
        "update_seconds": seconds,
        "data_seconds": data,
        "compute_seconds": compute,
        "communication_seconds": max(0.0, seconds - data - compute),
        **{key: report[key] for key in _WHERE_KNOWN if key in report},
    }


def choice(frame: pd.DataFrame) -> str:
    """The fastest at the job's own batch size, if that was measured; memory settles a tie."""
    frame = frame[frame.scaling == ("strong" if "strong" in set(frame.scaling) else "weak")]
    runs = frame.sort_values("samples_per_second", ascending=False).to_dict("records")
    spread = [each for each in runs if each["workers"] > 1]
    if not spread:
        return "No run on several workers gave a result, so there is no strategy to pick."
    fastest = spread[0]
    rivals = [each for each in spread if each["workers"] == fastest["workers"]]
    tied = [each for each in rivals if _is_within_noise(each, fastest)]
    best = min(tied, key=lambda each: each["peak_memory_bytes"])
    text = (
        f"{best['strategy']} on {best['workers']} workers: {best['speedup']:.2f} times the speed "
        f"of one process, at {best['efficiency']:.0%} efficiency ({best['scaling']} scaling)."
    )
    if others := [each["strategy"] for each in tied if each is not best]:
        text += f" It is as fast as {', '.join(others)} within the noise, and needs least memory."
    if best["speedup"] <= 1:
        return f"Pick one process: more workers did not speed this job up. The best was {text}"
    return f"Pick {text}"


def plot(frame: pd.DataFrame, path: Path) -> None:
    """Draw the speed, the efficiency and the split of an update, in a row for each mode."""
    modes = list(dict.fromkeys(frame.scaling))
    figure = Figure(figsize=(13, 3.8 * len(modes)), layout="constrained")
    for mode, axes in zip(modes, figure.subplots(len(modes), 3, squeeze=False), strict=True):
        runs = frame[frame.scaling == mode]
        _draw_curves(runs, *axes[:2])
        _draw_split(runs, axes[2])
        axes[0].set_title(f"{mode.capitalize()} scaling")
    figure.savefig(path, dpi=110)


def _draw_curves(runs: pd.DataFrame, speed: Any, efficiency: Any) -> None:
    one, counts = runs[runs.workers == 1], sorted(set(runs.workers))
    ideal = {"color": "grey", "linestyle": "--", "label": "ideal"}
    speed.plot(counts, [one.samples_per_second.iloc[0] * count for count in counts], **ideal)
    efficiency.axhline(100, **ideal)
    for strategy, own in runs[runs.workers > 1].groupby("strategy", sort=False):
        line = pd.concat([one, own])
        error = line.samples_per_second * line.relative_error
        label = str(strategy).replace("$", r"\$")
        speed.errorbar(line.workers, line.samples_per_second, error, marker="o", label=label)
        efficiency.plot(line.workers, 100 * line.efficiency, marker="o")
    for axes, label in ((speed, "samples per second"), (efficiency, "efficiency, %")):
        axes.set_xscale("log", base=2)
        axes.set_xticks(counts, map(str, counts))
        axes.set(xlabel="workers", ylabel=label, ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.grid(alpha=0.3)
    speed.legend()


def _draw_split(runs: pd.DataFrame, axes: Any) -> None:
    split = pd.DataFrame({part: 1000 * runs[f"{part}_seconds"] for part in PARTS})
    split.index = runs.strategy.str.replace("$", r"\$") + ", " + runs.workers.astype(str)
    split.plot.barh(ax=axes, stacked=True, width=0.8, color=["#e69f00", "#555555", "#56b4e9"])
    axes.invert_yaxis()
    axes.set_xlabel("milliseconds per update")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)


def _is_within_noise(a: Mapping[Any, Any], b: Mapping[Any, Any]) -> bool:
    apart = abs(math.log(a["samples_per_second"] / b["samples_per_second"]))
    return apart <= 2 * math.hypot(a["relative_error"], b["relative_error"])

"""What is known of a trial."""

import statistics
from dataclasses import dataclass, field
from typing import Any

UNFINISHED, COMPLETE, PRUNED, FAILED = "unfinished", "complete", "pruned", "failed"

Curve = list[tuple[int, float]]
"""Each measurement of the metric, after so many updates."""


@dataclass
class Record:
    number: int
    values: dict[str, Any]
    """The parameters, by name."""
    state: str = UNFINISHED
    curves: list[Curve] = field(default_factory=list)
    """One for each fold that has run, or one."""
    cause: str = ""
    seconds: float = 0.0
    settled: dict[str, Any] = field(default_factory=dict)
    """Settings that the job left open, as the trial had them."""
    repeats: int | None = None
    """The failed trial of which this is another attempt."""

    @property
    def scores(self) -> list[float]:
        """The last value of each curve."""
        return [curve[-1][1] for curve in self.curves] if self.state in (COMPLETE, PRUNED) else []

    @property
    def score(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None

    def shown_score(self) -> str:
        spread = "" if self.spread is None else f" ± {self.spread:.2g}"
        return "" if self.score is None else f"{self.score:.5g}{spread}"


def ranked(records: list[Record], sign: int) -> list[Record]:
    """The trials that have ended, best first: the complete, the pruned by length, the failed."""

    def key(record: Record) -> tuple[int, int, float]:
        length = len(record.curves[0]) if record.state == PRUNED else 0
        return (COMPLETE, PRUNED, FAILED).index(record.state), -length, sign * (record.score or 0)

    return sorted((record for record in records if record.state != UNFINISHED), key=key)


def best_of(records: list[Record], sign: int) -> Record | None:
    """Of the complete trials. A tie goes to the earlier one."""
    return next((record for record in ranked(records, sign) if record.state == COMPLETE), None)


def shown(value: Any, digits: int = 4) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)

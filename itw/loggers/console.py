"""A line on standard output for each item."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from typing import Any

from itw.loggers.tracker import Tracker


class ConsoleLogger(Tracker):
    """Prints what is logged, and stores nothing."""

    def _open(self, name: str, saved: Mapping[str, Any] | None) -> None:
        self._worker = "" if self.log_on_workers == 0 else f"[worker {self.worker_rank}] "

    def _write(
        self, kind: str, identifier: str, value: Any, step: int | None, **options: Any
    ) -> None:
        if kind == "watch":
            return
        if kind == "metric":
            shown = f"{value:.6g}"
        elif kind in ("dict", "param"):
            shown = json.dumps(value, ensure_ascii=False)
        else:
            shown = f"({kind})" if kind in ("image", "figure") else str(value)
        when = "" if step is None else f"step {step}: "
        # One write, so that lines from several workers do not interleave.
        sys.stdout.write(f"{self._worker}{when}{identifier} = {shown}\n")
        sys.stdout.flush()

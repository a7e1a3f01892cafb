"""One line of strict JSON for each item."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from itw.loggers.folder import FolderTracker
from itw.loggers.items import plain

LOG = "log.jsonl"


class JSONLinesLogger(FolderTracker):
    """Writes log.jsonl. Pictures and artifacts are files beside it, which their lines name."""

    subfolder = "jsonl"
    journals = LOG

    def _begin(self, name: str) -> None:
        self._log = self._journal(LOG)

    def _write(
        self, kind: str, identifier: str, value: Any, step: int | None, **options: Any
    ) -> None:
        if kind == "watch":
            return
        if kind in ("image", "figure"):
            value = self._put_picture(identifier, value, step)
        elif kind == "artifact":
            value = self._put_artifact(identifier, value)
        self._log.write(
            line(kind, identifier, step, value=plain(value), time=round(time.time(), 3))
        )

    def _recover(self, path: Path) -> tuple[int, Iterable[tuple[str, str, int]]]:
        return recover(path)


def line(kind: str, identifier: str, step: int | None, **rest: Any) -> bytes:
    row = {"step": step, "kind": kind, "identifier": identifier, **rest}
    return json.dumps(row, allow_nan=False).encode() + b"\n"


def read_rows(path: Path) -> tuple[int, list[dict[str, Any]]]:
    """The size of a log's whole lines, and those lines. A killed job may have left half of one."""
    data = path.read_bytes()
    size = data.rfind(b"\n") + 1
    return size, [json.loads(text) for text in data[:size].splitlines() if text.strip()]


def recover(path: Path) -> tuple[int, list[tuple[str, str, int]]]:
    size, rows = read_rows(path)
    return size, [(row["kind"], row["identifier"], row["step"]) for row in rows]

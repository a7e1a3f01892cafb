"""A run is one trial, or one fold of it. Its folder is how the search and its workers talk."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from itw.checkpoint.folders import lock, write_whole
from itw.errors import CheckpointError
from itw.tools.sweep.records import Curve

WORKER = "itw.tools.sweep.worker"
TRIALS = "trials"
FOLDER = "ITW_SWEEP_RUN"
"""Names the run for a forked worker, which has no arguments or output of its own."""


class Ending(NamedTuple):
    """How a run's processes ended, for the case that they left no word."""

    description: str = ""
    was_stopped: bool = False
    """Whether someone ended them on purpose, which says nothing about the trial."""


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.job_file, self.log = folder / "job.yaml", folder / "output.log"

    @classmethod
    def of(cls, search: Path, number: int, fold: int | None) -> "Run":
        return cls(search / TRIALS / f"{number:04d}" / ("" if fold is None else f"fold-{fold}"))

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        write_whole(self.folder / f"{name}.json", json.dumps(content))

    def read(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        # Listing the folder makes a network file system look again.
        if not self.folder.is_dir() or f"{name}.json" not in os.listdir(self.folder):
            return {}
        return dict(json.loads((self.folder / f"{name}.json").read_bytes()))

    def forget(self, pattern: str) -> None:
        for file in self.folder.glob(f"{pattern}.json"):
            file.unlink(missing_ok=True)

    @property
    def curve(self) -> Curve:
        return list(self.read("progress").get("curve", []))

    @property
    def first_error(self) -> dict[str, Any]:
        """The other workers' errors are echoes of it."""
        errors = [self.read(file.stem) for file in self.folder.glob("error-*.json")]
        return min(errors, key=lambda error: error["time"], default={})

    @property
    def last_words(self) -> str:
        """The first complaint near the end of the log, or else its last line."""
        ending = self.log.read_bytes()[-3000:] if self.log.exists() else b""
        lines = ending.decode(errors="replace").strip().splitlines() or [""]
        return next((line for line in lines if re.search("[Ee]rror:", line)), lines[-1]).strip()

    def is_live(self) -> bool:
        """Whether a main worker holds it, such as one that an earlier command has left behind."""
        try:
            if self.folder.exists():
                lock(self.folder).close()
        except CheckpointError:
            return True
        return False

"""Where checkpoints live: `LOCATION/run-0002/000007-step120-best`.

A checkpoint's serial number gives its order in the run, and its labels say why it was saved.
"""

import contextlib
import errno
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from itw.checkpoint.remote import markers
from itw.checkpoint.remote.urls import Given, Place, Url, place
from itw.errors import CheckpointError, ConfigurationError

PARTIAL = ".partial"
RANKED = frozenset({"best", "top"})
"""The labels of checkpoints that are saved for their scores."""
_RUN = re.compile(r"run-(\d+)")
_ENTRY = re.compile(r"(\d+)-step(\d+)-(?:named-(.+)|([a-z-]+))")
ORIGIN = "resumed-from.txt"
JOB = "job.txt"


@dataclass(frozen=True)
class Entry:
    """A finished checkpoint, as its folder's name describes it."""

    path: Place
    serial: int
    step: int
    labels: tuple[str, ...]
    name: str | None
    """Set if the user saved it by name."""


def entry_name(serial: int, step: int, labels: list[str], name: str | None) -> str:
    """The name of a checkpoint's folder."""
    return f"{serial:06d}-step{step}-" + (f"named-{name}" if name else "-".join(labels))


def check_name(name: object) -> str:
    """A user's name for a checkpoint as text, or a `ConfigurationError` if it cannot be one."""
    text = str(name)
    if not re.fullmatch(r"\w[\w.=+ -]{0,150}", text) or text.endswith(PARTIAL):
        raise ConfigurationError(
            f"{text!r} cannot name a checkpoint. Use letters, digits, spaces and . _ = + -"
        )
    return text


def runs(location: Place) -> list[Place]:
    """Oldest first."""
    found = [(int(m[1]), path) for path in _children(location) if (m := _RUN.fullmatch(path.name))]
    return [path for _, path in sorted(found)]


def entry_at(path: Place) -> Entry | None:
    if not (match := _ENTRY.fullmatch(path.name)):
        return None
    return Entry(path, int(match[1]), int(match[2]), tuple((match[4] or "").split("-")), match[3])


def in_order(checkpoints: Iterable[Place]) -> list[Entry]:
    """Newest first."""
    return sorted(filter(None, map(entry_at, checkpoints)), key=lambda entry: -entry.serial)


def entries(run: Place) -> list[Entry]:
    """The finished checkpoints of a run, newest first."""
    return in_order(path for path, is_finished in _survey(run) if is_finished)


def unfinished(run: Place) -> list[Place]:
    """The folders of saves or removals that were cut short."""
    return sorted((path for path, is_finished in _survey(run) if not is_finished), key=str)


def next_serial(run: Place) -> int:
    """A serial number above every one in the run, finished or not."""
    serials = (re.match(r"\d+", path.name) for path in _children(run))
    return 1 + max((int(serial[0]) for serial in serials if serial), default=0)


def origin(run: Place) -> Place | None:
    """The checkpoint elsewhere that this run started from."""
    file = run / ORIGIN
    return place(file.read_text().rstrip("\n")) if file.exists() else None


def sign(run: Path, job: str) -> None:
    """Note which batch job is writing to a run, so that it finds the run again when restarted."""
    write_whole(run / JOB, job)


def is_signed(run: Place) -> bool:
    return (run / JOB).exists()


def signed_by(run: Place, job: str) -> bool:
    """Whether this batch job was the last to write to the run."""
    return is_signed(run) and (run / JOB).read_text() == job


def resolve(given: Given) -> Place:
    """A checkpoint's folder. Also takes a run or location, alone or plus `/best` or `/NAME`."""
    path = place(given)
    if path.is_file() and (path.parent / "manifest.json").exists():
        return _shown(path.parent)
    if _ENTRY.fullmatch(path.name) and path.is_dir() or (path / "manifest.json").exists():
        return _shown(path)
    folder, wanted = (path, "last") if path.is_dir() else (path.parent, path.name)
    saved = next(filter(None, map(entries, [folder, *reversed(runs(folder))])), [])
    named = [entry for entry in saved if entry.name == wanted and not path.is_dir()]
    labelled = [entry for entry in saved if wanted == "last" or wanted in entry.labels]
    if found := named or labelled:
        return found[0].path
    if path.is_dir() and any(name.endswith(".safetensors") for name in names_in(folder)):
        return _shown(path)  # It has lost its manifest, and opening it will say so.
    known = sorted({entry.name for entry in saved if entry.name} | {"last"} if saved else ())
    hint = f" {saved[0].path.parent} has: {', '.join(known)}." if saved else ""
    raise CheckpointError(f"There is no checkpoint at {path}.{hint}")


def new_run(location: Path, started_from: Place | None) -> Path:
    """Make the next run's folder. Earlier runs are never touched."""
    location.mkdir(parents=True, exist_ok=True)
    earlier = runs(location)
    number = int(earlier[-1].name.removeprefix("run-")) if earlier else 0
    while True:
        number += 1
        run = location / f"run-{number:04d}"
        with contextlib.suppress(FileExistsError):  # Another job was quicker.
            run.mkdir()
            break
    if started_from:
        write_whole(run / ORIGIN, f"{started_from.resolve()}\n")
    sync(location)
    return run


def lock(run: Path) -> IO[str]:
    """Keep a second job from continuing this run. The lock ends with the file or the process."""
    file = (run / ".lock").open("w")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Other errors mean that this file system has no locks, as many cluster ones do not.
        if error.errno in (errno.EACCES, errno.EAGAIN):
            file.close()
            raise CheckpointError(
                f"Another job is still writing to {run}. Wait for it, or use another "
                "checkpoints_location."
            ) from None
    return file


def prune(run: Path, keep: int | None) -> None:
    for entry in displaced(entries(run), keep):
        # Renamed first, so that a half-removed one is never taken for a damaged one.
        shutil.rmtree((run / entry.path.name).rename(f"{entry.path}{PARTIAL}"))


def displaced(newest_first: list[Entry], keep: int | None) -> list[Entry]:
    """Best checkpoints that others have bettered, and all but the newest `keep` regular ones."""
    automatic = [entry for entry in newest_first if not entry.name]
    best = _still_ranked([entry for entry in automatic if RANKED.intersection(entry.labels)])
    regular = [entry for entry in automatic if not RANKED.issuperset(entry.labels)][:keep]
    kept = {entry.path.name for entry in best + regular}
    return [entry for entry in automatic[1:] if entry.path.name not in kept]


def may_displace(checkpoint: Path, keep: int | None) -> bool:
    """Whether a run that was pruned before this checkpoint may need pruning again."""
    entry = entry_at(checkpoint)
    return keep is not None or entry is None or not RANKED.isdisjoint(entry.labels)


def _still_ranked(ranked: list[Entry]) -> list[Entry]:
    """By the newest one's own ranking, so none goes before what displaces it is on the disk."""
    if not any("top" in entry.labels for entry in ranked):
        return ranked[:1]
    try:
        cursor = json.loads((ranked[0].path / "manifest.json").read_bytes())["run"]["cursor"]
        steps = {each["step"] for each in cursor["ranking"]}
    except (OSError, ValueError, LookupError, TypeError):
        return ranked
    # A run that fell back to an earlier checkpoint has some steps twice.
    newest = {entry.step: entry for entry in reversed(ranked)}
    best = [entry for entry in ranked if "best" in entry.labels][:1]
    return best + [entry for step, entry in newest.items() if step in steps]


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A path to write to in place of `file`, which is then either whole or absent, and on disk."""
    scratch = file.with_name(f".{file.name}.tmp")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(file)
    finally:
        scratch.unlink(missing_ok=True)


def write_whole(file: Path, text: str) -> None:
    """Write a text file so that it is either whole or absent, and on disk."""
    with replacing(file) as scratch:
        scratch.write_text(text, encoding="utf-8")


def sync(path: Path) -> None:
    """Wait until a file or a folder's listing is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def names_in(folder: Place) -> list[str]:
    """Those of its files and folders; none if there is no such folder."""
    if isinstance(folder, Url):
        return list(folder.listing())
    return [path.name for path in folder.glob("*")]


def is_unfinished(checkpoint: Place) -> bool:
    """Whether it is in a store, and is still being uploaded or has been pruned."""
    return isinstance(checkpoint, Url) and not markers.is_finished(checkpoint.listing())


def _shown(checkpoint: Place) -> Place:
    if is_unfinished(checkpoint):
        raise CheckpointError(
            f"There is no checkpoint at {checkpoint}: its upload has not ended, or it is being "
            "removed. Give the run's URL for its newest."
        )
    return checkpoint


def _survey(run: Place) -> Iterable[tuple[Place, bool]]:
    if isinstance(run, Url):
        return markers.survey(run).items()
    return [(path, not path.name.endswith(PARTIAL)) for path in _children(run)]


def _children(folder: Place) -> list[Place]:
    if isinstance(folder, Url):
        return [folder / name for name, each in folder.listing().items() if each.is_dir]
    if not folder.is_dir():
        return []
    # The listing tells folders from files, where a stat each would go to a cluster's file server.
    with os.scandir(folder) as listing:
        return [folder / each.name for each in listing if each.is_dir()]

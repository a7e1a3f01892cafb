"""Claim a search's folder, and make sure that what it holds is the same search."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from itw.checkpoint.folders import lock
from itw.errors import CheckpointError, ConfigurationError
from itw.messages import notice
from itw.tools.sweep.journal import FILE, Journal
from itw.tools.sweep.results import BEST, PAGE, TABLE
from itw.tools.sweep.runs import TRIALS, Run

_WRITTEN = (TRIALS, TABLE, BEST, PAGE, "function.py", "function.pickle")


@contextlib.contextmanager
def claimed(folder: Path, goal: str, definition: Mapping[str, Any]) -> Iterator[Journal]:
    if folder.exists() and not folder.is_dir():
        raise ConfigurationError(f"{folder} is a file. Name a folder in --output.")
    foreign = [name for name in _WRITTEN if (folder / name).exists()]
    if foreign and not (folder / FILE).exists():
        raise ConfigurationError(
            f"{folder} holds {foreign[0]}, but no search's {FILE}. Choose another --output."
        )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = lock(folder)
    except CheckpointError:
        raise ConfigurationError(
            f"Another search is running in {folder}. For more trials at once, use --parallel."
        ) from None
    with held:
        yield _journal_for(folder, goal, json.loads(json.dumps(definition)))


def _journal_for(folder: Path, goal: str, now: dict[str, Any]) -> Journal:
    journal = Journal(folder, goal)
    before = journal.remember("definition", now)
    # As text, since NaN does not equal itself.
    text = functools.partial(json.dumps, sort_keys=True)
    changed = [key for key in before | now if text(before.get(key)) != text(now.get(key))]
    if not changed:
        return journal
    is_live = any(Run(plan.parent).is_live() for plan in folder.glob(f"{TRIALS}/**/plan.json"))
    if is_live or any(record.scores for record in journal.records()):
        raise ConfigurationError(
            f"{folder} holds a search that differs from this one in: {', '.join(changed)}. Their "
            "scores cannot be compared, so choose another --output."
        )
    # This is how a mistake in the job or the sweep file gets corrected.
    aside = next(path for n in count(1) if not (path := folder / f"earlier-{n}").exists())
    aside.mkdir()
    for name in (*_WRITTEN, FILE):
        with contextlib.suppress(FileNotFoundError):
            (folder / name).rename(aside / name)
    notice(f"The earlier search in {folder} differed and had no score, so it is now in {aside}.")
    return _journal_for(folder, goal, now)

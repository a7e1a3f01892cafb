"""Which run a job continues, and that run's folder: its lock, its checkpoints and its files."""

import contextlib
import functools
import json
import math
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from itw.checkpoint import finding, folders
from itw.checkpoint.identity import JOB_FILE, HasWork, Job, choose, job_in
from itw.checkpoint.reading import Checkpoint
from itw.checkpoint.remote.urls import Given, Place, is_url, place
from itw.checkpoint.writing import Contents, Writer
from itw.cluster.launcher import job_identity
from itw.errors import CheckpointError, ConfigurationError
from itw.messages import notice, warn
from itw.strategies.collectives import Collectives
from itw.strategies.shards import Shard

_WAIT_FOR_CALLERS = 5.0
_trained_here: dict[Place, bool] = {}
"""The runs that this process has written to, and whether it did so as a restartable job."""


class CheckpointManager:
    """Writes to a file system. `RemoteManager` overrides that half, and finds runs alike."""

    def __init__(self, peers: Collectives, location: Place | None, keep: int | None) -> None:
        self._peers = peers
        self.location = location
        self.folder: Place | None = None
        self.writers = peers.global_world_size()
        """How many workers share the writing of a checkpoint."""
        self.before_close: list[Callable[[], None]] = []
        """Each has a last chance to write its file, after an error too."""
        self._writer = Writer(peers, keep)
        self._lock: IO[str] | None = None
        self._serial = 0
        self._json_files: dict[str, Any] = {}
        self._sharded = self._restartable = False
        self.differences: list[str] = []
        """How the job differs from the one whose run it continues, or has passed over."""
        self._rivals: list[Place] | None = None
        self._seen: list[Place] | None = None
        self._found: Checkpoint | None = None
        self._unsigned: Job | None = None
        self._latest = functools.cache(functools.partial(finding.latest, peers))

    @property
    def is_open(self) -> bool:
        """Whether the run has a folder to save to."""
        return bool(self._serial)

    def find(
        self, resume: Any, continue_job: bool, job: Job, has_work: HasWork
    ) -> Checkpoint | None:
        """The checkpoint to resume from. Sets `folder` if that run is to be continued in place."""
        peers, location, self._restartable = self._peers, self.location, continue_job
        runs = finding.on_main(peers, lambda: folders.runs(location)) if location else []
        if continue_job and (name := peers.broadcast_obj(job_identity())):
            # A restarted script reaches its trainers in the order in which they made their runs.
            own = (r for r in runs if folders.signed_by(r, name) and not _trained_here.get(r))
            checkpoint = self._choose(own, job, has_work)
            if self.folder:
                return checkpoint
            self.differences = []
        if resume is None:
            return None
        if resume != "auto":
            checkpoint = finding.open_whole(peers, resume)
            newest = finding.on_main(peers, lambda: runs and folders.entries(runs[-1])[:1])
            # From any other checkpoint the run branches, and must not mix with what came after.
            if newest and newest[0].path.resolve() == checkpoint.path.resolve():
                self.folder = runs[-1]
            self._rivals = None
            return checkpoint
        if location is None:
            raise ConfigurationError("resume='auto' needs a checkpoints_location to look in.")
        self._seen = runs
        if peers.is_main_worker and not runs:
            notice(f"There is no checkpoint in {location}, so the run starts from the beginning.")
        return self._choose(reversed(runs), job, has_work)

    def reconsider(
        self, found: Checkpoint | None, job: Job, has_work: HasWork
    ) -> Checkpoint | None:
        """Choose again among the runs that `find` could not tell apart, now that more is known."""
        if self.folder and self._rivals is not None:
            found = self._choose([self.folder, *self._rivals], job, has_work)
        if self.differences and not self.folder and self._peers.is_main_worker:
            notice(
                f"The runs in {self.location} are of other jobs (the newest differs in "
                f"{', '.join(self.differences)}), so this one starts from the beginning. To take "
                "one up anyway, give its folder as resume."
            )
        self._found = found
        self._latest.cache_clear()  # With the others go their downloads.
        return found

    def _choose(self, runs: Iterable[Place], job: Job, has_work: HasWork) -> Checkpoint | None:
        jobs, here = finding.on_main(
            self._peers, lambda: ({run: job_in(run) for run in runs}, set(_trained_here))
        )
        self._rivals = [run for run, other in jobs.items() if other and not job.differences(other)]
        self.folder, self.differences = choose(job, jobs, self._latest, has_work, here)
        return self._latest(self.folder) if self.folder else None

    @contextlib.contextmanager
    def open_named(self, name: Given) -> Iterator[Checkpoint]:
        """One of this run's checkpoints by its name or label, or any by its path."""
        path, folder = place(name), self.folder or self.location
        if folder and isinstance(path, Path) and len(path.parts) == 1 and not path.is_dir():
            path = folder / path
        # A download has a limit of its own.
        with self._peers.long_task() if is_url(path) else contextlib.nullcontext():
            yield finding.open_whole(self._peers, path)

    def open(self, resumed_from: Place | None, job: Job, *, sharded: bool) -> None:
        """Claim the run's folder, and find out now whether all workers can write to it."""
        peers, self._sharded, continued = self._peers, sharded, self.folder
        self._unsigned = job
        self.folder, self._serial, probe = finding.on_main(peers, lambda: self._claim(resumed_from))
        self._writer.open()
        visible = all(peers.allgather_obj(_appears(probe)))
        finding.on_main(peers, probe.rmdir)
        if not visible and sharded:
            raise CheckpointError(
                f"Not every worker can see {self.folder}, and each must write its own shard. "
                "Use a shared file system, or set checkpoints_location=None."
            )
        if not visible:
            self.writers = 1
        # A new run writes its own, so that no run depends on the state of another's files.
        if (found := self._found) and peers.is_main_worker and self.holds(found.path):
            self._writer.frozen.remember(
                self._local / found.path.name, found.tensors, found.sums, found.lost
            )
        if not continued:  # Another job's run stays that job's until this one has added to it.
            self._sign()

    def require_space(self, contents: Contents) -> None:
        """A collective: fail now rather than at the first save."""
        needed, folder = sum(self._peers.allgather_obj(self._new_bytes(contents))), self._local
        if (free := finding.on_main(self._peers, lambda: shutil.disk_usage(folder).free)) < needed:
            raise CheckpointError(
                f"{folder} has {free / 2**20:.0f} MB free, and the weights alone take "
                f"{needed / 2**20:.0f} MB. Free some space, or change checkpoints_location."
            )

    def holds(self, checkpoint: Place) -> bool:
        return self.folder is not None and checkpoint.resolve().parent == self.folder.resolve()

    def writers_outside_run(self) -> int:
        """After a run, the other workers are waited for only if their shards are needed."""
        if self._sharded and not self._peers.job.everyone_arrives(_WAIT_FOR_CALLERS):
            raise CheckpointError(
                "The optimizer state is sharded, so call save_checkpoint on every worker."
            )
        return self.writers if self._sharded else 1

    def prepare(self, contents: Contents) -> None:
        """Get the memory for the run's first save in the background, if it will be like these."""
        if self._peers.global_rank() < self.writers:
            self._writer.prepare(self._new_shards(contents))

    def write(
        self,
        contents: Contents,
        writers: int,
        step: int,
        labels: list[str],
        name: str | None,
        *,
        final: bool = False,
    ) -> None:
        """Start on the next checkpoint, in the background. Call `finish` before another."""
        entry = folders.entry_name(self._serial, step, labels, name)
        self._serial += 1
        self._sign()
        self._start_writing(entry, contents, writers, final)

    def finish(self, *, wait: bool) -> list[Place]:
        """The checkpoints that have been completed since the last call. Raises if one failed."""
        return [path] if (path := self._writer.finish(wait=wait)) else []

    def flush(self) -> None:
        """After `finish`, wait until what has been written is at the location."""

    def write_json(self, name: str, content: Any) -> None:
        if self.folder and self.is_open and self._peers.is_main_worker:
            self._json_files[name] = content
            self.write_file(name, json.dumps(_strict(content), indent=1).encode())

    def write_file(self, name: str, data: bytes) -> None:
        """Keep a file beside the checkpoints. The run can do without it."""
        if self.folder and self._peers.is_main_worker:
            try:
                self._write_file(name, data)
            except OSError as error:
                warn(f"Could not write {self.folder / name} ({error}).")

    def remake_if_deleted(self) -> bool:
        """On the main worker, make the run's folder again if it is gone, and say if it was."""
        try:
            if not (self.folder and self._lock and self._was_deleted()):
                return False
            self._lock.close()
            self._local.mkdir(parents=True, exist_ok=True)
            self._lock = folders.lock(self._local)
            folders.sign(self._local, job_identity())
        except OSError as error:
            raise CheckpointError(
                f"{self.folder} is gone, and cannot be made again ({error}). Fix it, or change "
                "checkpoints_location."
            ) from None
        warn(
            f"{self.folder} was deleted during the run, and has been made again. The checkpoints "
            "that it held are lost, the best one included."
        )
        for name, content in self._json_files.items():
            self.write_json(name, content)
        return True

    def close(self, *, failed: bool) -> None:
        try:
            while self.before_close:
                self.before_close.pop()()
            # A save that is under way holds good state, so it gets a moment even after an error.
            self._writer.finish(timeout=2.0 if failed and self._peers.is_distributed else None)
        except Exception:
            if not failed:
                raise
        finally:
            self._writer.free()
            if self._lock:
                self._lock.close()

    @property
    def _local(self) -> Path:
        assert isinstance(self.folder, Path)
        return self.folder

    def _new_shards(self, contents: Contents) -> dict[str, Shard]:
        """What this worker writes for the run's first save."""
        found = self._found
        stored = found.tensors if found and self.holds(found.path) else {}
        new = {k: s for k, s in contents.frozen.items() if "digest" not in stored.get(k, ())}
        return contents.shards | new

    def _new_bytes(self, contents: Contents) -> int:
        return sum(shard.tensor.nbytes for shard in self._new_shards(contents).values())

    def _start_writing(self, entry: str, contents: Contents, writers: int, final: bool) -> None:
        self._writer.start(self._local / entry, contents, writers, final=final)

    def _write_file(self, name: str, data: bytes) -> None:
        if not self._was_deleted():  # Otherwise `remake_if_deleted` writes it.
            (self._local / name).parent.mkdir(exist_ok=True)
            with folders.replacing(self._local / name) as scratch:
                scratch.write_bytes(data)

    def _was_deleted(self) -> bool:
        if not self.folder or not self._lock or self._lock.closed:
            return False
        # The first alone would miss that another job has since made a folder of this name.
        return not (folders.is_signed(self.folder) and os.fstat(self._lock.fileno()).st_nlink)

    def _sign(self) -> None:
        if job := self._unsigned:
            self._unsigned = None
            self.write_json(JOB_FILE, asdict(job))

    def _claim(self, resumed_from: Place | None) -> tuple[Path, int, Path]:
        assert isinstance(self.location, Path)
        folder = self._local if self.folder else folders.new_run(self.location, resumed_from)
        self._lock = folders.lock(folder)
        self._note_claim(folder)
        folders.sign(folder, job_identity())
        serial = folders.next_serial(folder)
        for leftover in folders.unfinished(folder):
            shutil.rmtree(folder / leftover.name)
        probe = folder / f".probe-{uuid.uuid4().hex}"
        probe.mkdir()
        return folder, serial, probe

    def _note_claim(self, folder: Place) -> None:
        assert self.location is not None
        _trained_here[folder] = self._restartable
        others = {*folders.runs(self.location)} - {folder, *(self._seen or ())}
        if self._seen is not None and others:
            notice(
                f"Another job has just begun {max(others, key=str)}, and this one is in "
                f"{folder}. If the same job was started twice, end one."
            )


def _appears(path: Path) -> bool:
    # A network file system may show a new folder late.
    deadline = time.monotonic() + 5
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    return path.exists()


def _strict(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

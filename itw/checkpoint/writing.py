"""Write a checkpoint in the background, each worker its own share.

Each worker sends worker 0 a receipt, whatever became of its shard, and worker 0 renames the folder
once it has them all. Receipts go through the job's store: a full or deleted folder could not carry
them, and a collective from this thread could cross training's.
"""

import errno
import json
import math
import os
import shutil
import threading
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from itw import __version__
from itw.checkpoint import folders
from itw.checkpoint.copies import Copies
from itw.checkpoint.encoding import storable
from itw.checkpoint.frozen import FrozenFiles, Plan
from itw.checkpoint.json_rows import dumps_with
from itw.checkpoint.reading import (
    CHECKSUMS,
    FORMAT,
    FROZEN,
    MANIFEST,
    MAX_MANIFEST_BYTES,
    checksum,
    is_covered_once,
)
from itw.checkpoint.repairing import repair
from itw.cluster.activity import doing
from itw.errors import CheckpointError, NonFiniteError
from itw.strategies.collectives import Collectives
from itw.strategies.complex_weights import as_real
from itw.strategies.shards import Shard

_POLL_SECONDS = 0.005
_CHUNK_BYTES = 1 << 20  # torch's store takes no more than 8 MB at once.


class SaveLostError(CheckpointError):
    """A checkpoint was deleted under way, or shares a damaged file. The next may well succeed."""


@dataclass
class Contents:
    """What one worker contributes."""

    shards: dict[str, Shard] = field(default_factory=dict)
    frozen: dict[str, Shard] = field(default_factory=dict)
    """Written only if they have changed. Every worker has a sharded one, if only empty."""
    must_be_finite: set[str] = field(default_factory=set)
    tree: dict[str, Any] = field(default_factory=dict)
    """JSON. The workers' trees are merged into the manifest."""
    history: dict[str, str] = field(default_factory=dict)
    """Further members of the manifest's `run.cursor`, as JSON text. Only worker 0's count."""


class Writer:
    """Writes this worker's share of one checkpoint at a time, on a thread."""

    def __init__(self, peers: Collectives, keep: int | None) -> None:
        self._peers, self._rank, self._keep = peers, peers.global_rank(), keep
        self._shard_is_over, self._abandoned = threading.Event(), threading.Event()
        self._copies = Copies()
        self.frozen = FrozenFiles(peers)
        self._has_pruned = False
        self._thread: threading.Thread | None = None
        self._outcome: Path | BaseException | None = None

    def open(self) -> None:
        """A collective. Agree on a place for receipts that no earlier run has used."""
        place = self._peers.broadcast_obj(uuid.uuid4().hex)
        self._store: Any = dist.PrefixStore(place, self._peers.job.store)

    def prepare(self, shards: dict[str, Shard]) -> None:
        """Get the memory that `start` will copy these into, in the background."""
        self._copies.prepare({key: shard.tensor for key, shard in shards.items()})

    def start(self, target: Path, contents: Contents, writers: int, *, final: bool) -> None:
        """Copy the contents, and return while they are written. Call `finish` before the next.

        A collective if frozen weights are sharded. `final` says that no save can make up for it.
        """
        assert self._thread is None
        if self._rank >= writers:
            return
        plan = self.frozen.plan(_partial(target), contents.frozen, verify=final)
        frozen = {k: v for keys in plan.files for k, v in _parts(contents, keys).items()}
        self._copy(contents.shards | frozen)
        self._shard_is_over.clear()
        self._abandoned = threading.Event()
        arguments = target, contents, plan, writers
        self._thread = threading.Thread(
            target=self._run, args=arguments, name="itw-checkpoint", daemon=True
        )
        self._thread.start()

    def finish(self, *, wait: bool = True, timeout: float | None = None) -> Path | None:
        """The checkpoint that has been completed since the last call. Raises if it failed."""
        if self._thread is None or (self._thread.is_alive() and not wait):
            return None
        if timeout is None:
            self._shard_is_over.wait()
        with doing("receipts"):
            self._thread.join(timeout)
        self._abandoned.set()
        outcome, self._thread, self._outcome = self._outcome, None, None
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def free(self) -> None:
        """Release the memory that is kept for the next save."""
        self._copies.clear()

    def _copy(self, shards: dict[str, Shard]) -> None:
        self._copies.take({key: shard.tensor for key, shard in shards.items()})

    def _run(self, target: Path, contents: Contents, plan: Plan, writers: int) -> None:
        folder, abandoned = _partial(target), self._abandoned
        try:
            receipt = self._try_shard(folder, contents, plan, writers)
            keys = [f"{target.name}/{rank}" for rank in range(writers)]
            if self._rank == 0:
                others = [json.loads(self._receive(key, abandoned)) for key in keys[1:]]
                self._complete(target, plan, contents.history, [json.loads(receipt), *others])
            else:
                self._send(keys[self._rank], receipt)
            self._outcome = target
        except BaseException as error:
            if self._rank == 0:
                shutil.rmtree(folder, ignore_errors=True)
            self._outcome = _unwritable(target, error) if isinstance(error, OSError) else error

    def _describe(
        self, target: Path, plan: Plan, receipts: list[dict[str, Any]]
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """The manifest and the checksums, with the frozen weights that were not written."""
        manifest, sums = _merged(target, receipts)
        tensors = manifest["tensors"]
        for key, digest in plan.digests.items():
            tensors[key] = (tensors.get(key) or self.frozen.entries[key]) | {"digest": digest}
        return manifest, sums | plan.linked

    def _complete(
        self, target: Path, plan: Plan, history: dict[str, str], receipts: list[dict[str, Any]]
    ) -> None:
        manifest, sums = self._describe(target, plan, receipts)
        commit(target, manifest, history, sums, here=list(sums))
        damaged = [name for receipt in receipts for name in receipt["damaged"]]
        self.frozen.remember(target, manifest["tensors"], sums, damaged)
        if damaged:  # The checkpoint stays, since the rest of it is good.
            raise SaveLostError(
                f"{target / damaged[0]}, which the run's checkpoints share, is damaged. The next "
                "save repairs it, unless those weights have changed."
            )
        repair(target, self.frozen.damaged)
        self.frozen.damaged.clear()
        if not self._has_pruned or folders.may_displace(target, self._keep):
            folders.prune(target.parent, self._keep)
            self._has_pruned = True

    def _try_shard(self, folder: Path, contents: Contents, plan: Plan, writers: int) -> str:
        """Any failure goes into the receipt, so that worker 0 does not wait for this shard."""
        try:
            receipt = self._write_shard(folder, contents, plan)
            # A link must not pass on damage unseen.
            linked = [] if plan.is_verified else sorted(plan.linked)
            sharded = any(shard.start is not None for shard in contents.frozen.values())
            own = linked[self._rank :: writers] if sharded else linked
            return json.dumps(receipt | {"damaged": [n for n in own if _differs(folder, n, plan)]})
        except Exception as error:
            return json.dumps({"error": str(error) or repr(error)})
        finally:
            for key in contents.frozen.keys() - plan.recurring:
                self._copies.pop(key, None)
            self._shard_is_over.set()

    def _write_shard(self, folder: Path, contents: Contents, plan: Plan) -> dict[str, Any]:
        folder.mkdir(parents=True, exist_ok=True)
        copies, sums = self._copies, {}
        tensors: dict[str, Any] = {}
        for key in sorted(contents.must_be_finite & copies.keys()):
            if not _finite(copies[key]):
                return {"non_finite": key}
        if contents.shards:
            file = folder / f"shard-{self._rank:05d}.safetensors"
            sums[file.name] = _save({key: copies[key] for key in contents.shards}, file)
            tensors |= {key: _entry(shard, file) for key, shard in contents.shards.items()}
        for shards in filter(None, (_parts(contents, keys) for keys in plan.files)):
            # Flat, and named by its contents, so that a repair can make the very same file.
            scratch = folder / f".{FROZEN}{self._rank:05d}.tmp"
            found = _save({key: copies[key].view(-1) for key in shards}, scratch)
            file = scratch.rename(folder / f"{FROZEN}{self._rank:05d}-{found[:16]}.safetensors")
            sums[file.name] = found
            tensors |= {key: _entry(shard, file) for key, shard in shards.items()}
        return {"sums": sums, "tensors": tensors, "tree": contents.tree}

    def _send(self, key: str, receipt: str) -> None:
        for at in range(0, len(receipt), _CHUNK_BYTES):
            self._store.append(key, receipt[at : at + _CHUNK_BYTES])
        self._store.set(f"{key}/sent", "1")

    def _receive(self, key: str, abandoned: threading.Event) -> bytes:
        # If that worker has died or stalled, the watchdog ends this one.
        # A blocking read would keep the main thread from using the store.
        while not self._store.check([f"{key}/sent"]):
            if abandoned.wait(_POLL_SECONDS):
                raise CheckpointError("The run ended before every worker had written its shard.")
        receipt = self._store.get(key)
        for each in (key, f"{key}/sent"):
            self._store.delete_key(each)
        return receipt


def _partial(target: Path) -> Path:
    return target.with_name(target.name + folders.PARTIAL)


def _parts(contents: Contents, keys: list[str]) -> dict[str, Shard]:
    """This worker's parts of these frozen weights."""
    shards = ((key, contents.frozen.get(key)) for key in keys)
    return {key: shard for key, shard in shards if shard and shard.tensor.numel()}


def _save(tensors: dict[str, Tensor], file: Path) -> str:
    """Returns the checksum, once the file is on the disk."""
    save_file(storable(tensors), file)
    file.chmod(file.parent.stat().st_mode & 0o666)  # It is made readable by its owner only.
    folders.sync(file)
    return checksum(file)


def _differs(folder: Path, name: str, plan: Plan) -> bool:
    try:
        return checksum(folder / name) != plan.linked[name]
    except OSError as error:
        if error.errno == errno.EIO:  # A bad sector, which a new file avoids.
            return True
        raise


def _entry(shard: Shard, file: Path) -> dict[str, Any]:
    part = {"file": file.name, "start": shard.start or 0, "count": shard.tensor.numel()}
    dtype = str(shard.tensor.dtype).removeprefix("torch.")
    return {"dtype": dtype, "shape": list(shard.shape), "part": part}


def _finite(tensor: Tensor) -> bool:
    tensor = as_real(tensor)
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return all(map(math.isfinite, tensor.aminmax()))  # Unlike isfinite, it allocates nothing.


def _merged(target: Path, receipts: list[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, str]]:
    """The manifest and the checksums of what the workers have written."""
    manifest: dict[str, Any] = {"format": FORMAT, "itw": __version__}
    tensors: dict[str, Any] = {}
    sums: dict[str, str] = {}
    for rank, receipt in enumerate(receipts):
        if "non_finite" in receipt:
            raise NonFiniteError(
                f"{receipt['non_finite']} is not finite on worker {rank}, so {target.name} was not "
                "saved. Earlier checkpoints are whole; lower the learning rate and resume."
            )
        if "error" in receipt:
            raise _unwritable(target, f"worker {rank}: {receipt['error']}")
        _merge(manifest, receipt["tree"])
        sums |= receipt["sums"]
        for key, entry in receipt["tensors"].items():
            part = entry.pop("part")
            tensors.setdefault(key, entry | {"parts": []})["parts"].append(part)
    return manifest | {"tensors": tensors}, sums


def commit(
    target: Path,
    manifest: dict[str, Any],
    history: dict[str, str],
    sums: dict[str, str],
    here: list[str],
) -> None:
    """Give the folder its manifest and its name. `here` lists the files that it must hold."""
    folder = _partial(target)
    for key, entry in manifest["tensors"].items():
        if not is_covered_once(entry):
            raise CheckpointError(f"The workers' parts of {key} do not add up to the whole tensor.")
    text = dumps_with(manifest, {"run": {"cursor": history}})
    if len(text) > MAX_MANIFEST_BYTES:
        raise CheckpointError(
            f"The manifest of {target.name} would be over the limit of {MAX_MANIFEST_BYTES:,} "
            "bytes. Have state_dict() return long lists as tensors."
        )
    folders.write_whole(folder / MANIFEST, text)
    sums[MANIFEST] = checksum(folder / MANIFEST)
    folders.write_whole(folder / CHECKSUMS, "".join(f"{s}  {name}\n" for name, s in sums.items()))
    folders.sync(folder)
    for name in (*here, MANIFEST):
        (folder / name).stat()  # Raises if it has been deleted since it was written.
    folder.rename(target)
    folders.sync(target.parent)


def _merge(tree: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if isinstance(tree.get(key), dict):
            _merge(tree[key], value)
        else:
            tree[key] = value


def _unwritable(target: Path, cause: object) -> CheckpointError:
    # By its text, since the cause may come from another worker, or from safetensors.
    if any(os.strerror(number) in str(cause) for number in (errno.ENOENT, errno.ESTALE)):
        return SaveLostError(f"{target} was deleted while it was being written ({cause}).")
    return CheckpointError(
        f"Could not write the checkpoint {target} ({cause}). Earlier checkpoints are whole. "
        "Free some space or fix the folder, then resume."
    )

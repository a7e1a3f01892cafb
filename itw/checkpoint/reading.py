"""Open a checkpoint, check that it is whole, and read parts of it."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from itw.checkpoint.encoding import decode
from itw.checkpoint.remote.staging import Downloads
from itw.checkpoint.remote.urls import Place, Url
from itw.errors import CheckpointError, DamagedCheckpointError
from itw.strategies.shards import Shard

FORMAT = 1
MANIFEST = "manifest.json"
CHECKSUMS = "SHA256SUMS"
FROZEN = "frozen-"
"""How the names of the files that a run's checkpoints share begin."""
SHARED_FOLDER = "frozen"
"""Where a run in a store, which has no links, keeps those files."""
MAX_MANIFEST_BYTES = 1 << 30
_MAX_CHECKSUMS_BYTES = 1 << 26
_SECTIONS = ("tensors", "modules", "optimizers", "objects", "run")
# What Python raises when parsed JSON has another form than the code expects.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
# Pages of a mapped file count as this process's memory until the file is closed.
_REOPEN_AFTER = 1 << 24
_SHARED = (
    " It holds frozen weights, and is a hard link that a run's checkpoints share. Restore it, or "
    "use resume='auto' with a model that has the same frozen weights. To keep a checkpoint apart "
    "from the others, copy it with `itw export --standalone`."
)
_SHARED_IN_STORE = _SHARED.replace("a hard link", "a file")


def checksum(file: Path) -> str:
    """A file's SHA-256, in hexadecimal."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def locate(folder: Place, name: str) -> Place:
    """Where one of a checkpoint's files is. A run that is copied from a store keeps its layout."""
    file, shared = folder / name, folder.parent / SHARED_FOLDER / name
    if not name.startswith(FROZEN) or file.exists():
        return file
    return shared if isinstance(folder, Url) or shared.exists() else file


def lists_file(folder: Place, name: str) -> bool:
    """Whether a checkpoint should have this file, without opening its manifest."""
    sums = folder / CHECKSUMS
    readable = sums.is_file() and sums.stat().st_size <= _MAX_CHECKSUMS_BYTES
    return readable and f"  {name}\n".encode() in sums.read_bytes()


def dtype_named(name: str, key: str) -> torch.dtype:
    """The dtype that a manifest gives the tensor `key`."""
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"{key} has a dtype that this torch lacks. Upgrade torch.")
    return dtype


def is_covered_once(entry: Mapping[str, Any]) -> bool:
    """Whether a tensor's parts hold each of its elements exactly once."""
    spans = sorted((part["start"], part["count"]) for part in entry["parts"])
    numbers = [*entry["shape"], *(number for span in spans for number in span)]
    if not all(type(number) is int and number >= 0 for number in numbers):
        return False
    end = 0
    for start, count in spans:
        if count and start != end:
            return False
        end += count
    return bool(end == math.prod(entry["shape"]))


class Checkpoint:
    """A checkpoint to read. Opening checks the manifest; `verify` checks the tensor files.

    Args:
        path: Its folder.
        key: For a URL. A node's readers that give the same one download each file once.

    Raises:
        CheckpointError: Its format is newer than this itw reads.
        DamagedCheckpointError: The manifest or its checksum is missing, altered or malformed.
    """

    def __init__(self, path: Place, key: str | None = None) -> None:
        self.path, self._key = path, key
        self._downloads: Downloads | None = None
        self._fetched: dict[str, Path] = {}
        self._checked: set[str] = set()
        self.lost: dict[str, DamagedCheckpointError] = {}
        """Damaged files of frozen weights, for which the model's own must stand in."""
        self._open_files: dict[str, Any] = {}
        self._bytes_read = 0
        try:
            self.sums = self._read_sums()
            self._check_sum(MANIFEST, MAX_MANIFEST_BYTES)
        except DamagedCheckpointError as error:
            if (version := self._claimed_format()) > FORMAT:
                raise DamagedCheckpointError(f"{error} Or else it {_too_new(version)}.") from None
            raise
        try:
            self.manifest = self._read_manifest()
            self.tensors: dict[str, Any] = self.manifest["tensors"]
            self._counts = self._counts_by_file()
            self.files = sorted(self._counts)
        except _MALFORMED:
            raise self._damaged(MANIFEST, "is not a readable manifest") from None

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Raise a `DamagedCheckpointError` unless these files, or all, are as the manifest says."""
        for name in self.files if names is None else names:
            self._check_sum(name)
            try:
                file = safe_open(self.file(name), "pt")
                for key, count in self._counts[name]:
                    self._check_count(name, key, math.prod(file.get_slice(key).get_shape()), count)
            except SafetensorError as error:
                raise self._damaged(name, f"cannot be read ({error})") from None

    def value(self, encoded: Any) -> Any:
        """Decode a part of the manifest, reading its tensors."""
        try:
            return decode(encoded, self.read)
        except _MALFORMED as error:
            raise self._damaged(MANIFEST, f"holds a malformed value ({error})") from error

    def shape(self, key: str) -> torch.Size:
        """The shape of a whole stored tensor."""
        return torch.Size(self.tensors[key]["shape"])

    def tensor_keys(self, module: str) -> dict[str, str]:
        """Where each tensor of a module's state dict is stored."""
        entries = self.manifest["modules"].get(module, {}).items()
        return {n: e["$tensor"] for n, e in entries if isinstance(e, dict) and "$tensor" in e}

    def dtype(self, key: str) -> torch.dtype:
        """The dtype of a stored tensor."""
        return dtype_named(self.tensors[key]["dtype"], key)

    def files_of(self, keys: Iterable[str]) -> list[str]:
        """The files that hold these tensors."""
        return sorted({part["file"] for key in keys for part in self.tensors[key]["parts"]})

    def is_lost(self, key: str) -> bool:
        """Whether a part of this tensor is in one of the `lost` files."""
        return any(part["file"] in self.lost for part in self.tensors[key]["parts"])

    def read(self, key: str) -> Tensor:
        """Read a whole tensor onto the CPU."""
        whole = torch.empty(self.shape(key), dtype=self.dtype(key))
        self.read_into(key, Shard(whole, whole.shape))
        return whole

    def read_into(self, key: str, shard: Shard) -> None:
        """Fill a shard from whichever parts overlap it, however the writers had cut the tensor."""
        if shard.columns:  # It is stored by rows.
            rows, width = shard.span.rows, shard.shape[1]
            block = torch.empty(len(rows), width, dtype=shard.tensor.dtype)
            self.read_into(key, Shard(block, shard.shape, rows.start * width))
            shard.tensor.copy_(block[:, shard.columns.start : shard.columns.stop].reshape(-1))
            return
        target, first = shard.tensor, shard.start or 0
        if target.numel() and first + target.numel() > self.shape(key).numel():
            raise CheckpointError(
                f"{key} has the shape {tuple(self.shape(key))} in {self.path}, too small for the "
                f"{tuple(shard.shape)} that is wanted. Use the model that the run was made with."
            )
        flat = target.view(-1) if target.is_contiguous() else target.new_empty(target.numel())
        for part in self.tensors[key]["parts"]:
            start = max(first, part["start"])
            stop = min(first + len(flat), part["start"] + part["count"])
            if start < stop:
                stored = self._stored(part["file"], key, part["count"]).view(-1)
                flat[start - first : stop - first] = stored[start - part["start"] :][: stop - start]
        if not target.is_contiguous():
            target.copy_(flat.view(target.shape))

    def file(self, name: str, most_bytes: float = math.inf) -> Path:
        """One of its files on this node's disk. A download lasts until `close`."""
        if name in self._fetched:
            return self._fetched[name]
        file = locate(self.path, name)
        try:
            if not file.is_file():  # Opening a named pipe would wait for ever.
                raise FileNotFoundError
            if (size := file.stat().st_size) > most_bytes:
                raise self._damaged(name, f"has {size:,} bytes, over the limit of {most_bytes:,}")
            return self._download(file) if isinstance(file, Url) else file
        except FileNotFoundError:
            raise self._damaged(name, "is missing") from None

    def close(self) -> None:
        """Let go of the mapped and the downloaded files. A later read opens them again."""
        self._unmap()
        if self._downloads:
            self._downloads.close()
        self._downloads, self._fetched, self._checked = None, {}, set()

    def _download(self, url: Url) -> Path:
        try:
            self._downloads = self._downloads or Downloads(self._key)
            return self._fetched.setdefault(url.name, self._downloads.fetch(url))
        except FileNotFoundError:
            raise
        except OSError as error:
            raise CheckpointError(f"Could not download {url}: {error}.") from None

    def _unmap(self) -> None:
        self._open_files.clear()
        self._bytes_read = 0

    def _stored(self, name: str, key: str, count: int) -> Tensor:
        if name in self.lost:
            raise self.lost[name]
        if self._bytes_read > _REOPEN_AFTER:
            self._unmap()
        try:
            if name not in self._open_files:
                if isinstance(self.path, Url) and name not in self._checked:
                    self._check_sum(name)  # Another worker's check was of another copy.
                self._open_files[name] = safe_open(self.file(name), "pt")
            tensor: Tensor = self._open_files[name].get_tensor(key)
        except (SafetensorError, FileNotFoundError) as error:
            raise self._damaged(name, f"cannot be read ({error})") from None
        self._check_count(name, key, tensor.numel(), count)
        self._bytes_read += tensor.nbytes
        if self._is_in_pairs(key):  # A copy, since the file is not aligned for so wide a type.
            return tensor.clone().view(-1).view(torch.complex128)
        return tensor

    def _is_in_pairs(self, key: str) -> bool:
        return bool(self.tensors[key]["dtype"] == "complex128")

    def _read_manifest(self) -> dict[str, Any]:
        wanted: set[str] = set()

        def note_keys(node: dict[str, Any]) -> dict[str, Any]:
            wanted.update(node[tag] for tag in ("$tensor", "$elementwise") if tag in node)
            return node

        manifest = json.loads(self.file(MANIFEST).read_bytes(), object_hook=note_keys)
        version = manifest["format"]
        if type(version) is int and version > FORMAT:
            raise CheckpointError(f"{self.path} {_too_new(version)}.")
        if version != FORMAT or not all(isinstance(manifest[name], dict) for name in _SECTIONS):
            raise ValueError
        if missing := wanted - manifest["tensors"].keys():
            raise self._damaged(MANIFEST, f"does not say where {min(missing)} is stored")
        return dict(manifest)

    def _counts_by_file(self) -> dict[str, list[tuple[str, int]]]:
        """How many elements of which tensors each file must hold."""
        counts: dict[str, list[tuple[str, int]]] = {}
        for key, entry in self.tensors.items():
            if not isinstance(entry["dtype"], str) or not is_covered_once(entry):
                raise self._damaged(MANIFEST, f"has parts of {key} that do not cover it once")
            for part in entry["parts"]:
                if part["file"] not in self.sums:
                    raise self._damaged(CHECKSUMS, f"does not list {part['file']}")
                counts.setdefault(part["file"], []).append((key, part["count"]))
        return counts

    def _claimed_format(self) -> int:
        """From the first bytes of a manifest that cannot be trusted, and so is not parsed."""
        most_bytes = MAX_MANIFEST_BYTES if isinstance(self.path, Url) else math.inf
        try:
            with self.file(MANIFEST, most_bytes).open("rb") as file:
                match = re.match(rb'{\s*"format":\s*(\d+)', file.read(64))
        except DamagedCheckpointError:
            return 0
        return int(match[1]) if match else 0

    def _check_sum(self, name: str, most_bytes: float = math.inf) -> None:
        if checksum(self.file(name, most_bytes)) != self.sums.get(name):
            raise self._damaged(name, f"does not match {CHECKSUMS}: it is cut short or altered")
        self._checked.add(name)

    def _check_count(self, name: str, key: str, found: int, listed: int) -> None:
        listed *= 1 + self._is_in_pairs(key)
        if found != listed:
            raise self._damaged(name, f"holds {found} elements of {key}, not {listed}")

    def _read_sums(self) -> dict[str, str]:
        lines = self.file(CHECKSUMS, _MAX_CHECKSUMS_BYTES).read_text(errors="replace").splitlines()
        # Only plain names, so that a checkpoint cannot point outside its folder.
        entries = [re.fullmatch(r"([0-9a-f]{64})  (\w[\w.-]*)", line) for line in lines]
        if not entries or None in entries:
            raise self._damaged(CHECKSUMS, "is not a list of checksums")
        return {entry[2]: entry[1] for entry in entries if entry}

    def _damaged(self, name: str, problem: str) -> DamagedCheckpointError:
        shared = _SHARED_IN_STORE if isinstance(self.path, Url) else _SHARED
        advice = shared if name.startswith(FROZEN) else ""
        return DamagedCheckpointError(f"{locate(self.path, name)} {problem}.{advice}")


def _too_new(version: int) -> str:
    return f"has format {version}, newer than this itw reads ({FORMAT}). Upgrade itw"

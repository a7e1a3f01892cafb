"""Write predictions as they come: a `.npy` file for each tensor, and JSON lines for the rest."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from itw.checkpoint.folders import PARTIAL
from itw.checkpoint.remote.urls import is_url
from itw.data.batches import tensors_in
from itw.errors import ConfigurationError, DataError

_OTHER_WAY = "or give `to` a function that writes each micro-batch's output"


def as_bytes(tensor: Tensor) -> memoryview:
    """A dense CPU tensor's values, in row-major order."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


@dataclass
class _File:
    stream: IO[bytes]
    row: tuple[np.dtype[Any], tuple[int, ...]] | None
    """The type and shape of an array's rows."""
    rows: int = 0

    def write_header(self) -> None:
        """NumPy leaves room in it for the count of rows to grow."""
        if self.row:
            dtype, shape = self.row
            header = {"descr": dtype.str, "fortran_order": False, "shape": (self.rows, *shape)}
            self.stream.seek(0)
            np.lib.format.write_array_header_1_0(self.stream, header)


class PredictionFiles:
    """The files get their names only once all are whole."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike) or is_url(folder):
            raise ConfigurationError(f"Give predict the path of a folder on a disk, {_OTHER_WAY}.")
        self._folder = Path(folder).expanduser().absolute()
        self._files: dict[str, _File] = {}

    def open(self) -> None:
        with self._explained():
            if self._folder.suffix in (".npy", ".jsonl"):
                raise ConfigurationError(
                    f"{self._folder.name} is a file's name, but predict writes a folder with a "
                    "file for each output. Leave the suffix out."
                )
            self._folder.mkdir(parents=True, exist_ok=True)
            if found := [f.name for f in self._folder.iterdir() if f.suffix in (".npy", ".jsonl")]:
                raise DataError(
                    f"{self._folder} already has {min(found)}. Give predict another folder, or "
                    "remove that file."
                )

    def add(self, output: Any) -> None:
        columns = list(_columns(output, ()))
        names = sorted(name for name, _ in columns)
        if names != sorted(self._files or set(names)):
            raise DataError(
                f"predict_step's output makes the files {', '.join(names)}, but each micro-batch "
                f"must make the same ones, once each. Change it, {_OTHER_WAY}."
            )
        with self._explained():
            for name, values in columns:
                self._append(name, values)

    def finish(self) -> None:
        with self._explained():
            for file in self._files.values():
                file.write_header()
                file.stream.flush()
                os.fsync(file.stream.fileno())
                file.stream.close()
            for name in self._files:
                self._partial(name).rename(self._folder / name)

    def discard(self) -> None:
        """Remove what has not been finished."""
        for name, file in self._files.items():
            with contextlib.suppress(OSError):  # A full disk has been reported already.
                file.stream.close()
            with contextlib.suppress(OSError):
                self._partial(name).unlink()

    def _append(self, name: str, values: Any) -> None:
        row = (values.dtype, values.shape[1:]) if isinstance(values, np.ndarray) else None
        if name not in self._files:
            self._files[name] = _File(self._partial(name).open("wb"), row)
            self._files[name].write_header()
        file = self._files[name]
        if row and file.row and row != file.row:
            raise DataError(
                f"{name} has rows of {file.row[0]} {list(file.row[1])}, and then of {row[0]} "
                f"{list(row[1])}. Pad them to one form, {_OTHER_WAY}."
            )
        file.rows += len(values)
        if row:
            file.stream.write(values.tobytes())
        else:
            file.stream.writelines(f"{json.dumps(v, default=_plain)}\n".encode() for v in values)

    def _partial(self, name: str) -> Path:
        return self._folder / (name + PARTIAL)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"Could not write the predictions to {self._folder} ({error}). Free some space, or "
                "give another folder."
            ) from None


def _columns(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """Each file's name, and the rows that this micro-batch adds to it."""
    name = ".".join(quote(str(key), safe=" ") for key in path) or "output"
    if isinstance(value, Tensor):
        has_no_twin = (
            value.is_floating_point() and value.itemsize <= 2 and value.dtype != torch.half
        )
        value = (value.float() if has_no_twin else value).to_dense().numpy(force=True)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        yield f"{name}.npy", np.atleast_1d(value)
    elif (members := _members(value)) is not None:
        for key, member in members.items():
            yield from _columns(member, (*path, key))
    elif value is not None:
        yield (
            f"{name}.jsonl",
            list(value) if isinstance(value, list | tuple | np.ndarray) else [value],
        )


def _members(value: Any) -> Mapping[Any, Any] | None:
    """None for a plain value, and for a list or tuple that has one for each sample."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and not all(isinstance(each, str | int | float) for each in value):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return dict(enumerate(value)) if isinstance(value, list) and tensors_in(value) else None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise DataError(
        f"predict_step returned a {type(value).__name__}, which JSON cannot hold. Return tensors, "
        f"numbers or text, {_OTHER_WAY}."
    )

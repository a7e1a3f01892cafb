"""Bring the workers' outputs together while they are computed, a few megabytes at a time."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from itw.checkpoint.finding import on_main
from itw.data.batches import concatenate, map_tensors, tensors_in, with_lists_joined
from itw.loop.prediction_files import PredictionFiles, as_bytes
from itw.strategies.collectives import Collectives

Round = list[tuple[int, Any]]
"""One worker's outputs of one round of micro-batches, each with its place in the data."""
Rounds = Generator[Round, None, None]
Destination = str | os.PathLike[str] | Callable[[Any], Any] | None

_EXCHANGE_BYTES = 4 << 20
_MOST_ROUNDS = 256
_TAKEN = torch.empty(0)


def deliver(peers: Collectives, rounds: Rounds, to: Destination) -> Any:
    """A collective. All of the outputs on every worker, or None if they are sent `to` somewhere."""
    if to is None:
        joined = Joined()
        _exchange(rounds, lambda own: _hand_over(peers.allgather_obj(own), joined.add))
        return joined.result()

    if callable(to):
        # It is called in the middle of the pass.
        take = torch.autocast(peers.device().type, enabled=False)(to)
        _exchange(rounds, lambda own: peers.broadcast_obj(_hand_over(peers.gather_obj(own), take)))
        return None
    files = PredictionFiles(to)

    def write(own: Round) -> int:
        everyone = peers.gather_obj(own)
        return on_main(peers, lambda: _hand_over(everyone, files.add))

    try:
        on_main(peers, files.open)
        _exchange(rounds, write)
        on_main(peers, files.finish)
    finally:
        files.discard()
    return None


def _exchange(rounds: Rounds, send: Callable[[Round], int]) -> None:
    """`send` tells every worker the bytes of all, so they agree on when to send next."""
    held: Round = []
    count, due = 0, 1
    with contextlib.closing(rounds):
        for own in rounds:
            held += own
            if (count := count + 1) == due:
                fitting = count * _EXCHANGE_BYTES // max(send(held), 1)
                held, count, due = [], 0, max(1, min(fitting, 2 * due, _MOST_ROUNDS))
    send(held)


def _hand_over(everyone: list[Round] | None, take: Callable[[Any], Any]) -> int:
    """In the data's order. Returns the bytes of their tensors."""
    placed = sorted((item for own in everyone or () for item in own), key=lambda item: item[0])
    size = sum(t.numel() * t.element_size() for _, output in placed for t in tensors_in(output))
    for _, output in placed:
        take(output)
    return size


class _Stored(NamedTuple):
    column: int
    dtype: torch.dtype
    shape: torch.Size
    offset: int


class Joined:
    """`concatenate`, a batch at a time, without ever holding both the batches and the whole.

    Each tensor goes onto the end of its column's `bytearray`, which grows without being copied.
    """

    def __init__(self) -> None:
        self._columns: dict[tuple[int, torch.dtype], bytearray] = {}
        self._batches: list[tuple[Any, list[_Stored | Tensor]]] = []
        """Each without its tensors, and where those are."""

    def add(self, batch: Any) -> None:
        places: list[_Stored | Tensor] = []

        def store(tensor: Tensor) -> Tensor:
            is_dense = tensor.layout == torch.strided and not (
                tensor.is_nested or tensor.is_quantized
            )
            if type(tensor) is Tensor and is_dense:
                column = self._columns.setdefault((len(places), tensor.dtype), bytearray())
                places.append(_Stored(len(places), tensor.dtype, tensor.shape, len(column)))
                column += as_bytes(tensor)
            else:
                places.append(tensor)
            return _TAKEN

        self._batches.append((map_tensors(batch, store), places))

    def result(self) -> Any:
        forms = {tuple(map(_form, places)) for _, places in self._batches}
        if len(forms) != 1 or not (form := forms.pop()) or None in form:
            return concatenate([self._filled(batch, places) for batch, places in self._batches])
        wholes = []
        for places in zip(*(places for _, places in self._batches), strict=True):
            rows = sum(place.shape[:1].numel() for place in places)
            wholes.append(places[0]._replace(shape=torch.Size([rows, *places[0].shape[1:]])))
        batches = [batch for batch, _ in self._batches]
        return with_lists_joined(self._filled(batches[0], wholes), batches)

    def _filled(self, batch: Any, places: Iterable[_Stored | Tensor]) -> Any:
        tensors = map(self._read, places)
        return map_tensors(batch, lambda _: next(tensors))

    def _read(self, place: _Stored | Tensor) -> Tensor:
        if isinstance(place, Tensor):
            return place
        column, dtype, shape, offset = place
        if not (count := shape.numel()):
            return torch.empty(shape, dtype=dtype)
        values = self._columns[column, dtype]
        tensor = torch.frombuffer(values, dtype=dtype, count=count, offset=offset).view(shape)
        # A small one can as well have memory of torch's own, which can be resized.
        return tensor.clone() if len(values) < _EXCHANGE_BYTES else tensor


def _form(place: _Stored | Tensor) -> tuple[torch.dtype, torch.Size] | None:
    return None if isinstance(place, Tensor) else (place.dtype, place.shape[1:])

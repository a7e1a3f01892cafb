"""Orders that are computed where they are read, so that a long epoch needs no index in memory."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from itw.data.seeds import derive_seed

LONGEST_LISTED = 10_000_000
"""A longer order is not drawn whole. Stored runs rely on this, and on `Shuffled`'s recipe."""

_ROUNDS = 8
_BLOCK = 1024  # So many places cost little more than one.


@dataclass
class InOrder:
    """`torch.arange(length)`, for slicing."""

    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, span: slice) -> Tensor:
        return torch.arange(*span.indices(self.length))


class Shuffled:
    """A permutation of `range(length)`, for slicing.

    It is a Feistel network on the two digits of a place, in the base that just holds `length`. A
    result past the end goes through again (Black and Rogaway, "Ciphers with Arbitrary Finite
    Domains").
    """

    def __init__(self, length: int, *key: object) -> None:
        self._length, self._base = length, np.uint64(math.isqrt(length - 1) + 1)
        self._keys = [np.uint64(derive_seed(*key, turn)) for turn in range(_ROUNDS)]
        self._first, self._block = 0, torch.arange(0)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> Tensor:
        start, stop, _ = span.indices(self._length)
        if start < self._first or stop > self._first + len(self._block):
            end = min(max(stop, start + _BLOCK), self._length)
            indices = self._scramble(np.arange(start, end, dtype=np.uint64))
            while (outside := indices >= np.uint64(self._length)).any():
                indices[outside] = self._scramble(indices[outside])
            self._first, self._block = start, torch.from_numpy(indices.view(np.int64))
        return self._block[start - self._first : stop - self._first]

    def _scramble(self, places: np.ndarray) -> np.ndarray:
        high, low = np.divmod(places, self._base)
        for key in self._keys:
            high, low = low, (high + _mixed(low + key) % self._base) % self._base
        return high * self._base + low


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))

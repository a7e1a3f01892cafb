"""A sum of a few numbers by recursive doubling: log2(N) exchanges, and no worker is the hub."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Exchange(NamedTuple):
    """One worker's part in a round."""

    peer: int
    sends: bool = True
    adds: bool = True
    """Whether it adds what the peer sends."""
    takes: bool = False
    """Whether the peer sends the finished sum instead."""


def rounds(rank: int, workers: int) -> Iterator[Exchange]:
    """Workers beyond a power of two hand their numbers to one below it, and wait for the sum."""
    core = 1 << workers.bit_length() - 1
    if rank >= core:
        yield Exchange(rank - core, adds=False)
        yield Exchange(rank - core, sends=False, adds=False, takes=True)
        return
    if has_guest := rank + core < workers:
        yield Exchange(rank + core, sends=False)
    for level in range(core.bit_length() - 1):
        yield Exchange(rank ^ (1 << level))
    if has_guest:
        yield Exchange(rank + core, adds=False)


def all_reduce(tensor: Tensor, group: Any, rank: int, workers: int) -> None:
    """Both workers of a pair add the same two numbers, so all end with the same bits."""
    received = torch.empty_like(tensor)
    for peer, sends, adds, takes in rounds(rank, workers):
        works = [group.recv([tensor if takes else received], peer, 0)] if adds or takes else []
        works += [group.send([tensor], peer, 0)] if sends else []
        for work in works:
            work.wait()
        if adds:
            tensor += received

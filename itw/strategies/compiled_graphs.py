"""Keep the reduction of gradients overlapping the backward pass of a compiled model.

A compiled graph hands over all its gradients at once, at its end. So Dynamo cuts the graph at DDP's
buckets, but only while the model runs inside DDP's own `forward`, which under itw it never does.
The user may compile the model, a part of it or the whole step, and call that anywhere. Hence graphs
are cut for as long as the engine runs, at no cost once they are compiled.
"""

import contextlib
from collections.abc import Iterator

import torch

from itw.strategies import _compat
from itw.strategies.replica import Replica

# Replicas may be released in any order, so they share one change to the compiler.
_bucket_bytes: dict[Replica, int] = {}
_compiler_change = contextlib.ExitStack()
_whole = 0


def cut_at_buckets(replica: Replica, bucket_bytes: float) -> None:
    """Until the replica is released, cut what is compiled into pieces that each fill a bucket."""
    if not (replica.strategy.is_distributed and replica.trained):
        return
    if not _bucket_bytes:
        _compiler_change.enter_context(_compat.compiler_cuts_graphs(_piece_bytes))
    _bucket_bytes[replica] = int(bucket_bytes)
    replica.undo.callback(_forget, replica)


@contextlib.contextmanager
def kept_whole() -> Iterator[None]:
    """Inside, graphs are compiled as on one worker."""
    global _whole
    _whole += 1
    try:
        yield
    finally:
        _whole -= 1


def _forget(replica: Replica) -> None:
    del _bucket_bytes[replica]
    if not _bucket_bytes:
        _compiler_change.close()


def _piece_bytes() -> int | None:
    # Evaluation and a compiled optimizer have no backward pass, and would only lose by a cut.
    return min(_bucket_bytes.values()) if torch.is_grad_enabled() and not _whole else None

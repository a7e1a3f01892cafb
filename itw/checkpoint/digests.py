"""A digest of a tensor's bits that its shards add up to, wherever they are cut.

It is the sum, modulo 2**64, of each 32-bit word times an odd multiplier that depends on the word's
place. So it sees any change to one word, and unlike a plain sum, words that swap or cancel. It is
computed on the tensor's device. It detects accidents; the files' checksums are SHA-256.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from itw.strategies.collectives import Collectives
from itw.strategies.shards import Shard, as_stored

_COLUMNS = 1024
_ROW_BYTES = 4 * _COLUMNS
_ROWS_ON_CPU, _ROWS_ON_GPU = 64, 8192  # To stay in the cache; to launch few kernels.


def whole_digests(peers: Collectives, shards: Mapping[str, Shard]) -> dict[str, str]:
    """Each whole tensor's digest. A collective if any is sharded, and all must then give it."""
    sums = {key: digest(shard) for key, shard in as_stored(peers, shards).items()}
    if sharded := sorted(key for key, shard in shards.items() if shard.start is not None):
        everyone = peers.allgather_obj([sums[key] for key in sharded])
        sums |= zip(sharded, map(sum, zip(*everyone, strict=True)), strict=True)
    return {key: f"{value % 2**64:016x}" for key, value in sums.items()}


def digest(shard: Shard) -> int:
    """This shard's term of the sum."""
    if not shard.tensor.numel():
        return 0
    data = shard.tensor.resolve_conj().contiguous().view(-1)
    data = data.as_strided(data.shape, (1,)).view(torch.uint8)  # One element may have any stride.
    first = (shard.start or 0) * shard.tensor.element_size()
    end, first_row = first + len(data), first // _ROW_BYTES
    step = _ROW_BYTES * (_ROWS_ON_CPU if data.is_cpu else _ROWS_ON_GPU)
    by_column, rows = _multipliers(0, _COLUMNS, data.device), []
    for begin in range(first_row * _ROW_BYTES, end, step):
        block = data[max(begin - first, 0) : begin + step - first]
        before = max(first - begin, 0)
        after = -(before + len(block)) % _ROW_BYTES
        if before or after:  # Zeros stand for what other shards hold.
            block = functional.pad(block, (before, after))
        elif block.data_ptr() % 4 or block.storage_offset() % 4:
            block = block.clone()
        rows.append(block.view(torch.int32).view(-1, _COLUMNS).long().mul_(by_column).sum(dim=1))
    sums = torch.cat(rows)
    return int(sums.mul_(_multipliers(_COLUMNS + first_row, len(sums), data.device)).sum())


def _multipliers(first: int, count: int, device: torch.device) -> Tensor:
    """SplitMix64's outputs from the seed 0, made odd. torch's integers are signed, and wrap."""
    state = torch.arange(first + 1, first + count + 1, device=device) * (0x9E3779B97F4A7C15 - 2**64)
    state = _xorshift(state, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    state = _xorshift(state, 27) * (0x94D049BB133111EB - 2**64)
    return _xorshift(state, 31) | 1


def _xorshift(state: Tensor, bits: int) -> Tensor:
    return state ^ ((state >> bits) & ((1 << 64 - bits) - 1))

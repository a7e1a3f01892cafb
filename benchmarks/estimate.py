"""The efficiency on 8 to 512 GPUs, by the arithmetic in docs/performance.md."""

import math

GPUS, NODE = (8, 32, 128, 512), 8
INSIDE, BETWEEN = 200e9, 25e9
LAST_BUCKET, EXCHANGE = 25e6, 50e-6
ROWS = [
    ("25 M, `ddp`", 0.1e9, 0.100, 1),
    ("350 M, `ddp`", 1.4e9, 0.150, 1),
    ("1.3 B, `fsdp`", 5.2e9, 0.400, 1),
    ("1.3 B, `shard_size: node`", 5.2e9, 0.400, 1),
    ("1.3 B, `fsdp`", 5.2e9, 0.400, 4),
    ("1.3 B, `shard_size: node`", 5.2e9, 0.400, 4),
]


def all_reduce(size: float, members: int, bandwidth: float) -> float:
    return 2 * size * (members - 1) / (members * bandwidth)


def efficiency(layout: str, size: float, compute: float, micro_batches: int, gpus: int) -> float:
    bandwidth = INSIDE if gpus == NODE else BETWEEN
    everyone, backward = all_reduce(size, gpus, bandwidth), 2 * compute / 3
    if "ddp" in layout:
        exposed = max(everyone - backward, 0)
    elif "fsdp" in layout:
        exposed = micro_batches * max(1.5 * everyone - compute, 0)
    else:
        exposed = micro_batches * max(1.5 * all_reduce(size, NODE, INSIDE) - compute, 0)
        exposed += max(all_reduce(size, gpus // NODE, BETWEEN) - backward, 0)
    exposed += all_reduce(LAST_BUCKET, gpus, bandwidth) + EXCHANGE * math.log2(gpus)
    return micro_batches * compute / (micro_batches * compute + exposed)


if __name__ == "__main__":
    for layout, size, compute, micro_batches in ROWS:
        cells = [layout, f"{size / 1e9:g} GB", f"{compute * 1e3:g} ms", str(micro_batches)]
        cells += [f"{efficiency(layout, size, compute, micro_batches, n):.0%}" for n in GPUS]
        print(f"| {' | '.join(cells)} |")

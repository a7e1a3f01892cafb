"""Draw docs/layouts.png, from the mesh that itw makes for each layout."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from itw.cluster.mesh import Mesh

HOSTS, BLUE, ORANGE = "aabb", "#2563b0", "#e0731d"
LAYOUTS = {
    "fsdp": {},
    "shard_size: node": {"shard_size": "node"},
    "tensor_parallel: 2": {"tensor_parallel": 2},
    "ddp with\nworkers_per_sample: 2": {"workers_per_sample": 2, "shard_size": 1},
}


def draw_worker(axes, mesh, x, y):
    """An update of four samples on the left, and one layer's weight on the right."""
    for sample in range(4):
        corner = x, y + 0.75 - sample / 4
        axes.add_patch(Rectangle(corner, 1, 0.21, color="0.9"))
        if sample % mesh.data_size == mesh.data_rank:
            width = 1 / mesh.sample.size
            own = x + mesh.sample.index * width, corner[1]
            axes.add_patch(Rectangle(own, width, 0.21, color=ORANGE))
    width, height = 1 / mesh.tensor.size, 0.96 / mesh.shard.size
    left = x + 1.15 + mesh.tensor.index * width
    axes.add_patch(Rectangle((x + 1.15, y), 1, 0.96, color="0.9"))
    axes.add_patch(Rectangle((left, y), width, 0.96, color="#b5cdec"))
    axes.add_patch(
        Rectangle((left, y + 0.96 - (mesh.shard.index + 1) * height), width, height, color=BLUE)
    )


def main():
    figure = Figure(figsize=(9, 4.6))
    axes = figure.add_axes((0, 0.08, 1, 0.92), xlim=(-3.2, 11.2), ylim=(-4.1, 2.1), frame_on=False)
    axes.set(xticks=[], yticks=[])
    places = [2.6 * rank + 0.6 * (rank // 2) for rank in range(4)]
    for node, x in enumerate(places[::2]):
        axes.add_patch(Rectangle((x - 0.25, -4), 5.25, 5.6, fill=False, color="0.6"))
        axes.text(x + 2.37, 1.72, f"Node {node + 1}", ha="center", weight="bold")
    for rank, x in enumerate(places):
        axes.text(x + 1.07, 1.2, f"Worker {rank}", ha="center")
        for row, sizes in enumerate(LAYOUTS.values()):
            draw_worker(axes, Mesh(rank, HOSTS, **sizes), x, -1.27 * row)
    for row, name in enumerate(LAYOUTS):
        axes.text(
            -0.45, 0.48 - 1.27 * row, name, ha="right", va="center", family="monospace", size=9
        )
    keys = {
        "What it computes of 4 samples": ORANGE,
        "The shard of a weight that it stores": BLUE,
        "What it gathers to compute with": "#b5cdec",
    }
    patches = [Rectangle((0, 0), 1, 1, color=colour) for colour in keys.values()]
    figure.legend(patches, list(keys), loc="lower center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(Path(__file__).resolve().parents[1] / "docs/layouts.png", dpi=100)


if __name__ == "__main__":
    main()

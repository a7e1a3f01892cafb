"""Pre-train an encoder of neurons on spike trains, simulated by default, and probe for regions."""

import copy
import json
from functools import partial
from pathlib import Path

import numpy as np
import torch
from data import RandomPairs, Windows, pad_units, read
from model import UnitContrast, UnitEncoder
from probe import picture, probe
from simulation import simulate
from torch import Tensor, nn
from torch.utils.data import DataLoader

import itw

Batch = tuple[Tensor, Tensor]


class UnitTrainer(itw.TorchTrainer):
    def create_model_loss_optimizer(self) -> None:
        # The trainer adds the loss's projector to the optimizer and to checkpoints.
        self.loss = UnitContrast(self.config.width, self.config.temperature)

    def compute_loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        counts, ids = batch
        return self.loss(self.model(counts, ids >= 0), ids >= 0)

    def batch_weight(self, batch: Batch) -> float:
        return int((batch[1] >= 0).sum())  # The loss is a mean over units, not over windows.


def embed(encoder: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    counts, ids = batch
    return ids[ids >= 0], encoder(counts, ids >= 0)[ids >= 0].mean(1)


def main() -> None:
    parser = itw.ScriptParser(Path(__file__).with_name("config.yaml"), description=__doc__)
    parser.add_argument("--data", type=Path, help="an .npz file of spikes; see README.md")
    args = parser.parse_args()
    config = args.config
    if config.probe_windows < 1 or config.simulated_recordings < 2:
        parser.error("probe_windows must be 1 or more, and simulated_recordings 2 or more.")

    arrays = read(args.data) if args.data else simulate(config.simulated_recordings)
    windows = Windows(arrays, config.window_seconds, config.bin_seconds)
    # Whole recordings are held out, from pre-training and from fitting the probe.
    everything, regions = range(len(windows.recordings)), arrays["unit_regions"]
    unseen, seen = [r for r in everything if r % 4 == 0], [r for r in everything if r % 4]
    held_out = np.zeros(len(regions), bool)
    for recording in unseen:
        held_out[windows.recordings[recording].units] = True
    if len(set(regions[~held_out])) < 2:
        raise itw.DataError(
            "Every fourth recording is held out, starting with the first, and the rest must hold "
            "2 regions or more. Add recordings."
        )
    loader = partial(DataLoader, windows, config.batch_size, collate_fn=pad_units)
    pairs = partial(RandomPairs, windows, max_gap=config.max_gap_seconds)

    # Built here, so that even a resumed run has the weights that training started from.
    torch.manual_seed(args.trainer.get("random_seed") or 0)
    untrained = UnitEncoder(config.width)
    trainer = UnitTrainer(**args.trainer, model=copy.deepcopy(untrained))
    *_, model = trainer.execute(
        loader(sampler=pairs(seen, config.pairs_per_epoch)),
        loader(sampler=pairs(unseen, 8 * len(unseen))),
    )
    if trainer.interrupted:
        return

    tiles = loader(sampler=windows.evenly(config.probe_windows))
    encoders = {"untrained": untrained.to(trainer.device).eval(), "trained": model}
    by_id = {name: trainer.collect(tiles, partial(embed, each)) for name, each in encoders.items()}
    if trainer.strategy.is_main_worker:
        units = range(len(regions))
        found = {name: np.stack([each[unit] for unit in units]) for name, each in by_id.items()}
        scores = {name: probe(features, regions, held_out) for name, features in found.items()}
        scores["firing_rate"] = probe(windows.log_rates()[:, None], regions, held_out)
        args.output.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), args.output / "encoder.pt")
        np.save(args.output / "embeddings.npy", found["trained"])
        trainer.history.to_csv(args.output / "history.csv", index=False)
        (args.output / "results.json").write_text(json.dumps(scores, indent=2))
        shown = {name: features[held_out] for name, features in found.items()}
        source = args.data.name if args.data else "simulated"
        picture(shown, regions[held_out], scores, source).savefig(args.output / "embeddings.png")
        summary = ", ".join(f"{name} {score:.1%}" for name, score in scores.items())
        print(f"Region probe, {held_out.sum()} held-out units ({source}): {summary}.")
        print(f"Results: {args.output}")


if __name__ == "__main__":
    main()

"""Pre-train an image encoder with SimCLR, without labels, and probe it before and after."""

import copy
from pathlib import Path

import torch
from model import network, nt_xent, random_view
from probe import picture, probe
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import itw


class SimCLRTrainer(itw.TorchTrainer):
    def compute_loss(self, batch: list[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        views = random_view(batch[0].repeat_interleave(2, dim=0))
        pairs = self.model(views).unflatten(0, (-1, 2))
        # Every worker's images are negatives, and their gradients go back to where they came from.
        pairs = self.strategy.all_gather(pairs, differentiable=True)
        loss, matched = nt_xent(pairs, self.config.temperature)
        return loss, {"matched": matched}


def main() -> None:
    parser = itw.ScriptParser(Path(__file__).with_name("config.yaml"), description=__doc__)
    parser.add_argument("--data", help="a folder of IDX files, gzipped or not")
    parser.add_argument("--download", action="store_true", help="fetch all of MNIST, once")
    args = parser.parse_args()
    if args.config.probe_images < 20:
        parser.error("The probe needs probe_images of 20 or more.")

    # Built here, so that even a resumed run has the weights that training started from.
    torch.manual_seed(args.trainer.get("random_seed") or 0)
    model = network(args.config.channels)
    untrained = copy.deepcopy(model.encoder)

    trainer = SimCLRTrainer(**args.trainer, model=model)
    with trainer.strategy.main_worker_first():
        splits = ("train", "validation", "test")
        train, clean, test = (itw.load_mnist(s, args.data, args.download) for s in splits)
    images = clean.tensors[0]
    noisy = TensorDataset((images + 0.2 * torch.randn_like(images)).clamp(0, 1))
    *_, model = trainer.execute(train, {"clean": clean, "noisy": noisy})

    if trainer.strategy.is_main_worker and not trainer.interrupted:
        encoders = {"trained": model.encoder, "untrained": untrained, "pixels": nn.Flatten()}
        table = probe(encoders, train, test, args.config.probe_images)
        args.output.mkdir(parents=True, exist_ok=True)
        torch.save(model.encoder.state_dict(), args.output / "encoder.pt")
        trainer.history.to_csv(args.output / "history.csv", index=False)
        table.to_csv(args.output / "probe.csv")
        picture(trainer.history, table).savefig(args.output / "probe.png")
        print(f"Probe accuracy:\n{table.to_string(float_format='{:.1%}'.format)}")
        print(f"Results: {args.output}")


if __name__ == "__main__":
    main()

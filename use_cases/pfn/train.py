"""Fit a transformer to endless datasets from a Gaussian process, until it infers as one does."""

from functools import partial
from pathlib import Path

import pandas as pd
import torch
from model import PFN, bucket_nll
from prior import Prior
from probe import bands, likelihoods, picture, read_points

import itw


def main() -> None:
    parser = itw.ScriptParser(Path(__file__).with_name("config.yaml"), description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="a CSV file with columns x and y, to predict from"
    )
    args = parser.parse_args()
    config = args.config
    if config.probe_datasets < 1:
        parser.error("probe_datasets must be 1 or more.")
    prior = Prior(config.length_scale, config.noise, config.max_context, config.queries)
    points = read_points(args.data, prior.max_context) if args.data else None

    config.loss = bucket_nll
    network = partial(PFN, config.width, config.layers, config.buckets)
    trainer = itw.TorchTrainer(**args.trainer, model=network)
    # A function is a dataset. Validation draws other datasets than training, the same each time.
    *_, model = trainer.execute(prior.batch, prior.batch)

    if trainer.strategy.is_main_worker and not trainer.interrupted:
        model = model.cpu().eval()
        torch.manual_seed(0)
        if points is None:
            x, y, *_ = prior.draw(1, min(6, prior.max_context))
            points = pd.DataFrame({"x": x[0].numpy(), "y": y[0].numpy()})
        curves = bands(model, prior, points, rescale=bool(args.data))
        table = likelihoods(model, prior, config.probe_datasets)
        args.output.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), args.output / "model.pt")
        trainer.history.to_csv(args.output / "history.csv", index=False)
        table.to_csv(args.output / "likelihood.csv")
        curves.to_csv(args.output / "posterior.csv", index=False)
        picture(points, curves, table).savefig(args.output / "posterior.png")
        summary = ", ".join(f"{name} {value:.3f}" for name, value in table.mean().items())
        print(f"Held-out NLL in nats: {summary}. Results: {args.output}")


if __name__ == "__main__":
    main()

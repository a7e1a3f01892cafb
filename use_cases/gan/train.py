"""Train a DCGAN on MNIST, then count the classes that a classifier finds in its samples."""

import json
from functools import partial
from pathlib import Path

import torch
from model import discriminator, generator
from probe import NEIGHBOURS, judge, picture
from torch.utils.data import TensorDataset

import itw


def main() -> None:
    parser = itw.ScriptParser(Path(__file__).with_name("config.yaml"), description=__doc__)
    parser.add_argument("--data", help="a folder of IDX files of 28 by 28 images, gzipped or not")
    parser.add_argument("--download", action="store_true", help="fetch all of MNIST, once")
    args = parser.parse_args()
    config = args.config
    if config.loss == "bce":
        parser.error("loss=bce needs probabilities, but this model gives logits. Use bce_logits.")
    if config.probe_images < NEIGHBOURS:
        parser.error(f"The classifier needs probe_images of {NEIGHBOURS} or more.")

    trainer = itw.GANTrainer(
        **args.trainer,
        generator=partial(generator, config.z_dim, config.channels),
        discriminator=partial(discriminator, config.channels),
    )
    with trainer.strategy.main_worker_first():
        splits = ("train", "validation", "test")
        train, validation, test = (itw.load_mnist(s, args.data, args.download) for s in splits)
    if (shape := tuple(train[0][0].shape[1:])) != (28, 28):
        raise itw.DataError(f"The images are {shape}, not (28, 28). Resize them, or edit model.py.")
    *_, model = trainer.execute(train, validation)
    if trainer.interrupted:
        return

    noise = torch.randn(config.probe_images, config.z_dim, 1, 1, generator=trainer.torch_rng)
    samples = trainer.predict(TensorDataset(noise)).float()
    if trainer.strategy.is_main_worker:
        results = judge(samples, train, test, config.probe_images)
        args.output.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), args.output / "generator.pt")
        trainer.history.to_csv(args.output / "history.csv", index=False)
        (args.output / "results.json").write_text(json.dumps(results, indent=2))
        picture(samples, results["counts"]).savefig(args.output / "samples.png")
        print(
            f"Classes found: {results['classes_found']} of {len(results['counts'])}. "
            f"Clear: {results['clear_samples']:.1%} of samples, {results['clear_real']:.1%} of "
            f"real images. Results: {args.output}"
        )


if __name__ == "__main__":
    main()

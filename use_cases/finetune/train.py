"""Fine-tune two pretrained towers so that an image finds its caption."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from pairs import Pairs, read_rows
from torch import Tensor
from towers import Towers, pretrained
from transformers import AutoTokenizer

import itw


class RetrievalTrainer(itw.TorchTrainer):
    def compute_loss(self, batch: list[Tensor]) -> Tensor:
        images, texts, numbers = self.predict_step(batch)
        # Every worker's pairs are the negatives, except those with the very same caption.
        matches = numbers[:, None] == self.strategy.all_gather(numbers)
        targets = matches / matches.sum(1, keepdim=True).clamp(min=1)
        losses = []
        for queries, keys in ((images, texts), (texts, images)):
            scores = queries @ self.strategy.all_gather(keys, differentiable=True).T
            losses.append(self.loss(scores / self.config.temperature, targets))
        return (losses[0] + losses[1]) / 2

    def predict_step(self, batch: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        *inputs, numbers = batch
        return *self.model(*inputs), numbers


class Recall(itw.Callback):
    """Searches the test set as the run starts and ends. Checkpoints keep the first result."""

    def __init__(self, test: Pairs) -> None:
        self.test = test
        self.results: dict[str, Any] = {}

    def on_run_start(self, trainer: itw.TorchTrainer) -> None:
        if "before" not in self.results:
            self.results["before"] = self.search(trainer)

    def on_run_end(self, trainer: itw.TorchTrainer) -> None:
        if not trainer.interrupted:
            self.results["after"] = self.search(trainer)

    def search(self, trainer: itw.TorchTrainer) -> dict[str, Any]:
        images, texts, numbers = trainer.predict(self.test)
        each = torch.arange(len(self.test.captions))
        scores = images @ texts[(each[:, None] == numbers).int().argmax(1)].T
        return {
            "image_to_text": (scores.argmax(1) == numbers).double().mean().item(),
            "text_to_image": (numbers[scores.argmax(0)] == each).double().mean().item(),
            "best_images": scores.argmax(0).tolist(),
        }

    def state_dict(self) -> dict[str, Any]:
        return self.results

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.results = state


def report(results: dict[str, Any], test: Pairs, output: Path) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for row, when in zip(figure.subfigures(2), ("before", "after"), strict=True):
        found = results[when]
        recall = "{image_to_text:.1%} image to text, {text_to_image:.1%} text to image"
        print(f"Recall@1 {when}: {recall.format(**found)}")
        row.suptitle(f"Each caption's best image, {when} (Recall@1 {recall.format(**found)})")
        shown = list(zip(test.captions, found["best_images"], strict=False))[:10]
        for place, (caption, index) in enumerate(shown, 1):
            axes = row.add_subplot(1, len(shown), place)
            axes.imshow(test.picture(index).convert("RGB"))
            axes.set_title(caption[:18], fontsize=8, parse_math=False)
            axes.axis("off")
    figure.savefig(output / "retrieval.png", dpi=90)
    (output / "recall.json").write_text(json.dumps(results))


def main() -> None:
    parser = itw.ScriptParser(Path(__file__).with_name("config.yaml"), description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with captions.csv, or of IDX files")
    parser.add_argument("--download", action="store_true", help="fetch all of MNIST, once")
    args = parser.parse_args()
    config = args.config
    if not isinstance(config.test_pairs, int) or config.test_pairs < 2:
        parser.error("test_pairs must be a whole number of 2 or more.")

    trainer = RetrievalTrainer(**args.trainer, model=lambda: Towers(config))
    with trainer.strategy.main_worker_first():
        rows = read_rows(args.data, args.download, config.test_pairs)
        tokenizer = pretrained(AutoTokenizer, config.text_tower)
    train, test = (Pairs(part, tokenizer, config) for part in rows)
    trainer.callbacks.append(recall := Recall(test))
    trainer.execute(train)

    if trainer.strategy.is_main_worker and not trainer.interrupted:
        args.output.mkdir(parents=True, exist_ok=True)
        report(recall.results, test, args.output)


if __name__ == "__main__":
    try:
        main()
    except itw.ItwError as error:
        sys.exit(f"error: {error}")

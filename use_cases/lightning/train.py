"""Fit a Lightning model on MNIST, and read the run back from MLflow."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from mlflow import MlflowClient

import itw


def lightning_config(args: argparse.Namespace) -> dict[str, Any]:
    """config.yaml, with the command line's options under Lightning's names for them."""
    config = args.config.given() | args.trainer
    del config["config"]
    trainer = config.setdefault("trainer", {})
    names = {"epochs": "max_epochs", "max_steps": "max_steps", "strategy": "strategy"}
    trainer |= {theirs: config.pop(ours) for ours, theirs in names.items() if ours in config}
    if trainer.get("strategy") == "none":
        trainer |= {"strategy": "auto", "devices": 1}
    if resume := config.pop("resume", None):
        config["ckpt_path"] = "last" if resume == "auto" else resume

    folder = str(config.pop("checkpoints_location"))
    saving = {"dirpath": folder, "filename": "latest", "save_last": True}
    saving |= {"save_top_k": 0, "enable_version_counter": False}
    trainer.setdefault("callbacks", []).append(
        {"class_path": "ModelCheckpoint", "init_args": saving}
    )
    store = {"experiment_name": "mnist", "save_dir": str(args.output / "mlflow")}
    trainer.setdefault("logger", {"class_path": "MLFlowLogger", "init_args": store})
    if args.data or args.download:
        source = {"folder": args.data, "download": args.download}
        config["data"].setdefault("init_args", {}).update(source)
    return config


def report(trainer: itw.TorchLightningTrainer, output: Path) -> None:
    client = MlflowClient(trainer.tracking_uri)
    images, labels = trainer.datamodule.split("test").tensors
    with torch.no_grad():
        accuracy = (trainer.model.eval()(images).argmax(1) == labels).float().mean().item()
    client.log_metric(trainer.run_id, "test_accuracy", accuracy)

    figure = Figure(figsize=(8, 3), layout="constrained")
    figure.suptitle("Read back from MLflow")
    for axes, name in zip(
        figure.subplots(1, 2), ("train_loss", "validation_accuracy"), strict=True
    ):
        points = client.get_metric_history(trainer.run_id, name)
        axes.plot([point.step for point in points], [point.value for point in points], ".-")
        axes.set(xlabel="update", ylabel=name)
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "mlflow.png")
    print(f"Test accuracy: {accuracy:.2%}. Model: {trainer.model_uri}")
    print(f"See the run with: mlflow ui --backend-store-uri {trainer.tracking_uri}")


def main() -> None:
    parser = itw.ScriptParser(Path(__file__).with_name("config.yaml"), description=__doc__)
    parser.add_argument("--data", help="a folder of IDX files, gzipped or not")
    parser.add_argument("--download", action="store_true", help="fetch all of MNIST, once")
    args = parser.parse_args()

    trainer = itw.TorchLightningTrainer(lightning_config(args), mlflow_saved_model="classifier")
    trainer.execute()
    if trainer.run_id:  # On the main worker.
        report(trainer, args.output)


if __name__ == "__main__":
    try:
        main()
    except itw.ItwError as error:
        sys.exit(f"error: {error}")

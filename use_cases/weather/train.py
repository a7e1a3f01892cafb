"""Forecast a simulated atmosphere several steps ahead, with each field whole or split."""

import json
from functools import partial
from pathlib import Path

import simulation
import torch
from model import Forecaster
from pictures import forecast_picture
from torch import Tensor
from torch.utils.data import TensorDataset

import itw


def simulate(config: itw.TrainingConfiguration, count: int, frames: int, seed: int) -> Tensor:
    """Without the first frames, in which the random start turns into eddies and filaments."""
    start = simulation.random_eddies(count, config.points, seed)
    return simulation.solve(start, config.spin_up + frames, config.interval)[:, config.spin_up :]


def windows(runs: Tensor, steps: int) -> TensorDataset:
    """Every field that has so many after it, with those."""
    frames = runs.unfold(1, steps + 1, 1).flatten(0, 1).movedim(-1, 1)
    return TensorDataset(frames[:, 0], frames[:, 1:])


def errors_by_lead(forecast: Tensor, truth: Tensor) -> list[float]:
    return (forecast - truth).square().mean((0, 2, 3)).sqrt().tolist()


def main() -> None:
    parser = itw.ScriptParser(Path(__file__).with_name("config.yaml"), description=__doc__)
    args = parser.parse_args()
    config = args.config
    if config.points % 2 or config.points < 16:
        parser.error("points must be an even number of 16 or more.")
    if not 1 <= config.rollout_steps <= config.frames:
        parser.error("rollout_steps must be from 1 to frames.")
    train, validation = (
        windows(simulate(config, count, config.frames, seed), config.rollout_steps)
        for seed, count in enumerate((config.train_runs, config.validation_runs))
    )
    runs = simulate(config, config.test_runs, config.forecast_steps, seed=2)

    network = partial(Forecaster, config.width, config.depth, config.rollout_steps)
    trainer = itw.TorchTrainer(**args.trainer, model=network)
    *_, model = trainer.execute(train, validation)

    if trainer.strategy.is_main_worker and not trainer.interrupted:
        with torch.no_grad():  # After the run, the same model computes whole fields.
            forecast = model.cpu()(runs[:, 0], config.forecast_steps)
        errors = {
            "forecast": errors_by_lead(forecast, runs[:, 1:]),
            "persistence": errors_by_lead(runs[:, :1], runs[:, 1:]),
        }
        args.output.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), args.output / "forecaster.pt")
        trainer.history.to_csv(args.output / "history.csv", index=False)
        (args.output / "results.json").write_text(json.dumps(errors, indent=2))
        forecast_picture(forecast[0], runs[0], errors).savefig(args.output / "forecast.png")
        summary = ", ".join(f"{name} {values[-1]:.3f}" for name, values in errors.items())
        print(f"Error {config.forecast_steps} steps ahead: {summary}. Results: {args.output}")


if __name__ == "__main__":
    main()

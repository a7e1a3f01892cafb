"""Each worker of a trial runs `python -m itw.tools.sweep.worker`, which runs the job as it is.

A script builds its own trainer and data, so the trial takes hold in `TorchTrainer.execute`. The
process ends with that call, before the script goes on to write results of its own.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from itw.checkpoint.folders import lock
from itw.cluster.fork_server import serve
from itw.cluster.launcher import detect
from itw.cluster.workers import follow_launcher
from itw.errors import ItwError
from itw.tools.run.program import Program
from itw.tools.sweep.folds import Folds
from itw.tools.sweep.probe import Probe, SearchError
from itw.tools.sweep.runs import FOLDER, Run
from itw.trainers.trainer import TorchTrainer

_execute = TorchTrainer.execute


def main() -> None:
    follow_launcher(serve())
    forked = os.environ.pop(FOLDER, None)
    run, rank, began = Run(Path(forked or sys.argv[1])), detect().rank, time.time()
    if forked:
        with run.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
    if run.read("result"):
        return
    held = lock(run.folder) if rank == 0 else None  # For `Run.is_live`.
    run.forget(f"error-{rank}")
    if held:
        run.forget("interrupted")

    def execute(
        self: TorchTrainer,
        train_dataset: Any = None,
        validation_dataset: Any = None,
        test_dataset: Any = None,
    ) -> Any:
        if train_dataset is None and (validation_dataset, test_dataset) != (None, None):
            return _execute(self, None, validation_dataset, test_dataset)
        with _noting_errors(run, rank):  # Here too, since a script may catch them.
            _train(run, self, [train_dataset, validation_dataset, test_dataset], began)
        raise SystemExit(0)

    TorchTrainer.execute = execute  # type: ignore[method-assign]
    own = {"checkpoints_location": str(run.folder / "checkpoints"), "resume": "auto"}
    with _noting_errors(run, rank):
        Program(str(run.job_file)).execute(own | {"name": run.read("plan")["name"]})


@contextlib.contextmanager
def _noting_errors(run: Run, rank: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, ItwError) else f"{type(error).__name__}: {error}"
        is_fatal = isinstance(error, SearchError)
        run.write(f"error-{rank}", {"cause": cause, "is_fatal": is_fatal, "time": time.time()})
        raise


def _train(run: Run, trainer: TorchTrainer, datasets: list[Any], began: float) -> None:
    plan, probe = run.read("plan"), Probe(run)
    if trainer.random_seed is None:
        trainer.random_seed = plan["seed"]
    if plan["folds"]:
        try:
            datasets[:2] = Folds(**plan["folds"]).split(datasets[0], plan["fold"])
        except ItwError as error:
            raise SearchError(error) from None
    settled = _fix_update_size(trainer, datasets[0])
    trainer.callbacks.append(probe)
    _execute(trainer, *datasets)

    status, is_main = trainer._run_status, detect().rank == 0
    if (reason := status and status.requests.interrupted) and not _used_own_time(trainer, reason):
        if is_main:
            run.write("interrupted", {"reason": reason})
        return
    curve = probe.curve(trainer, final=True)
    if not is_main:
        return
    if file := os.environ.get("ITW_INTERRUPTED_FILE") if reason else None:
        Path(file).unlink(missing_ok=True)  # Or the job would be requeued.
    config, notes = trainer.config, []
    if not config.is_set("global_batch_size"):
        settled["global_batch_size"] = config.global_batch_size
        notes.append("The job sets no global_batch_size, so its scores depend on the worker count.")
    elif settled and detect().world_size > 1:
        notes.append(
            "The job sets no global_batch_size, so each trial shares one batch of batch_size among "
            "its workers. Scores then do not depend on their number."
        )
    notes += [
        f"The job never read {key} from its trainer's config, so that parameter may have no "
        f"effect. If the script takes it as an option, name it --{key}."
        for key in config.unread_keys()
        if key in {name.split(".")[0] for name in plan["names"]}
    ]
    result = {"curve": curve, "pruned": probe.pruned, "seconds": time.time() - began}
    settled["random_seed"] = trainer.random_seed
    run.write("result", result | {"settled": settled, "notes": notes})


def _fix_update_size(trainer: TorchTrainer, train: Any) -> dict[str, Any]:
    """Keep an update the size that it has on one worker. Returns the settings that say so."""
    config = trainer.config
    has_own_loaders = type(trainer).create_dataloaders is not TorchTrainer.create_dataloaders
    size = train.batch_size if isinstance(train, DataLoader) else config.batch_size
    if config.is_set("global_batch_size") or has_own_loaders or not size:
        return {}
    if isinstance(train, DataLoader):
        train.batch_sampler.batch_size = -(-size // detect().world_size)  # type: ignore[union-attr]
    config.global_batch_size = size
    config.model_fields_set.discard("batch_size")
    return {"global_batch_size": size, "batch_size": None}


def _used_own_time(trainer: TorchTrainer, reason: str) -> bool:
    """A job may give each trial so many minutes, and that is then its end."""
    is_late = time.time() >= float(os.environ.get("ITW_DEADLINE") or "inf")
    return reason == "time_limit" and bool(trainer.config.time_limit_minutes) and not is_late


if __name__ == "__main__":
    main()

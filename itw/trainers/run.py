"""One call of `execute`: sets the parts up, holds them together, and takes them down."""

from __future__ import annotations

import contextlib
import platform
import secrets
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from itw import __version__
from itw.checkpoint.inventory import Inventory
from itw.checkpoint.reading import Checkpoint
from itw.cluster.signals import Interruptions, record_interruption
from itw.data.loader import ShardedLoader
from itw.data.seeds import generators_kept, seed_all
from itw.errors import ConfigurationError
from itw.messages import notice
from itw.optim.schedules import Schedulers
from itw.strategies.replica import Replica
from itw.trainers import features, loaders, preparation, resuming
from itw.trainers.buffers import Buffers
from itw.trainers.by_hand import ByHand
from itw.trainers.callbacks import Hooks
from itw.trainers.control import Control
from itw.trainers.epochs import Epochs
from itw.trainers.evaluation import Evaluation
from itw.trainers.figures import Tally
from itw.trainers.history import Cursor
from itw.trainers.late_guard import choose_guard
from itw.trainers.profiling import Profiler
from itw.trainers.reporting import Reporter
from itw.trainers.saving import Saver
from itw.trainers.steps import Step
from itw.trainers.timing import Stopwatch
from itw.trainers.updates import Phase, Update

if TYPE_CHECKING:
    from itw.trainers.trainer import TorchTrainer

_COMPILE_SECONDS = 900
_VERSIONED = ("torch", "numpy", "torchmetrics", "deepspeed", "horovod", "accelerate")


class Run:
    def __init__(self, trainer: TorchTrainer) -> None:
        self.trainer, self.config, self.strategy = trainer, trainer.config, trainer.strategy
        self.cursor, self.control = Cursor(), Control(self.strategy)
        self.epochs = Epochs(self)
        self.stopwatch = Stopwatch()
        self.seed = 0
        self.is_live = self.is_ready = False
        self.replicas: list[Replica] = []
        self.update: Update | None = None
        self.phase: Phase | None = None
        self.step: Step | None = None
        self.row: dict[str, Any] = {}
        """This epoch's evaluation figures so far."""
        self.logger_state: Any = None
        self.module_changes = contextlib.ExitStack()

    @contextlib.contextmanager
    def live(self, datasets: tuple[Any, Any, Any] | None) -> Iterator[None]:
        """Set up, and afterwards give everything back, also on an error."""
        strategy = self.strategy
        strategy.configure(self.config)
        borrowed, earlier = strategy.is_initialized, list(strategy.replicas)
        strategy.init()
        self.watchdog, self.device = strategy.job.watchdog, strategy.device()
        self.saver, self.reporter = Saver(self), Reporter(self)
        self.is_live, failed = True, True
        try:
            with self.guarded():
                self._set_up(datasets)
                self.is_ready = True
                yield
                self.saver.wait()
            failed = False
        finally:
            self.is_live = False
            with contextlib.ExitStack() as closing:
                if self.config.gather_model or failed or not strategy.shards_parameters:
                    closing.callback(self._give_back, borrowed, earlier)
                closing.callback(self.reporter.close, failed=failed)
                self.saver.close(failed=failed)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """What holds whenever the trainer computes, during the run or after it."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(generators_kept())
            stack.enter_context(self.watchdog.reporting())
            stack.callback(self.strategy.hand_back)
            stack.callback(self._close_loops)
            if self.config.deterministic:
                stack.enter_context(features.deterministic())
            yield

    def train(self) -> None:
        """Call the trainer's `train`, watched, and save where it ends."""
        strategy, alone = self.strategy, not self.strategy.is_distributed
        launcher = strategy.job.launch.launcher
        self.control.interruptions = Interruptions(self.config.time_limit_minutes, launcher, alone)
        with self.control.interruptions.caught(), self.watched():
            self.hooks.call("on_run_start")
            self.control.exchange(listen=False)
            self.trainer.train()
            self.epochs.close_epoch()
            self.guard.check_weights()
            self.control.exchange(listen=False)
            self.saver.save_requested()
            self.saver.save_last()
            self.saver.wait()
        if reason := self.control.stop_reason:
            saved = f" It can resume from {self.saver.folder}." if self.saver.folder else ""
            self.tell(f"Stopped after update {self.cursor.step}: {reason}.{saved}")
        if self.control.interrupted and self.saver.folder and strategy.is_main_worker:
            record_interruption(self.control.interrupted)
        self.control.interruptions = None

    def conclude(self) -> None:
        """The final evaluation, into the history's last row."""
        trainer, cursor, trained = self.trainer, self.cursor, bool(self.trainer.train_dataloader)
        if not (trained and cursor.rows):
            cursor.rows.append({"epoch": cursor.epoch, "step": cursor.step})
            cursor.timings.append({})
        self.row = {}
        with self.watched():
            if not trained:
                self.epochs.note("validation", trainer.validation_epoch(cursor.epoch))
            tested = any(key.startswith("test_") for key in cursor.rows[-1])
            if trainer.test_dataloader and not (tested or self.control.interrupted):
                self.epochs.note("test", trainer.test_epoch(cursor.epoch))
            if self.row:
                trainer.figures = cursor.rows[-1] = cursor.rows[-1] | self.row
                self.reporter.show_row(self.row, {}, f"After step {cursor.step}")
                self.reporter.write_history()
            elif len(cursor.rows[-1]) == 2:
                del cursor.rows[-1], cursor.timings[-1]
            self.sync_buffers()
            if trained:
                self.hooks.call("on_run_end")
            self.control.exchange()
            self.saver.save_requested()

    def watched(self) -> contextlib.AbstractContextManager[None]:
        timeout = self.strategy.options.worker_timeout
        if timeout and self.config.compile:
            timeout += _COMPILE_SECONDS  # Any new shape of batch can set the compiler off again.
        # Alone in a notebook or a debugger, a pause is not a fault.
        attended = (
            self.strategy.job.launch.launcher == "python" and not self.strategy.is_distributed
        )
        if attended and not self.strategy.options.is_set("worker_timeout"):
            timeout = None
        return self.watchdog.watching(timeout, strict=True)

    def evaluate_split(self, split: str, step: Any) -> torch.Tensor | None:
        """Evaluate each of a split's sets into this epoch's row, and return the first's loss."""
        losses = []
        for name, loader in _named(getattr(self.trainer, f"{split}_dataloader"), split):
            figures = Evaluation(self, loader, scheduled=True).run(step)
            self.row |= {f"{name}_{key}": value for key, value in figures.items()}
            losses.append(figures.get("loss"))
        return torch.tensor(losses[0]) if losses and losses[0] is not None else None

    def inventory(self) -> Inventory:
        # Metrics and loggers have state too, which the run saves in its own way.
        skipped = ("metrics", "logger", "callbacks")
        attributes = {k: v for k, v in vars(self.trainer).items() if k not in skipped}
        callbacks: dict[str, Any] = {}
        for callback in self.trainer.callbacks:
            same = sum(type(other) is type(callback) for other in callbacks.values())
            callbacks[f"{type(callback).__name__}{same or ''}"] = callback
        return Inventory(attributes | {"callbacks": callbacks})

    def sync_buffers(self) -> None:
        """Running statistics differ between workers; the main worker's count."""
        self.strategy.broadcast_in_place(self.buffers.tensors())

    def learning_rates(self) -> dict[str, float]:
        return {name: float(each.param_groups[0]["lr"]) for name, each in self._rated.items()}

    def record(self) -> dict[str, Any]:
        job = self.strategy.job
        loaded = {n: str(sys.modules[n].__version__) for n in _VERSIONED if n in sys.modules}
        return {
            "name": self.trainer.name,
            "seed": self.seed,
            "epochs": self.trainer.epochs,
            "config": self.config.as_json(),
            "strategy": self.strategy.describe(),
            "versions": {"itw": __version__, "python": platform.python_version(), **loaded},
            "workers": {
                "launcher": job.launch.launcher,
                "world_size": job.world_size,
                "hosts": [member.host for member in job.members],
                "device": str(self.device),
            },
        }

    def tell(self, text: str) -> None:
        if self.strategy.is_main_worker:
            notice(text)

    def _set_up(self, datasets: tuple[Any, Any, Any] | None) -> None:
        trainer, strategy = self.trainer, self.strategy
        strategy.complete(self.config)
        profilers = [Profiler(self.config.profile)] if self.config.profile else []
        for profiler in profilers:
            self.module_changes.callback(profiler.close)
        self.hooks = Hooks(trainer, [*trainer.callbacks, *profilers])
        self.train_tally = Tally(trainer.metrics, self.device)
        checkpoint = self.saver.find(trainer.resume, trainer.continues_job)
        saved = checkpoint.value(checkpoint.manifest["run"]) if checkpoint else {}
        self._choose_seed(saved.get("seed"))
        self._set_up_data(datasets, saved.get("data"))
        self._set_up_models()
        self._restore(checkpoint, saved)
        if trainer.train_dataloader:
            self.saver.open(checkpoint.path if checkpoint else None)
        if datasets is not None:
            self.reporter.open()

    def _choose_seed(self, saved: int | None) -> None:
        given = self.trainer.random_seed
        own = (
            saved if saved is not None else given if given is not None else secrets.randbelow(2**31)
        )
        self.seed = self.strategy.broadcast_obj(own)
        if given is None and saved is None:
            self.tell(f"No random_seed was given, so this run uses {self.seed}.")
        elif given not in (None, own):
            self.tell(
                f"random_seed is {given} now, but the run keeps the {own} that it began with."
            )
        self.trainer.torch_rng = torch.Generator().manual_seed(self.seed)

    def _set_up_data(self, datasets: tuple[Any, Any, Any] | None, saved: Any) -> None:
        trainer = self.trainer
        loaders.carry_over_sizes(self.config, self.strategy.global_world_size(), saved)
        trainer.train_dataloader = trainer.validation_dataloader = trainer.test_dataloader = None
        if datasets is None:
            return
        seed_all(self.seed, "data")
        trainer.create_dataloaders(*datasets)
        if trainer.train_dataloader is not None:
            loader = loaders.adopt_for_training(self, trainer.train_dataloader, saved)
            trainer.train_dataloader, loader.driver = loader, self._training_batches
        for split in ("validation", "test"):
            adopted = loaders.adopt_for_evaluation(
                self, getattr(trainer, f"{split}_dataloader"), split
            )
            setattr(trainer, f"{split}_dataloader", adopted)
            for name, loader in _named(adopted, split):
                loader.driver = partial(self._evaluation_batches, name, loader)

    def _set_up_models(self) -> None:
        trainer, strategy = self.trainer, self.strategy
        self.may_step_by_hand = trainer._has_own_step()
        strategy.in_trainer, strategy.arms_in_forward = True, self.may_step_by_hand
        strategy.before_wrap = partial(preparation.before_wrap, self)
        by_hand = ByHand(self)
        strategy.on_manual_step = by_hand.before_step
        strategy.on_manual_zero_grad = by_hand.before_zero_grad
        seed_all(self.seed, "model")
        trainer._prepare_models()
        preparation.distribute(self, self.inventory())
        inventory = self.inventory()
        self.modules: list[nn.Module] = list(inventory.outermost().values())
        self.replicas = [r for r in strategy.replicas if any(map(r.holds, self.modules))]
        self.trained_modules = [m for m in self.modules if strategy.replica_of(m)]
        self.buffers, self.filler_buffers = Buffers(self.modules), Buffers(self.modules)
        many = len(inventory.optimizers) > 1
        self._rated = {f"learning_rate{f'_{n}' * many}": o for n, o in inventory.optimizers.items()}
        self.schedulers = Schedulers(
            (
                o
                for o in inventory.others.values()
                if hasattr(o, "optimizer") and hasattr(o, "step")
            ),
            self.config.lr_scheduler_interval,
        )
        needs_validation = trainer.train_dataloader and self.schedulers.wait_for("validation")
        if needs_validation and not (trainer.validation_dataloader and trainer.validation_every):
            raise ConfigurationError("A plateau schedule needs a validation set to watch.")
        self.guard = choose_guard(self)
        self.saver.take_stock(inventory)

    def _restore(self, checkpoint: Checkpoint | None, saved: dict[str, Any]) -> None:
        loaded, self.trainer._loaded = self.trainer._loaded, None
        if checkpoint:
            resuming.resume(self, checkpoint, saved)
        elif loaded:
            # load_checkpoint came before this run, whose set-up may have built the model anew.
            if loaded[1]() is not self.trainer.model:
                resuming.load_initial_weights(self, str(loaded[0]))
        elif self.config.initial_weights:
            resuming.load_initial_weights(self, self.config.initial_weights)

    def _training_batches(self) -> Iterator[Any]:
        for update in self.epochs.updates():
            yield from update

    def _evaluation_batches(self, name: str, loader: ShardedLoader) -> Iterator[Any]:
        evaluation = Evaluation(self, loader, scheduled=True)
        yield from evaluation
        self.row |= {f"{name}_{key}": value for key, value in evaluation.figures.items()}

    def _close_loops(self) -> None:
        """A loop that an error left open still has autocast switched on."""
        self.epochs.abandon()
        self.update = self.phase = self.step = None

    def _give_back(self, borrowed: bool, earlier: list[Replica]) -> None:
        strategy, trainer = self.strategy, self.trainer
        splits = (trainer.train_dataloader, trainer.validation_dataloader, trainer.test_dataloader)
        for _, loader in (named for given in splits for named in _named(given, "")):
            loader.driver = None
        with self.module_changes:
            strategy.release([replica for replica in strategy.replicas if replica not in earlier])
        if not borrowed:
            strategy.clean_up()


def _named(given: Any, split: str) -> list[tuple[str, Any]]:
    if isinstance(given, Mapping):
        return [(f"{split}_{name}", loader) for name, loader in given.items()]
    return [(split, given)] if isinstance(given, ShardedLoader) else []

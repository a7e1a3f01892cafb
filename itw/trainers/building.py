"""Build a run, in order: its seed, data, models and loop; then what it resumes and writes to."""

import os
import secrets
from functools import partial
from typing import Any

import torch

from itw.callbacks.base import CallbackRunner
from itw.callbacks.best_checkpoint import BestCheckpoint
from itw.callbacks.checkpoint_upload import CheckpointUpload
from itw.callbacks.ema import averages
from itw.callbacks.history_file import HistoryFile
from itw.callbacks.periodic_saves import PeriodicSaves
from itw.callbacks.plateau import PlateauSchedules
from itw.callbacks.profiling import Profiler
from itw.callbacks.progress import Progress
from itw.callbacks.replica_check import ReplicaCheck
from itw.callbacks.restart_record import RestartRecord
from itw.callbacks.save_forecast import SaveForecast
from itw.callbacks.schedule_free import ScheduleFree, has_modes
from itw.callbacks.switch_to_lbfgs import switch_of
from itw.callbacks.unread_keys import UnreadKeys
from itw.callbacks.usage import Usage
from itw.checkpoint.identity import Job
from itw.checkpoint.inventory import Inventory
from itw.cluster import elastic
from itw.config.training import setting
from itw.data.seeds import seed_all, slow_to_reseed
from itw.errors import ConfigurationError
from itw.loop.bitwise_guard import BitwiseGuard
from itw.loop.buffers import Buffers
from itw.loop.deferred_guard import DeferredGuard, can_run_ahead, waiting_notice, why_not_deferred
from itw.loop.epochs import EpochLoop
from itw.loop.evaluated_weights import EvaluatedWeights
from itw.loop.evaluation import Evaluator
from itw.loop.exact_metrics import ExactMetrics
from itw.loop.guard import Guard
from itw.loop.hooks import Hook, Hooks
from itw.loop.late_figures import GiveLateFigures
from itw.loop.manual_step import ManualStep, refuse_step
from itw.loop.metrics import MetricAccumulator
from itw.loop.micro_batches import MicroBatchRunner
from itw.loop.models import Models
from itw.loop.reduction import OrderedReduction, Reduction
from itw.loop.saving import Saver
from itw.loop.search import searches_of
from itw.loop.snapshots import Snapshots
from itw.loop.update import Updater
from itw.messages import warn
from itw.optim.scaling import LossScale
from itw.strategies import engine_config
from itw.trainers import (
    agreement,
    auto_batch,
    bitwise,
    identity,
    interruptions,
    lazy,
    loaders,
    loose_parameters,
    preparation,
    pretrained,
    resuming,
)
from itw.trainers.base import TrainerBase
from itw.trainers.freezing import Freezing
from itw.trainers.parts import RunParts, RunStatus
from itw.trainers.record import noting_models, run_record

Datasets = tuple[Any, Any, Any]


def build_run(trainer: TrainerBase, status: RunStatus, datasets: Datasets | None) -> RunParts:
    """With no datasets, only as far as evaluating on request needs."""
    strategy, checkpoints, tracking = trainer.strategy, status.checkpoints, status.tracking
    auto_batch.prepare(trainer)
    strategy.runtime.complete(trainer.config)
    bitwise.require_sizes(trainer)
    agreement.share_splits(strategy, datasets)
    data = identity.fingerprints(trainer, datasets)
    job = identity.job_of(trainer, data)
    # With no set at all, create_dataloaders makes its own.
    trains = datasets is not None and (datasets[0] is not None or not data)
    trains = trains and 0 not in (job.epochs, job.max_steps)
    has_work = partial(identity.has_work, trainer, job) if trains else None

    restarted = elastic.is_restart(strategy.allgather_obj) or trainer.continues_job
    checkpoint = checkpoints.find(trainer.resume, restarted, job, has_work)
    saved = resuming.saved_run(checkpoint)
    seed = _agree_on_seed(trainer, saved.get("seed"))
    _build_loaders(trainer, seed, datasets, saved.get("data"))
    inventory = _build_models(trainer, seed, status)
    _heed_engine_config(trainer, inventory)
    data |= identity.made_fingerprints(trainer, datasets)
    if not trainer._may_drift:
        agreement.compare_trainers(trainer, inventory, data)
    identity.add_what_was_built(job, trainer, inventory, data)
    checkpoint = checkpoints.reconsider(checkpoint, job, has_work)
    identity.complete(job, trainer, seed)

    preparation.distribute(strategy, inventory, trains=bool(trainer.train_dataloader))
    parts = _build_loop(trainer, status, seed, inventory, job)
    resumed_from = checkpoint.path if checkpoint else None
    if reason := trains and interruptions.standing(trainer, checkpoints, resumed_from):
        strategy.runtime.tell(
            f"This trainer does not start, since {reason} stopped an earlier one."
        )
        status.requests.agree("interrupt", reason)
        checkpoints.folder = None
        return parts

    if auto_batch.is_open(trainer):
        auto_batch.settle(trainer, parts, saved.get("data"), trains=trains)
    if checkpoint:
        saved = resuming.resume(trainer, parts.snapshots, checkpoint, job)
        tracking.closed_state = saved["loggers"] if trainer.train_dataloader else None
    else:
        resuming.load_initial_weights(trainer, parts.snapshots)
    trainer._loaded = None
    if trainer.train_dataloader and checkpoints.location:
        parts.saver.open(resumed_from, job)
    if datasets is not None:
        tracking.open(record := run_record(trainer, seed))
        checkpoints.write_json("run.json", record)
        bitwise.state_conditions(trainer, record, checkpoint and saved["record"])
        if trainer.config.watch_model:
            tracking.logger.log(trainer.model, "model", kind="watch")
    return parts


def _agree_on_seed(trainer: TrainerBase, saved: int | None) -> int:
    given, tell = trainer.random_seed, trainer.strategy.runtime.tell
    own = next(seed for seed in (saved, given, secrets.randbelow(2**31)) if seed is not None)
    seed: int = trainer.strategy.broadcast_obj(own)
    if given is None and saved is None:
        tell(f"No random_seed was given, so this run uses {seed}.")
    elif given not in (None, own):
        tell(f"random_seed is {given} now, but the run keeps the {own} that it began with.")
    trainer.torch_rng = torch.Generator().manual_seed(seed)
    return seed


def _build_loaders(trainer: TrainerBase, seed: int, datasets: Datasets | None, saved: Any) -> None:
    loaders.carry_over_sizes(trainer.config, trainer.strategy.worker_mesh.data_size, saved)
    trainer.train_dataloader = trainer.validation_dataloader = trainer.test_dataloader = None
    if datasets is None:
        return
    seed_all(seed, "data")
    trainer.create_dataloaders(*datasets)
    if (given := trainer.train_dataloader) is not None:
        trainer.train_dataloader = loaders.adopt_for_training(trainer, seed, given, saved)
    for split in ("validation", "test"):
        name = f"{split}_dataloader"
        adopted = loaders.adopt_for_evaluation(trainer, seed, getattr(trainer, name), split)
        setattr(trainer, name, adopted)


def _build_models(trainer: TrainerBase, seed: int, status: RunStatus) -> Inventory:
    strategy, runtime, undo = trainer.strategy, trainer.strategy.runtime, status.undo
    runtime.in_trainer, runtime.arms_in_forward = True, trainer._has_own_step()
    runtime.before_wrap = partial(preparation.before_wrap, strategy, trainer.config, undo)
    runtime.before_wrap = noting_models(trainer, runtime.before_wrap)
    runtime.on_manual_step = refuse_step
    seed_all(seed, "model")
    status.before_optimizer = partial(lazy.initialize, trainer, seed, status.asked, must=False)
    trainer._prepare_models()
    status.before_optimizer = None
    lazy.initialize(trainer, seed, status.asked)
    is_plain = pretrained.transformer_in(trainer.model) is None
    trainer._plain_model = id(trainer.model) if is_plain else None
    trainer._loose = loose_parameters.wrap(vars(trainer), trainer._inventory(), undo)
    return trainer._inventory()


def _heed_engine_config(trainer: TrainerBase, inventory: Inventory) -> None:
    runtime, optimizers = trainer.strategy.runtime, inventory.optimizers.values()
    schedulers = [other for other in inventory.others.values() if hasattr(other, "get_lr")]
    own = [each for each in schedulers if each not in trainer._made.values()]
    engine_config.check_what_was_built(*runtime.engine_config, optimizers, own)
    if trainer.strategy.is_main_worker and trainer.train_dataloader:
        engine_config.explain(trainer.config, *runtime.engine_config, optimizers)


def _build_loop(
    trainer: TrainerBase, status: RunStatus, seed: int, inventory: Inventory, job: Job
) -> RunParts:
    strategy, config, runtime = trainer.strategy, trainer.config, trainer.strategy.runtime
    state, requests, may_step = status.state, status.requests, trainer._has_own_step()
    models = Models(strategy, inventory, config.lr_scheduler_interval)
    callbacks = CallbackRunner(trainer, trainer.callbacks, strategy, requests)
    loose = list(trainer._loose.values()) if strategy.shards_parameters else []
    buffers = Buffers(models.modules)
    runner = MicroBatchRunner(
        strategy, config, seed, lambda batch: trainer.batch_weight(batch), buffers, loose
    )
    usage = Usage(strategy, config, models, state, runner, lambda: epochs.update)
    built_in, kind = (
        _built_in_hooks(trainer, status, models, inventory, usage),
        _guard_for(trainer, models),
    )
    if kind is DeferredGuard:
        # Only the user's code could see an update whose verdict is still open.
        seen = may_step or bool(callbacks.events & {"on_step_start", "on_step_end"})
        models.buffers.keeps_values = seen
        built_in += [GiveLateFigures(lambda: epochs.update)] if seen else []
    weights = EvaluatedWeights(strategy, models)
    if any(map(has_modes, models.optimizers.values())):
        weights.sources.append(ScheduleFree(strategy, models, inventory, weights))
        built_in += weights.sources
    edits = may_step or "on_step_end" in callbacks.events
    averaged = averages(trainer, models, inventory, weights, edits)
    weights.sources += averaged
    switch = switch_of(trainer, models, inventory, state)
    built_in += [switch] if switch else []
    freezing = Freezing(strategy, config, status, models, inventory, weights)
    freezing.watch(callbacks)
    later = [*([weights] if weights.sources else []), freezing, *averaged]
    hooks = freezing.hooks = Hooks([*built_in, callbacks, *later])
    is_exact = kind is BitwiseGuard
    reduction = (OrderedReduction if is_exact else Reduction)(strategy, models)
    accumulator = ExactMetrics if is_exact else MetricAccumulator
    metrics = accumulator(strategy, trainer.metrics)
    guard = kind(strategy, config, models, state, metrics, requests, hooks)
    if guard.scaler:
        rules = engine_config.EngineSettings(runtime.engine_config[1]).loss_scale
        guard.scaler = LossScale(**rules)
    guard.attach(status.undo)
    updater = Updater(strategy, models, runner, reduction, guard, state, requests, hooks, may_step)
    updater.searches = searches_of(guard, status.undo, switch.successor if switch else None)
    evaluator = Evaluator(
        trainer, strategy, models, runner, state, requests, hooks, weights, accumulator
    )

    def about_run() -> dict[str, Any]:
        record, loggers = run_record(trainer, seed), status.tracking.logger_state()
        return {"seed": seed, "record": record, "loggers": loggers, "marks": job.marks}

    current, loader = trainer._inventory, lambda: trainer.train_dataloader
    snapshots = Snapshots(
        strategy, models, guard, state, metrics, current, loader, about_run, weights, freezing
    )
    saver = Saver(status.checkpoints, snapshots, state, requests, hooks)
    epochs = EpochLoop(
        trainer, seed, models, updater, evaluator, saver, state, metrics, requests, hooks
    )

    # Loops and steps of the user's own go through the same parts.
    manual = ManualStep(updater)
    runtime.on_manual_step, runtime.on_manual_zero_grad = (
        manual.before_step,
        manual.before_zero_grad,
    )
    for name, each in loaders.by_name(trainer).items():
        each.driver = epochs.batches if name == "train" else partial(evaluator.as_loop, each, name)
    return RunParts(runner, updater, evaluator, epochs, snapshots, saver, hooks, usage)


def _guard_for(trainer: TrainerBase, models: Models) -> type[Guard]:
    """Also says what will make the host wait for a GPU."""
    if setting(trainer.config, "bitwise"):
        bitwise.refuse_inexact_engines(models)
        return BitwiseGuard
    if not (can_run_ahead(trainer.device) and trainer.train_dataloader):
        return Guard
    tell = trainer.strategy.runtime.tell
    if layers := slow_to_reseed(models.trained):
        tell(
            f"cuDNN builds the dropout state of {' and '.join(layers)} anew for each micro-batch's "
            "seed, and the host waits for it. Single layers with nn.Dropout between them avoid it."
        )
    if reasons := why_not_deferred(trainer.config, models):
        tell(waiting_notice(reasons))
    return Guard if reasons else DeferredGuard


def _built_in_hooks(
    trainer: TrainerBase, status: RunStatus, models: Models, inventory: Inventory, usage: Usage
) -> list[Hook]:
    """In calling order. A new feature is a file in callbacks/ and a line here."""
    strategy, config = trainer.strategy, trainer.config
    state, requests, is_main = status.state, status.requests, strategy.is_main_worker
    hooks: list[Hook] = [
        status.timer,
        usage,
        status.tracking,
        HistoryFile(status.checkpoints, state),
        BestCheckpoint(trainer, config, state, requests),
        PeriodicSaves(config, lambda: trainer.checkpoint_every, state, requests, is_main),
    ]
    if is_main and status.checkpoints.location:
        hooks.append(SaveForecast(trainer, state, requests))
    if strategy.is_distributed and not trainer._may_drift:
        hooks.append(ReplicaCheck(strategy, models, inventory, state))
    if is_main:
        hooks.append(UnreadKeys(config))
    if is_main and os.environ.get("ITW_PROGRESS_FILE"):
        hooks.append(RestartRecord(status.checkpoints, state))
    by_steps = setting(config, "validation_every_steps")
    if by_steps and is_main and trainer.train_dataloader and not trainer.validation_dataloader:
        warn("validation_every_steps does nothing without a validation set. Give execute() one.")
    if models.schedulers.wait_for("validation"):
        validates = trainer.validation_dataloader and (trainer.validation_every or by_steps)
        if trainer.train_dataloader and not validates:
            raise ConfigurationError("A plateau schedule needs a validation set to watch.")
        hooks.append(PlateauSchedules(trainer, trainer.plateau_figure, models.schedulers))
    if config.progress and is_main:
        hooks.append(Progress(state, lambda: trainer.epochs))
    if config.log_checkpoints:
        hooks.append(CheckpointUpload(strategy, trainer.log))
    if config.profile:
        hooks.append(Profiler(config.profile, strategy, status.timer.seconds))
    return hooks

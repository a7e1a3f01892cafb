"""What surrounds a run: starting the strategy, watching for faults, and giving everything back."""

import contextlib
from collections.abc import Iterator

import torch

from itw.callbacks.timing import Timer
from itw.callbacks.tracking import Tracking
from itw.checkpoint.manager import CheckpointManager
from itw.checkpoint.remote.manager import RemoteManager
from itw.checkpoint.remote.urls import Url, place
from itw.cluster import cores, elastic, memory
from itw.cluster.signals import Interruptions, record_interruption
from itw.config.training import setting
from itw.data.seeds import generators_kept
from itw.loop import derivatives
from itw.loop.requests import Requests
from itw.loop.state import TrainingState
from itw.strategies import holdings
from itw.trainers import features, interruptions, loaders, resuming
from itw.trainers.base import TrainerBase
from itw.trainers.building import Datasets, build_run
from itw.trainers.parts import Evaluation, RunParts, RunStatus
from itw.trainers.stalls import watched


@contextlib.contextmanager
def open_run(
    trainer: TrainerBase, datasets: Datasets | None, asked: Evaluation | None = None
) -> Iterator[RunParts]:
    """Build a run, and afterwards take it down, also on an error."""
    strategy, config, runtime = trainer.strategy, trainer.config, trainer.strategy.runtime
    trainer._run_status = trainer._run_parts = None
    runtime.configure(config)
    given = trainer.checkpoints_location
    location = None if given is None else place(given).absolute()
    place(config.initial_weights or "")  # A URL with a password in it must not reach the record.
    borrowed, earlier = strategy.is_initialized, list(runtime.replicas)
    strategy.init()
    state, undo, parts, failed = TrainingState(), contextlib.ExitStack(), None, True
    checkpoints = (
        RemoteManager(strategy, location, config.keep_checkpoints)
        if isinstance(location, Url)
        else CheckpointManager(strategy, location, config.keep_checkpoints)
    )
    tracking = Tracking(trainer.logger, trainer.name, strategy, state)
    status = RunStatus(state, Requests(strategy), Timer(), checkpoints, tracking, undo, asked=asked)
    trainer._run_status = status

    def give_back() -> None:
        for loader in loaders.by_name(trainer).values():
            loader.driver = None
        try:
            with undo:
                runtime.release([each for each in runtime.replicas if each not in earlier])
        finally:
            if not borrowed:
                strategy.clean_up()

    try:
        with computing(trainer):
            parts = trainer._run_parts = build_run(trainer, status, datasets)
            yield parts
            parts.saver.wait()
        failed = False
    finally:
        status.is_live = False
        with contextlib.ExitStack() as closing:  # Last to first, and each despite the others.
            if config.gather_model or not strategy.shards_parameters:
                closing.callback(give_back)
            for loader in loaders.by_name(trainer).values():
                closing.callback(loader.source.end_processes)
            closing.callback(tracking.close, failed=failed, hurried=trainer.interrupted)
            if parts:
                closing.callback(parts.hooks.on_close)
            checkpoints.close(failed=failed)
    if status.stopped_by_peer:
        elastic.follow_stopped_node()


@contextlib.contextmanager
def computing(trainer: TrainerBase) -> Iterator[None]:
    """What holds whenever the trainer computes, during its run or after it."""
    strategy = trainer.strategy
    with generators_kept(), strategy.job.watchdog.reporting(), contextlib.ExitStack() as stack:
        stack.callback(strategy.runtime.hand_back)
        # A loop that an error left open still has autocast switched on.
        stack.callback(lambda: trainer._run_parts and trainer._run_parts.epochs.abandon())
        if trainer.config.deterministic or setting(trainer.config, "bitwise"):
            stack.enter_context(features.deterministic())
        try:
            yield
        except Exception as error:
            if memory.is_out_of_memory(error):
                holdings.explain(
                    error, strategy, trainer.config, trainer._inventory().modules.values()
                )
            strategy.runtime.explain(error)
            derivatives.explain(error)
            raise


@contextlib.contextmanager
def training(trainer: TrainerBase, status: RunStatus) -> Iterator[None]:
    """Inside, a signal or the time limit is a request to stop. Afterwards, say why it stopped."""
    strategy, config, job = trainer.strategy, trainer.config, trainer.strategy.job
    requests, folder = status.requests, status.checkpoints.folder
    binds = config.bind_cores and trainer.device.type == "cpu"
    own_cores = cores.share_of(job.members, job.rank, torch.get_num_threads()) if binds else set()
    alone = not strategy.is_distributed
    requests.interruptions = Interruptions(config.time_limit_minutes, job.launch.launcher, alone)
    start = status.state.step, status.state.epoch
    with requests.interruptions.caught(), watched(trainer), cores.bound_to(own_cores):
        yield
    status.stopped_by_peer = (
        requests.interrupted == "SIGTERM" and not requests.interruptions.reason()
    )
    requests.interruptions = None
    if start == (status.state.step, status.state.epoch) and any(start) and not requests.interrupted:
        resuming.report_nothing_left(trainer, status.checkpoints)
    if requests.interrupted:
        interruptions.remember(trainer, requests.interrupted, status.checkpoints)
    if reason := requests.stop_reason:
        saved = f" It can resume from {folder}." if folder else ""
        strategy.runtime.tell(f"Stopped after update {status.state.step}: {reason}.{saved}")
    if requests.interrupted and folder and strategy.is_main_worker:
        record_interruption(requests.interrupted)

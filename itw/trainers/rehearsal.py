"""Run the user's training code for one update, on loop parts that count, log and save nothing."""

import contextlib
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, TypeVar

from itw.data.plan import MicroBatch, Share
from itw.data.seeds import generators_kept
from itw.loggers import get_logger
from itw.loop.epochs import EpochLoop
from itw.loop.guard import Guard, Verdict
from itw.loop.hooks import Hook
from itw.loop.micro_batches import MicroStep
from itw.loop.phase import Phase
from itw.loop.requests import Requests
from itw.loop.state import TrainingState
from itw.loop.update import Update
from itw.trainers.parts import RunParts

T = TypeVar("T")


class _Over(BaseException):
    """Ends the user's loop. It is no `Exception`, so that their code lets it pass."""


class _Unguarded(Guard):
    applies = False

    def count_early(self, step: MicroStep) -> None:
        pass

    def check(self, phase: Phase) -> Verdict:
        phase.weight = phase.expected_weight
        if not phase.stepped_manually:
            phase.gradients()  # An engine may finish its reductions only now.
        return Verdict(self.applies)


class _OneUpdate(EpochLoop):
    share: Share

    def remaining(self) -> Iterator[int]:
        yield 0

    def updates(self) -> Iterator[Update]:
        try:
            yield Update(self.updater, self.share, 0)
        except GeneratorExit:
            return
        raise _Over

    def leave_updates(self) -> None:
        raise _Over


def rehearse(
    trainer: Any, parts: RunParts, batch: Any, size: int, turns: int, *, applies: bool = False
) -> None:
    """A collective. One update of `turns` copies of the batch, which steps only if it `applies`.

    It goes through the trainer's own `train_epoch`, and its `train` if that is overridden, so it
    covers a GAN's phases and a loop of the user's own.
    """
    strategy, runtime = trainer.strategy, trainer.strategy.runtime
    # At this step, a GAN trains both of its networks.
    state = TrainingState(step=trainer.config.discriminator_steps - 1)
    apart: dict[str, Any] = {"state": state, "requests": Requests(strategy), "hooks": Hook()}
    guard = _recast(parts.updater.guard, _Unguarded, **apart)
    updater = replace(parts.updater, guard=guard, searches=None, **apart)
    evaluator = replace(parts.evaluator, columns={}, **apart)
    epochs = _recast(parts.epochs, _OneUpdate, updater=updater, evaluator=evaluator, **apart)
    micro_batches = [MicroBatch(batch, size, turn * size) for turn in range(turns)]
    samples = size * turns * strategy.worker_mesh.data_size
    guard.applies, epochs.share = applies, Share(micro_batches, samples, samples)

    def note_manual_step(replica: Any) -> None:
        if updater.phase:
            updater.phase.stepped_manually = True

    stand_ins = {
        "_run_parts": replace(parts, updater=updater, evaluator=evaluator, epochs=epochs),
        "_run_status": replace(trainer._run_status, state=state, requests=apart["requests"]),
        "logger": get_logger(None),
        "set_epoch": lambda epoch: None,  # Nothing would follow what it unfreezes.
    }
    has_own_loop = not getattr(trainer.train, "__module__", "").startswith("itw.")
    with (
        replaced(trainer, **stand_ins),
        replaced(trainer.train_dataloader, driver=epochs.batches),
        replaced(runtime, on_manual_step=note_manual_step, on_manual_zero_grad=lambda: None),
        generators_kept(),
    ):
        try:
            for module in updater.models.trained:
                if not module.training:
                    module.train()
            trainer.train() if has_own_loop else trainer.train_epoch(0)
        except _Over:
            pass
        finally:
            updater.abandon()
    for replica in updater.models.replicas:
        replica.discard()


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Give an object these attributes for a while."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in attributes:
            setattr(owner, name, before[name]) if name in before else delattr(owner, name)


def _recast(part: Any, kind: type[T], **changes: Any) -> T:
    return kind(**{each.name: getattr(part, each.name) for each in fields(kind)} | changes)  # type: ignore[arg-type]

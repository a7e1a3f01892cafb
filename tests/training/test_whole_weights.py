"""`whole_weights` shows every strategy's weights alike. Without it, shards do not pass for them."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import itw
from tests.support import problems as p
from tests.support.pool import on
from tests.training.test_weight_edits import (
    EDITS,
    UPDATES,
    EachStep,
    clamp,
    clamped_after_each_update,
)

SHARDED = ["fsdp", "zero3", "zero3-offload"]


def inside(action, part=lambda model: model):
    def in_block(trainer):
        with trainer.strategy.whole_weights(part(trainer.model)):
            action(trainer)

    return [EachStep(in_block)]


def in_blocks(strategy):
    return {"name": "fsdp", "blocks": ["2"]} if strategy == "fsdp" else strategy


def average_of(model):
    return AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)).requires_grad_(False)


def update_average(trainer):
    trainer.average.update_parameters(trainer.model)


@on(["horovod", "zero2", *SHARDED], (3,))
def test_a_running_average_is_the_plain_one_across_a_resume(job):
    def work(strategy):
        for spec, steps in ((in_blocks(strategy), 2), ("ddp", 3), (strategy, None)):
            arguments = {"callbacks": inside(update_average), "checkpoints_location": "saved"}
            trainer = p.trainer(spec, config={"max_steps": steps}, resume="auto", **arguments)
            trainer.average = average_of(trainer.model)
            weights = p.fit(trainer)[0]
        return weights, trainer.average.state_dict()

    model = p.network()
    average = average_of(model)
    weights, _ = p.plain_loop(model, UPDATES, after=lambda: average.update_parameters(model))
    for result in job.run(work):
        p.assert_same(result, (weights, average.state_dict()))


@on(["ddp", "zero2", *SHARDED])
@pytest.mark.parametrize("how", EDITS)
def test_a_change_inside_is_kept(job, how):
    def work(strategy):
        callbacks = inside(lambda trainer: clamp(trainer.model, how))
        return p.fit(p.trainer(in_blocks(strategy), callbacks=callbacks))[0]

    for result in job.run(work):
        p.assert_same(result, clamped_after_each_update(how))


@on(SHARDED, (1, 3))
def test_a_state_dict_is_saved_and_loaded_with_ties_and_frozen_layers(job):
    def halve(model):
        model.load_state_dict({key: value / 2 for key, value in model.state_dict().items()})

    def halve_and_save(trainer):
        halve(trainer.model)
        assert trainer.model.output.weight is trainer.model.embedding.weight
        if trainer.strategy.is_main_worker:
            torch.save(trainer.model.state_dict(), "weights.pt")

    def work(strategy):
        return p.fit(p.trainer(strategy, p.Tied(), callbacks=inside(halve_and_save)), p.tokens())[0]

    model = p.Tied()
    expected, _ = p.plain_loop(model, p.batches(p.tokens(), 6), after=lambda: halve(model))
    for result in (*job.run(work), torch.load(job.folder / "weights.pt")):
        p.assert_same(result, expected)


@on(SHARDED)
def test_one_layer_at_a_time_and_between_the_passes_of_a_plain_loop(job):
    def work(spec):
        model, seen = p.network(), []
        optimizer = p.sgd(model)
        with itw.get_strategy(in_blocks(spec)) as strategy:
            strategy.distributed(model, optimizer)
            for batch in UPDATES:
                optimizer.zero_grad()
                loss = p.cross_entropy(model, batch)
                with strategy.whole_weights(model[2]):
                    seen.append(copy.deepcopy(model[2].state_dict()))
                    with pytest.raises(itw.UnsupportedError, match=r"lack most of 0\.weight"):
                        model.state_dict()
                strategy.backward(loss)
                with strategy.whole_weights(model[0]), strategy.whole_weights(model):
                    assert model[2].weight.equal(seen[-1]["weight"])
                    with pytest.raises(itw.UnsupportedError, match="inside whole_weights"):
                        optimizer.step()
                optimizer.step()
        return model.state_dict(), seen

    model = p.network()
    seen = [copy.deepcopy(model[2].state_dict())]
    weights, _ = p.plain_loop(
        model, UPDATES, after=lambda: seen.append(copy.deepcopy(model[2].state_dict()))
    )
    for result in job.run(work):
        p.assert_same(result, (weights, seen[:-1]))


class Penalised(itw.TorchTrainer):
    def compute_loss(self, batch):
        loss = p.cross_entropy(self.model, batch)
        return loss + sum(weight.square().sum() for weight in self.model.parameters())


MISTAKES = {
    "saving": (
        {"callbacks": [EachStep(lambda trainer: trainer.model.state_dict())]},
        r"state_dict\(\) would lack most of 0\.weight.*whole_weights",
    ),
    "averaging": ({"callbacks": [EachStep(update_average)]}, "change them inside.*whole_weights"),
    "a penalty": ({"kind": Penalised}, "A loss that reads them .* needs ddp"),
    "calling": (
        {"callbacks": inside(lambda trainer: trainer.model(UPDATES[0][0]), lambda model: model[2])},
        "cannot run.*inside whole_weights",
    ),
}


@on(["fsdp", "zero3"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_an_error_with_the_fix_and_the_model_comes_back(job, mistake):
    def work(strategy):
        arguments, message = MISTAKES[mistake]
        trainer = p.trainer(in_blocks(strategy), **arguments)
        trainer.average = average_of(trainer.model)
        with pytest.raises((itw.UnsupportedError, RuntimeError), match=message):
            p.fit(trainer)
        assert {type(weight) for weight in trainer.model.parameters()} == {nn.Parameter}
        return trainer.model.state_dict()

    expected, _ = p.plain_loop(p.network(), UPDATES[: mistake != "a penalty"])
    for result in job.run(work):
        p.assert_same(result, expected)

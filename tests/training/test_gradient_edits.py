"""Gradients that the user's code changes: the change holds, or it is an error."""

import pytest
import torch
from torch import nn

import itw
from tests.support import problems as p
from tests.support.pool import STRATEGIES, on
from tests.training.test_weight_edits import UPDATES, outcome
from tests.training.test_whole_weights import in_blocks

SHARDED_GRADIENTS = ("zero1", "zero2", "zero3")
EDITS = {
    "clipped": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "zeroed": lambda model, _: model[0].weight.grad.zero_(),
    "dropped": lambda model, _: model[0].zero_grad(),
    "through the optimizer": lambda _, optimizer: optimizer.param_groups[0]["params"][
        0
    ].grad.neg_(),
}


def mask(model):
    model[0].weight.register_hook(lambda gradient: gradient * (torch.arange(5) > 1))
    model[2].bias.register_hook(lambda gradient: None)
    model[2].bias.register_hook(lambda gradient: -gradient)
    model[2].weight.register_hook(torch.zeros_like).remove()
    return model


def edited_loop(model, optimizer, updates, how, backward=torch.Tensor.backward):
    for batch in updates:
        optimizer.zero_grad()
        backward(p.cross_entropy(model, batch))
        EDITS[how](model, optimizer)
        optimizer.step()


@on()
@pytest.mark.parametrize("when", ["before the run", "in the run"])
def test_a_hook_on_a_parameter_acts_once(job, when):
    class Mask(itw.Callback):
        def on_epoch_start(self, trainer):
            if when == "in the run":
                mask(trainer.model)

    def work(strategy):
        model = mask(p.network()) if when == "before the run" else p.network()
        arguments = {"callbacks": [Mask()], "config": {"batch_size": 2}}
        return outcome(p.trainer(in_blocks(strategy), model, **arguments))

    for result in job.run(work):
        p.assert_same(result, p.plain_loop(mask(p.network()), UPDATES)[0])


@on()
def test_hooks_in_a_plain_loop_with_an_uneven_last_update(job):
    def halve(weight):
        weight.grad.mul_(0.5)

    def hooked():
        model = mask(p.network())
        model[0].bias.register_post_accumulate_grad_hook(halve)
        return model

    def work(spec):
        model = hooked()
        optimizer = p.sgd(model)
        with itw.get_strategy(in_blocks(spec)) as strategy:
            strategy.distributed(model, optimizer)
            p.plain_steps(model, strategy.create_dataloader(p.data(), 3), optimizer)
        return model.state_dict()

    for result in job.run(work):
        p.assert_same(result, p.plain_loop(hooked(), UPDATES)[0])


@on(STRATEGIES)
@pytest.mark.parametrize("how", EDITS)
def test_a_change_between_the_backward_pass_and_the_step(job, how):
    class Editing(itw.TorchTrainer):
        def train_step(self, batch, batch_idx):
            loss = p.cross_entropy(self.model, batch)
            self.backward(loss)
            EDITS[how](self.model, self.optimizer)
            return loss, {}

    def by_hand(spec):
        model = p.network()
        optimizer = p.sgd(model)
        try:
            with itw.get_strategy(spec) as strategy:
                strategy.distributed(model, optimizer)
                loader = strategy.create_dataloader(p.data(), 3)
                edited_loop(model, optimizer, loader, how, strategy.backward)
        except itw.UnsupportedError as error:
            assert all(weight.grad is None for weight in model.parameters())
            return str(error)
        return model.state_dict()

    model = p.network()
    edited_loop(model, p.sgd(model), UPDATES, how)
    for results in job.run(lambda spec: (outcome(p.trainer(spec, kind=Editing)), by_hand(spec))):
        for result in results:
            if job.label.startswith(SHARDED_GRADIENTS):
                assert ".grad cannot be read or set" in result
            else:
                p.assert_same(result, model.state_dict())


@on(["zero1", "zero2"])
def test_a_compiled_model_may_run_again_before_the_step(job):
    def work(spec):
        torch.compiler.reset()
        model = p.network()
        optimizer, compiled = p.sgd(model), torch.compile(model, backend="eager")
        with itw.get_strategy(spec) as strategy:
            strategy.distributed(model, optimizer)
            for rows in (slice(0, 2), slice(2, 6)):
                share = (rows.stop - rows.start) / 6
                strategy.backward(share * p.cross_entropy(compiled, p.data()[rows]))
            optimizer.step()
        return model.state_dict()

    for result in job.run(work):
        p.assert_same(result, p.plain_loop(p.network(), UPDATES[:1])[0])

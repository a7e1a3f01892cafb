"""Leaving torch's wrappers out of an optimizer's step changes nothing that a user can see."""

import functools
import sys
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from itw.strategies.bare_step import step_bare


def optimizer_with_gradient(kind=optim.AdamW, **options):
    weight = nn.Parameter(torch.arange(5.0))
    weight.grad = torch.linspace(-1, 2, 5)
    return kind([weight], lr=0.1, **options), weight


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW, optim.SGD, optim.RMSprop])
def test_it_gives_torchs_bits_under_a_scheduler(kind):
    def trained(step):
        optimizer, weight = optimizer_with_gradient(kind, weight_decay=0.1)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for _ in range(3):
            step(optimizer)
            scheduler.step()
        return weight

    assert torch.equal(trained(lambda o: step_bare(o, ())), trained(lambda o: o.step()))
    assert torch.is_grad_enabled()


def test_the_wrappers_are_left_out():
    optimizer, _ = optimizer_with_gradient()
    optim.lr_scheduler.StepLR(optimizer, 1)
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    try:
        step_bare(optimizer, ())
    finally:
        sys.setprofile(None)
    assert "step" in called and "wrapper" not in called


def wrap(owner, note):
    original = owner.step

    @functools.wraps(original)
    def step(*args):
        note()
        return original(*args)

    return mock.patch.object(owner, "step", step)


WATCHERS = {
    "pre hook": lambda optimizer, note: optimizer.register_step_pre_hook(note),
    "post hook": lambda optimizer, note: optimizer.register_step_post_hook(note),
    "global pre hook": lambda _, note: register_optimizer_step_pre_hook(note),
    "global post hook": lambda _, note: register_optimizer_step_post_hook(note),
    "wrapped instance": wrap,
    "wrapped class": lambda optimizer, note: wrap(type(optimizer), note),
}


@pytest.mark.parametrize("watcher", WATCHERS)
def test_whatever_a_user_adds_to_the_step_runs(watcher):
    optimizer, weight = optimizer_with_gradient()
    step_bare(optimizer, ())
    before, seen = weight.detach().clone(), []
    with WATCHERS[watcher](optimizer, lambda *_: seen.append(1)):
        step_bare(optimizer, ())
    assert seen == [1] and not torch.equal(weight, before)


def test_a_profile_names_the_step():
    optimizer, _ = optimizer_with_gradient()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step_bare(optimizer, ())
    assert "Optimizer.step#AdamW.step" in {event.name for event in profile.events()}

"""The same hand-written loop twice. Lines marked `# itw` are not in a one-process loop."""

from itertools import islice

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

import itw

Strategy = itw.TorchDistributedStrategy


def on_strategy(
    strategy: Strategy,
    model: nn.Module,
    train: DataLoader,
    validation: DataLoader,
    optimizer: Optimizer,
    updates: list[int],
) -> list[float]:
    """`updates` says how many to take in each epoch. Returns the accuracy after each."""
    with strategy:  # itw
        model, optimizer, _ = strategy.distributed(model, optimizer)  # itw
        train, validation = map(strategy.create_dataloader, (train, validation))  # itw
        device, curve = strategy.device(), []  # itw
        for count in updates:
            model.train()
            for images, labels in islice(train, count):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
                strategy.backward(loss)  # itw
                optimizer.step()
            curve.append(accuracy(model, validation, strategy))
        return curve


def decorated(
    strategy: Strategy,
    model: nn.Module,
    train: DataLoader,
    validation: DataLoader,
    optimizer: Optimizer,
    updates: list[int],
) -> list[float]:
    @itw.distributed(strategy=strategy)  # itw
    def fit(
        model: nn.Module,
        train_dataloader: DataLoader,
        validation_dataloader: DataLoader,
        device: torch.device,
        optimizer: Optimizer,
    ) -> list[float]:
        curve = []
        for count in updates:
            model.train()
            for images, labels in islice(train_dataloader, count):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
                loss.backward()
                optimizer.step()
            curve.append(accuracy(model, validation_dataloader, strategy))
        return curve

    return fit(model, train, validation, optimizer=optimizer)  # The decorator gives the device.


@torch.no_grad()
def accuracy(model: nn.Module, loader: DataLoader, strategy: Strategy) -> float:
    model.eval()
    correct = 0
    for images, labels in loader:
        guesses = model(images.to(strategy.device())).argmax(1).cpu()
        if not strategy.is_filler:  # itw: a sharded model needs every worker in each forward pass.
            correct += int((guesses == labels).sum())
    return strategy.all_reduce(correct).item() / len(loader.dataset)  # itw

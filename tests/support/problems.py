"""Small problems, and the plain one-process PyTorch loop that gives their expected results."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import itw


def data(samples=25, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(samples, 5, generator=generator)
    return TensorDataset(inputs, torch.randint(3, (samples,), generator=generator))


def network(*middle, seed=1):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), *middle, nn.Tanh(), nn.Linear(7, 3))


def one_weight(value=0.0):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, value)
    return model


class Tied(nn.Module):
    """Seven embedding rows tied to the output layer, around a frozen layer and a trained one."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(2)
        self.embedding = nn.Embedding(7, 4)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.hidden = nn.Linear(4, 4)
        self.output = nn.Linear(4, 7, bias=False)
        self.output.weight = self.embedding.weight

    def forward(self, tokens):
        return self.output(self.hidden(self.frozen(self.embedding(tokens)).tanh()))


def tokens(samples=25):
    generator = torch.Generator().manual_seed(3)
    return TensorDataset(*torch.randint(7, (2, samples), generator=generator))


def batches(dataset, size):
    return [dataset[at : at + size] for at in range(0, len(dataset), size)]


def cross_entropy(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def sgd(model, lr=0.1, **options):
    return torch.optim.SGD(model.parameters(), lr=lr, **{"momentum": 0.9, **options})


def plain_loop(model, *arguments, **options):
    """Train on one process, and return the weights and each update's loss."""
    losses = plain_steps(model, *arguments, **options)
    return model.state_dict(), losses


def plain_steps(model, updates, optimizer=None, loss=cross_entropy, clip=None, after=None):
    optimizer, losses = optimizer or sgd(model), []
    for batch in updates:
        optimizer.zero_grad()
        value = loss(model, batch)
        value.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(value.item())
        if after:
            after()
    return losses


def trainer(strategy, model=None, epochs=1, kind=None, config=(), **arguments):
    """Unshuffled SGD in updates of 6, with nothing saved: the twin of `plain_loop`."""
    settings = {
        "global_batch_size": 6,
        "shuffle_train": False,
        "optimizer": "sgd",
        "optim_lr": 0.1,
        "progress": False,
        **dict(config),
    }
    arguments = {"random_seed": 0, "checkpoints_location": None, **arguments}
    model = network() if model is None else model
    return (kind or itw.TorchTrainer)(settings, epochs, model, strategy, **arguments)


def fit(trainer, *datasets):
    """The weights and the history, as a worker sends them back."""
    model = trainer.execute(*(datasets or [data()]))[3]
    return model.state_dict(), trainer.history


def assert_same(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)

"""`itw.sample` against the same operations on whole tensors in plain PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import itw
from itw import sample
from tests.layouts import models as m
from tests.support import problems as p


def split_over(workers, **options):
    return {"name": "ddp", "workers_per_sample": workers, **options}


def field(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def stencil(x, width):
    return sum((at + 1) * x[:, at : at + x.shape[1] - 2 * width] for at in range(2 * width + 1))


def fourier(x):
    rows = torch.fft.rfft(sample.split(x, 0), dim=1)
    return sample.join(torch.fft.fft(sample.swap(rows, 1, 0), dim=0), -1).abs()


def smoothed(width, periodic):
    mode = "circular" if periodic else "constant"
    return (
        lambda x: sample.join(
            stencil(sample.halo(sample.split(x, 1), 1, width, periodic), width), 1
        ),
        lambda x: stencil(functional.pad(x, (width, width), mode), width),
    )


OPERATIONS = [
    *(smoothed(width, periodic) for width in (0, 1, 2) for periodic in (False, True)),
    (fourier, lambda x: torch.fft.rfft2(x).abs()),
    (lambda x: sample.mean(sample.split(x, -1) ** 3), lambda x: (x**3).mean()),
    (
        lambda x: sample.join((part := sample.split(x, 0)) / sample.mean(part.exp()), 0),
        lambda x: x / x.exp().mean(),
    ),
]


def values_and_gradients(which):
    found = []
    for functions in OPERATIONS:
        output = functions[which](x := field(5, 11).requires_grad_())
        (output * field(output.shape)).sum().backward()
        found.append([output.detach(), x.grad])
    return found


def test_outside_a_split_they_act_on_the_whole_tensor():
    p.assert_same(values_and_gradients(0), values_and_gradients(1), 1e-12)


@pytest.mark.parametrize(("workers", "per_sample"), [(4, 4), (4, 2), (3, 3)])
def test_values_and_gradients_on_uneven_parts(pools, tmp_path, workers, per_sample):
    def work():
        with itw.get_strategy(split_over(per_sample)):
            return values_and_gradients(0), sample.split(torch.arange(11), 0).tolist()

    found, parts = zip(*pools[workers].run(work, tmp_path)[:per_sample], strict=True)
    assert list(parts) == [part.tolist() for part in torch.arange(11).tensor_split(per_sample)]
    for at, (output, gradient) in enumerate(values_and_gradients(1)):
        p.assert_same([own[at][0] for own in found], [output] * per_sample, 1e-12)
        p.assert_same(sum(own[at][1] for own in found) / per_sample, gradient, 1e-12)


def normalised():
    class Normalised(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.on_part = nn.Sequential(
                nn.Conv1d(3, 4, 3, bias=False), nn.BatchNorm1d(4), nn.Tanh()
            )
            self.on_whole = nn.Sequential(nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(36, 5))

        def forward(self, x):
            return self.on_whole(
                sample.join(self.on_part(sample.halo(sample.split(x, 2), 2, 1)), 2)
            )

    return Normalised()


@pytest.mark.parametrize(
    ("strategy", "config"),
    [
        (split_over(4), {"batch_size": 10}),
        (split_over(2), {"batch_size": 5, "sync_batchnorm": True}),
        (
            m.fsdp(blocks=[], tensor_parallel=2, tensor_plan={}),
            {"batch_size": 5, "sync_batchnorm": True},
        ),
    ],
)
def test_batchnorm_has_the_statistics_of_whole_samples(four, strategy, config):
    for weights, _ in four(lambda: p.fit(m.trainer(strategy, normalised(), 1, config), m.rings())):
        p.assert_same(weights, m.plain(normalised())[0])


def test_a_derivative_in_the_loss_is_taken_on_parts(four):
    class Slopes(itw.TorchTrainer):
        def compute_loss(self, batch):
            return loss(self.model, batch)

    def loss(model, batch):
        part = sample.split(batch[0], 2).clone().requires_grad_()
        output = model(sample.halo(part, 2, 1, periodic=True)).tanh()
        (slope,) = torch.autograd.grad(output.sum(), part, create_graph=True)
        return sample.mean(slope**2)

    def build():
        torch.manual_seed(0)
        return nn.Conv1d(3, 2, 3)

    for weights, _ in four(
        lambda: p.fit(m.trainer(split_over(4), build(), kind=Slopes), m.rings())
    ):
        p.assert_same(weights, m.plain(build(), loss=loss)[0])


class Noisy(nn.Module):
    def __init__(self, draw):
        super().__init__()
        torch.manual_seed(0)
        self.draw, self.layer = draw, nn.Linear(3, 5)

    def forward(self, x):
        return self.layer(sample.join(self.draw(sample.split(x, 2), x), 2).mean(2))


@pytest.mark.parametrize(
    ("draw", "matches"),
    [
        (lambda part, whole: part + sample.split(torch.randn_like(whole), 2), True),
        (lambda part, whole: functional.dropout1d(part, 0.5), True),
        (lambda part, whole: functional.dropout(part, 0.5), False),
    ],
    ids=["whole, then split", "by channel", "on the part"],
)
def test_random_draws(four, here, request, draw, matches):
    expected, _ = p.fit(m.trainer("none", Noisy(draw)), m.rings())
    weights, _ = four(lambda: p.fit(m.trainer(split_over(2), Noisy(draw)), m.rings()))[0]
    assert torch.allclose(weights["layer.weight"], expected["layer.weight"], atol=1e-5) == matches
    warns = "whole" not in request.node.name
    assert four.output.count("Random numbers are drawn while a sample is split") <= warns
    assert matches or "draw the whole tensor and give it to itw.sample.split" in four.output


def test_a_callback_on_one_worker_computes_whole_samples(four):
    class Draw(itw.Callback):
        def on_epoch_end(self, trainer):
            if trainer.strategy.is_main_worker:
                self.output = trainer.model(m.rings(2)[:][0]).detach()

    def work():
        p.fit(m.trainer("sample", callbacks=[draw := Draw()]), m.rings())
        return getattr(draw, "output", None)

    m.plain(model := m.Net())
    p.assert_same(four(work)[0], model(m.rings(2)[:][0]))


def test_mistakes_are_errors_that_name_the_fix(four):
    class OnPart(nn.Linear):
        def forward(self, x):
            return super().forward(sample.split(x, 2).mean(2))

    class SplitsEarly(TensorDataset):
        def __getitem__(self, at):
            return sample.split(self.tensors[0][at], 1), self.tensors[1][at]

    def work():
        def on_part():
            return m.trainer(split_over(4), OnPart(3, 5))

        differs = r" is \S+ on worker 0 but \S+ on worker 1, .*itw.sample.join or itw.sample.mean"
        with pytest.raises(itw.WorkerMismatchError, match=f"The loss{differs}"):
            p.fit(on_part(), m.rings())
        with pytest.raises(itw.WorkerMismatchError, match=f"summed loss{differs}"):
            on_part().evaluate(m.rings())
        with pytest.raises(itw.WorkerMismatchError, match=f"output{differs}"):
            on_part().predict(m.rings())
        with pytest.raises(itw.UnsupportedError, match="Let the dataset return whole samples"):
            p.fit(m.trainer("sample"), SplitsEarly(*m.rings()[:]))
        with pytest.raises(itw.UnsupportedError, match="bitwise cannot go with workers_per_sample"):
            p.fit(m.trainer("sample", config={"bitwise": True}), m.rings())

        with itw.get_strategy(split_over(4)) as strategy:
            part = sample.split(whole := field(3, 9).requires_grad_(), 1)
            with pytest.raises(itw.ConfigurationError, match="3, 2, 2, 2. .*most 2, or .*most 3"):
                sample.halo(part, 1, 3)
            with pytest.raises(itw.ConfigurationError, match="workers_per_sample of at most 3"):
                sample.split(whole, 0)
            with pytest.raises(itw.WorkerMismatchError, match=r"64\[\*, 3\].*worker 1 .*\[\*, 2\]"):
                sample.join(part, 0)
            with pytest.raises(itw.WorkerMismatchError, match="0 called itw.sample.mean.*1 .*join"):
                sample.mean(part) if strategy.is_main_worker else sample.join(part, 1)
            with pytest.raises(itw.UnsupportedError, match="cannot pass through itw.sample.mean"):
                torch.autograd.grad(sample.mean(part), part)
            strategy.distributed(nn.GroupNorm(1, 3), None)

    four(work)
    assert four.output.count("GroupNorm would take statistics of that part alone") == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sample.split(x, 2), r"shape \(2, 3\) has no dimension 2"),
        (lambda x: sample.halo(x, 1, -1), "0 or more, not -1"),
        (lambda x: sample.halo(x, 1, 4, periodic=True), "a width of at most 3"),
    ],
)
def test_slips_show_on_one_process(call, message):
    with pytest.raises(itw.ConfigurationError, match=message):
        call(torch.zeros(2, 3))

"""Subclasses, from one overridden step to a whole loop in itwinai's style."""

import pytest
import torch
from torchmetrics.classification import MulticlassAccuracy

import itw
from tests.support import problems as p
from tests.support.pool import ENGINES, on


class ByHand(itw.TorchTrainer):
    def train_step(self, batch, batch_idx):
        inputs, targets = (part.to(self.device) for part in batch)
        self.optimizer.zero_grad()
        prediction = self.model(inputs)
        loss = self.loss(prediction, targets)
        loss.backward()
        self.optimizer.step()
        self.log(loss.item(), "own_loss", step=self.train_glob_step, batch_idx=batch_idx)
        metrics = self.compute_metrics(true=targets, pred=prediction, batch_idx=0, stage="train")
        return loss, metrics


class InTheOldStyle(ByHand):
    def create_model_loss_optimizer(self):
        self.loss = torch.nn.CrossEntropyLoss()
        options = {}
        if self.strategy.name == "deepspeed":
            options["config_params"] = {"train_micro_batch_size_per_gpu": self.config.batch_size}
        self.model, self.optimizer, self.lr_scheduler = self.strategy.distributed(
            self.model, p.sgd(self.model, self.config.fc_lr), None, **options
        )

    def create_dataloaders(self, train_dataset, validation_dataset=None, test_dataset=None):
        self.train_dataloader, self.validation_dataloader = (
            self.strategy.create_dataloader(
                dataset=dataset, batch_size=self.config.batch_size, generator=self.torch_rng
            )
            for dataset in (train_dataset, validation_dataset)
        )

    def train(self):
        for epoch in range(self.epochs):
            self.train_dataloader.sampler.set_epoch(epoch)
            self.train_epoch(epoch)
            self.validation_epoch(epoch)
            if self.strategy.is_main_worker:
                self.save_checkpoint(f"epoch_{epoch}", epoch=epoch)

    def train_epoch(self, epoch):
        self.model.train()
        assert len(self.train_dataloader) == 4
        for batch_idx, batch in enumerate(self.train_dataloader):
            self.train_step(batch, batch_idx)
            self.train_glob_step += 1

    def validation_epoch(self, epoch):
        self.model.eval()
        with torch.no_grad():
            for batch_idx, batch in enumerate(self.validation_dataloader):
                self.validation_step(batch, batch_idx)


@on(ENGINES)
def test_a_subclass_in_itwinais_style_trains_in_step(job):
    def work(strategy):
        metrics = {"accuracy": MulticlassAccuracy(3, average="micro")}
        arguments = {"metrics": metrics, "checkpoints_location": "saved"}
        trainer = p.trainer(strategy, None, 2, InTheOldStyle, {"fc_lr": 0.1}, **arguments)
        return p.fit(trainer, p.data(24), p.data(5))

    results = job.run(work)
    model = p.network()
    expected, _ = p.plain_loop(model, 2 * p.batches(p.data(24), 6))
    inputs, targets = p.data(5).tensors
    for weights, history in results:
        p.assert_same(weights, expected)
        assert history.step.tolist() == [4, 8]
        assert history.validation_accuracy[1] == pytest.approx(
            (model(inputs).argmax(1) == targets).float().mean().item()
        )
    p.assert_same(itw.load_weights(job.folder / "saved" / "epoch_1"), expected)
    after_one_epoch, _ = p.plain_loop(p.network(), p.batches(p.data(24), 6))
    p.assert_same(itw.load_weights(job.folder / "saved" / "epoch_0"), after_one_epoch)


@on(ENGINES)
def test_stepping_by_hand_is_warned_of_and_refused_where_it_cannot_work(job):
    def work(strategy):
        for config, reason in [
            ({"batch_size": 1}, "accumulation"),
            ({"grad_clip_norm": 1}, "grad_clip_norm"),
            ({"precision": "fp16"}, "fp16"),
        ]:
            model = p.network()
            with pytest.raises(itw.UnsupportedError, match=rf"{reason}.*self\.backward\(loss\)"):
                p.fit(p.trainer(strategy, model, kind=ByHand, config=config))
            p.assert_same(model.state_dict(), p.network().state_dict(), 0)
        trainer = p.trainer(strategy, kind=ByHand)
        if not trainer.strategy.is_main_worker:
            return p.fit(trainer)
        with pytest.warns(itw.ItwWarning, match="unevenly are inexact"):
            return p.fit(trainer)

    (first, history), (second, _) = job.run(work)
    p.assert_same(first, second, 0)
    assert history.step.tolist() == [5] and history.train_loss.notna().all()


class OwnEpoch(itw.TorchTrainer):
    def train_epoch(self, epoch):
        for update in self.updates():
            for batch in update:
                self.backward(p.cross_entropy(self.model, batch))


@on(ENGINES, (3,))
def test_an_own_epoch_loop_keeps_fillers_accumulation_and_resuming(job):
    def work(strategy):
        for steps in (3, None):
            config = {"batch_size": 1, "max_steps": steps}
            saving = {"checkpoints_location": "saved", "resume": "auto"}
            result = p.fit(p.trainer(strategy, None, 2, OwnEpoch, config, **saving))
        return result

    expected, losses = p.plain_loop(p.network(), 2 * p.batches(p.data(), 6))
    for weights, history in job.run(work):
        p.assert_same(weights, expected)
        assert history.train_loss[0] == pytest.approx((6 * sum(losses[:4]) + losses[4]) / 25)


def forgets_backward(self, batch, batch_idx):
    loss = self.compute_loss(batch)
    loss.backward()
    return loss, {}


def clears_gradients(self, batch, batch_idx):
    self.optimizer.zero_grad()
    return itw.TorchTrainer.train_step(self, batch, batch_idx)


def ignores_updates(self, epoch):
    for _ in self.updates():
        pass


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"train_step": forgets_backward}, r"must call self\.backward"),
        ({"train_step": clears_gradients}, "would drop this update's earlier micro-batches"),
        ({"train_epoch": ignores_updates}, "for batch in update"),
        ({"compute_loss": lambda self, batch: self.model(batch[0])}, "Return its mean"),
        ({"batch_weight": lambda self, batch: -1}, "must be 0 or more"),
    ],
)
def test_mistakes_in_overrides_are_named(here, methods, message):
    kind = type("Mistaken", (itw.TorchTrainer,), methods)
    with pytest.raises(itw.ItwError, match=message):
        p.fit(p.trainer("none", kind=kind, config={"batch_size": 2, "precision": "bf16"}))
    assert not torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()


def test_hooks_are_called_in_order_and_a_trainer_can_run_again(here):
    class Noting(itw.TorchTrainer):
        def set_epoch(self, epoch):
            calls.append(f"set{epoch}")

        def validation_epoch(self, epoch):
            calls.append(f"validate{epoch}")
            return super().validation_epoch(epoch)

        def test_epoch(self, epoch):
            calls.append("test")
            return super().test_epoch(epoch)

    calls = []
    trainer = p.trainer("none", None, 3, Noting, validation_every=2, test_every=2)
    _, history = p.fit(trainer, *3 * [p.data()])
    assert calls == ["set0", "set1", "validate1", "test", "set2", "test"]
    assert history.validation_loss.notna().tolist() == [False, True, False]
    assert history.test_loss.notna().tolist() == [False, True, True]
    assert (trainer.train_glob_step, trainer.validation_glob_step) == (15, 5)
    expected = p.network()
    for _ in range(2):
        p.plain_loop(expected, 3 * p.batches(p.data(), 6))
    p.assert_same(p.fit(trainer)[0], expected.state_dict())

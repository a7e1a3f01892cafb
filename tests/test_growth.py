"""Costs that must not grow with a job's size. Each is counted, in calls or bytes, and not timed."""

import contextlib
import json
import sys
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import itw
from itw.callbacks import history_file, save_forecast
from itw.checkpoint import copies, folders, json_rows, manager
from itw.checkpoint.reading import checksum
from itw.data import orders
from itw.data.seeds import derive_seed
from tests.support import problems as p
from tests.support.operations import Operations
from tests.support.pool import on


@contextlib.contextmanager
def python_calls():
    """Counts this thread's calls of Python functions."""
    counted = SimpleNamespace(calls=0)

    def count(frame, event, argument):
        counted.calls += event == "call"

    sys.setprofile(count)
    try:
        yield counted
    finally:
        sys.setprofile(None)


def saving(*arguments, **options):
    return p.trainer("none", *arguments, checkpoints_location="saved", **options)


def spy(monkeypatch, owner, name, note=lambda *args: args):
    seen, call = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (seen.append(note(*args)), call(*args))[1])
    return seen


# Checkpoints


def test_pruning_is_linear_in_the_checkpoints(tmp_path):
    def calls(count):
        (run := tmp_path / str(count)).mkdir()
        for serial in range(count):
            (run / folders.entry_name(serial, serial, ["periodic"], None)).mkdir()
        with python_calls() as counted:
            folders.prune(run, count - 1)
        assert [entry.serial for entry in folders.entries(run)] == list(range(count - 1, 0, -1))
        return counted.calls

    assert calls(300) <= 10 * calls(30)


def test_a_save_that_can_displace_nothing_does_not_list_the_run(here, monkeypatch):
    pruned = spy(monkeypatch, folders, "prune")
    saving(config={"checkpoint_every_steps": 1}).execute(p.data())
    assert len(pruned) == 1 and len(folders.entries(here / "saved/run-0001")) >= 5


# Epochs


def history_in(run):
    return json.loads((run / "history.json").read_text())


def test_a_long_history_is_written_in_linear_size_and_is_whole_after_an_error(here, monkeypatch):
    class Fail(itw.Callback):
        def on_epoch_start(self, trainer):
            done = trainer.train_glob_step
            if done:
                assert 0.9 * done < len(history_in(trainer.run_folder)) <= done
            if done == 299:
                raise KeyError("stop")

    monkeypatch.setattr(history_file, "time", SimpleNamespace(monotonic=lambda: 0.0))
    monkeypatch.setattr(folders, "sync", lambda path: None)
    written = spy(
        monkeypatch, manager.CheckpointManager, "write_json", lambda *a: (a[1], len(a[2]))
    )
    with pytest.raises(KeyError):
        saving(epochs=300, callbacks=[Fail()]).execute(p.data(6))
    lengths = [rows for name, rows in written if name == "history.json"]
    assert lengths[:100] == list(range(1, 101)) and sum(lengths[100:]) < 11 * 299
    assert [row["epoch"] for row in history_in(here / "saved/run-0001")] == list(range(299))


def test_rows_that_were_held_back_are_written_during_a_long_epoch(here, monkeypatch):
    now, seen = [0.0], []

    class Slow(itw.Callback):
        def on_step_start(self, trainer):
            if trainer.train_glob_step >= 24:
                seen.append(len(history_in(trainer.run_folder)))
                now[0] += 1

    monkeypatch.setattr(history_file, "_SHORT_ROWS", 0)
    monkeypatch.setattr(history_file, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(history_file, "_NEW_PART", 1)
    saving(epochs=13, callbacks=[Slow()]).execute(p.data(12))
    assert seen == [1, 12] and len(history_in(here / "saved/run-0001")) == 13


def test_a_save_encodes_only_the_rows_that_are_new_or_changed(here, monkeypatch):
    class Edit(itw.Callback):
        def on_epoch_end(self, trainer):
            trainer.figures["notes"] = [float("inf")]
            rows.append(trainer.figures)
            if len(rows) == 12:
                rows[0]["notes"].append(1)

    rows, encoded = [], spy(monkeypatch, json_rows, "encode", lambda row, path, tensors: path)
    saving(epochs=12, callbacks=[Edit()], checkpoint_every=1).execute(p.data(6))
    paths = [f"run/cursor/rows/{at}" for at in (*range(11), *range(12))]
    assert [path for path in encoded if "/rows/" in path] == paths
    (resumed := saving(epochs=12, resume="auto")).execute(p.data(6))
    assert resumed.history.to_dict("records") == rows and rows[0]["notes"] == [float("inf"), 1]


def test_a_row_with_a_tensor_is_left_to_the_rest_of_the_checkpoint():
    texts, rows = json_rows.JsonRows("rows"), [{"a": 1}, {"a": 2}]
    assert json.loads(texts.text(rows)) == rows
    rows[0]["a"] = torch.ones(2)
    assert texts.text(rows) is None


# Samples


class Lazy(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index


class Noting(itw.TorchTrainer):
    def compute_loss(self, batch):
        vars(self).setdefault("seen", []).extend(batch.tolist())
        return self.model(torch.ones(1, 5)).sum()


def seen_by(strategy, data, epochs=2, config=(), **arguments):
    config = {"shuffle_train": True, "steps_per_epoch": 3, "batch_size": 2, **dict(config)}
    trainer = p.trainer(strategy, None, epochs, Noting, config, **arguments)
    trainer.execute(data)
    return trainer.seen


def computed(length, place, *key):
    """The recipe in docs/checkpoint-format.md."""
    base = next(b for b in range(int(length**0.5), length + 1) if b * b >= length)
    while True:
        high, low = divmod(place, base)
        for turn in range(8):
            x = (low + derive_seed(*key, turn)) % 2**64
            x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
            high, low = low, (high + (x ^ x >> 31)) % base
        if (place := high * base + low) < length:
            return place


def first_of_two_epochs(length):
    return [computed(length, at, 0, "train", e, 0, "order") for e in (0, 1) for at in range(18)]


@pytest.mark.parametrize("length", [1, 2, 17, 1024, 1025, 5000])
def test_a_computed_order_has_each_sample_once_however_it_is_sliced(length):
    order = orders.Shuffled(length, "key")
    backwards = [order[at : at + 70] for at in reversed(range(0, length, 70))]
    assert torch.cat(backwards[::-1]).tolist() == order[:].tolist()
    assert sorted(order[:].tolist()) == list(range(length))
    assert order[:17].tolist() == [computed(length, at, "key") for at in range(min(length, 17))]


def test_a_computed_order_mixes_as_a_drawn_one_does():
    length, count = orders.LONGEST_LISTED + 1, 200_000
    first, second = (orders.Shuffled(length, key)[:count] * 20 // length for key in "ab")
    # Where each sample lies, against the next one, the one a digit on, and the next epoch's.
    for other in (first.roll(1), first.roll(3163), second):
        cells = torch.bincount(20 * first + other, minlength=400).double()
        chi_squared = ((cells - count / 400) ** 2 / (count / 400)).sum()
        assert abs(chi_squared - 399) < 4 * (2 * 399) ** 0.5


def test_a_trillion_samples_need_no_index(here):
    assert seen_by("none", Lazy(10**12), config={"shuffle_train": False}) == 2 * list(range(18))
    assert seen_by("none", Lazy(10**12)) == first_of_two_epochs(10**12)


@on(["ddp"], (3,))
def test_a_computed_order_is_kept_by_other_workers_that_resume(job, here):
    arguments = {"data": Lazy(10**12), "checkpoints_location": "saved", "resume": "auto"}
    seen = seen_by("none", config={"max_steps": 2}, **arguments)
    shares = job.run(partial(seen_by, **arguments))
    seen += [index for at in range(0, 8, 2) for own in shares for index in own[at : at + 2]]
    assert seen == first_of_two_epochs(10**12)


def test_a_run_from_before_computed_orders_keeps_its_own_through_every_resume(here, monkeypatch):
    run = partial(seen_by, "none", Lazy(100), checkpoints_location="saved", resume="auto")
    seen = run(config={"max_steps": 2})
    last = folders.resolve("saved")
    manifest, before = (
        json.loads((last / "manifest.json").read_text()),
        checksum(last / "manifest.json"),
    )
    del manifest["run"]["data"]["lists_every_order"]
    (last / "manifest.json").write_text(json.dumps(manifest))
    sums = (last / "SHA256SUMS").read_text()
    (last / "SHA256SUMS").write_text(sums.replace(before, checksum(last / "manifest.json")))
    monkeypatch.setattr(orders, "LONGEST_LISTED", 99)
    seen += run(config={"max_steps": 4}) + run()
    seeds = [derive_seed(0, "train", epoch, 0, "order") for epoch in (0, 1)]
    drawn = [torch.randperm(100, generator=torch.Generator().manual_seed(s))[:18] for s in seeds]
    assert seen == torch.cat(drawn).tolist()
    assert seen_by("none", Lazy(100)) == first_of_two_epochs(100)


def test_a_long_sampler_is_drawn_only_as_far_as_the_epoch_goes(here):
    class Backwards(Lazy):
        def __iter__(self):
            for at in range(self.length):
                assert at < 18
                yield self.length - 1 - at

    loader = DataLoader(Lazy(10**12), 2, sampler=Backwards(10**12))
    seen = seen_by("none", loader, config={"shuffle_train": False})
    assert seen == 2 * [10**12 - 1 - at for at in range(18)]


# Tensors


def layers(count, width=5):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


@on(["fsdp"])
def test_fsdp_steps_lists_of_tensors_without_dtensors_dispatch(job):
    kinds = [
        partial(torch.optim.AdamW, lr=0.01, fused=True),
        partial(torch.optim.Adam, lr=0.01, foreach=True, weight_decay=0.1, amsgrad=True),
        partial(torch.optim.SGD, lr=0.1, foreach=True, weight_decay=0.1, momentum=0.9),
    ]

    def work(spec):
        results = []
        for make in kinds:
            model, seen = p.network(), []
            with itw.get_strategy(spec) as strategy:
                model, optimizer, _ = strategy.distributed(model, make(model.parameters()))
                for batch in p.batches(p.data(18), 6):
                    optimizer.zero_grad()
                    p.cross_entropy(model, batch).backward()
                    with Kinds(seen):
                        optimizer.step()
                results.append(
                    (set(seen), {k: v.full_tensor() for k, v in model.named_parameters()})
                )
        return results

    class Kinds(Operations):
        def __init__(self, seen):
            super().__init__()
            self.seen = seen

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.__name__.startswith(("_fused", "_foreach")):
                self.seen += [type(each).__name__ for each in args[0]]
            return operator(*args, **(kwargs or {}))

    for make, (types, weights) in zip(kinds, job.run(work)[0], strict=True):
        model = p.network()
        p.assert_same(
            weights, p.plain_loop(model, p.batches(p.data(18), 6), make(model.parameters()))[0]
        )
        assert types == {"Tensor"}


@on(["zero3"], (1,))
def test_zero3s_second_update_is_linear_in_the_tensors(job):
    def calls(spec, count):
        class Count(itw.Callback):
            def on_step_start(self, trainer):
                found.append(stack.enter_context(python_calls()))

            def on_step_end(self, trainer):
                stack.close()

        found, stack = [], contextlib.ExitStack()
        p.trainer(spec, layers(count), callbacks=[Count()]).execute(p.data(12))
        return found[1].calls

    [(few, many)] = job.run(lambda spec: (calls(spec, 6), calls(spec, 60)))
    assert many <= 10 * few


@on(["zero3"], (1,))
def test_zero3_keeps_the_weights_gathered_that_deepspeed_would(job):
    def kept(spec, distance, indexed):
        from unittest import mock

        from itw.strategies.deepspeed import stage3

        model, found = layers(5), []
        model[3].weight = model[1].weight
        for layer in model:
            note = lambda *_: found.append([w.ds_status.name for w in model.parameters()])  # noqa: E731
            layer.register_forward_pre_hook(note)
        options = spec["config"]["zero_optimization"] | {"stage3_max_reuse_distance": distance}
        options["stage3_prefetch_bucket_size"] = 0
        spec = spec | {"config": {"zero_optimization": options}}
        with mock.patch.object(stage3, "index_reuse", stage3.index_reuse if indexed else id):
            p.trainer(spec, model).execute(p.data(18))
        return found

    distances = 0, 30, 31, 10**9
    [pairs] = job.run(lambda spec: [[kept(spec, d, i) for i in (0, 1)] for d in distances])
    assert all(deepspeeds == own for deepspeeds, own in pairs)
    assert pairs[0][0] != pairs[-1][0] and pairs[1][0] != pairs[2][0]


# The first save


@pytest.mark.parametrize(
    ("config", "arguments", "validates", "prepares"),
    [
        ({"checkpoint_every_steps": 3}, {}, False, True),
        ({}, {"checkpoint_every": 1}, False, True),
        ({}, {}, True, True),
        ({}, {}, False, False),
        ({"checkpoint_every_steps": 10}, {"checkpoint_every": 2}, False, False),
        ({"checkpoint_every_minutes": 60}, {}, False, False),
        ({"max_steps": 4}, {}, True, False),
    ],
)
def test_memory_is_prepared_for_a_save_that_training_will_wait_for(
    here, monkeypatch, config, arguments, validates, prepares
):
    class Slow(itw.Callback):
        def on_step_start(self, trainer):
            for thread in threading.enumerate():
                if thread.name == "itw-checkpoint-memory":
                    thread.join()

    made = spy(monkeypatch, copies, "_allocate", lambda form: (threading.current_thread(), form))
    model = p.network(nn.Linear(7, 40_000), nn.Linear(40_000, 7).requires_grad_(False))
    config = config | {"optim_lr": 1e-4}
    trainer = saving(model, 2, config=config, callbacks=[Slow()], **arguments)
    weights, _ = p.fit(trainer, p.data(), p.data() if validates else None)
    in_background = [thread is not threading.current_thread() for thread, _ in made]
    assert in_background == [prepares] * 14  # Eight weights, of which six have momentum.
    p.assert_same(itw.load_weights("saved"), weights, 0)


def test_a_save_by_the_clock_is_prepared_half_way_to_it(here, monkeypatch):
    trainer = saving(config={"checkpoint_every_minutes": 10})
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 110 * trainer.train_glob_step)
    monkeypatch.setattr(save_forecast, "time", clock)
    prepared = spy(monkeypatch, copies.Copies, "prepare", lambda *_: trainer.train_glob_step)
    trainer.execute(p.data(36))
    assert prepared == [4]


def test_a_save_that_comes_early_or_differs_from_the_forecast_is_right():
    held, large = copies.Copies(), torch.randn(600, 600)
    held.prepare({"a": large, "b": large, "gone": large, "half": large})
    given = {"a": large.T, "b": large[:500], "half": large.bfloat16(), "new": large[0, 0]}
    held.take(given)
    p.assert_same(dict(held), given, 0)
    assert "itw-checkpoint-memory" not in [thread.name for thread in threading.enumerate()]


def test_a_loader_process_shares_none_of_a_saves_memory():
    held = copies.Copies()
    held.take({"a": torch.ones(1 << 19)})
    peek = lambda _: held["a"].numpy().any()  # noqa: E731
    loader = DataLoader([0], num_workers=1, collate_fn=peek, multiprocessing_context="fork")
    assert list(loader) == [False] and held["a"].all()

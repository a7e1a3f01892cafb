"""What `predict` returns or writes, and the memory that it takes for that."""

import ctypes
import json
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import itw
from itw.data.batches import concatenate
from itw.errors import ConfigurationError, DataError
from itw.loop import predictions
from tests.support import problems as p
from tests.support.pool import on

Pair = namedtuple("Pair", ["left", "right"])


def predict(step, count=7, strategy="none", batch_size=2, **arguments):
    class Predictor(itw.TorchTrainer):
        def predict_step(self, batch):
            return step(batch[0], self.model)

    config = {"batch_size": batch_size, "global_batch_size": batch_size}
    trainer = p.trainer(strategy, p.one_weight(2.0), kind=Predictor, config=config)
    return trainer.predict(TensorDataset(torch.arange(float(count))[:, None]), **arguments)


def mixed(ids, model):
    names = [f"é{int(each)}" for each in ids]
    return {"a/b": Pair(model(ids), ids.bfloat16()[:, 0]), "names": names, "unused": None}


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.randn(3, n).T,
        lambda n: torch.randn(()),
        lambda n: {"a": Pair(torch.randn(n) > 0, torch.randn(n, 2, dtype=torch.cfloat).conj())},
        lambda n: (torch.randn(n, 0), torch.randn(n, 1).bfloat16().expand(n, 4)),
        lambda n: (torch.randn(n, n), torch.arange(n)),
        lambda n: torch.ones(n, dtype=torch.float if n > 1 else torch.int8),
        lambda n: [{"boxes": torch.randn(at, 4), "id": at} for at in range(n)],
        lambda n: torch.randn(n, 3).to_sparse(),
        lambda n: list(range(n)),
    ],
)
@pytest.mark.parametrize("copies_below", [0, 1000])
def test_joining_by_the_batch_gives_what_joining_at_the_end_does(make, copies_below, monkeypatch):
    monkeypatch.setattr(predictions, "_EXCHANGE_BYTES", copies_below)
    batches, joined = [make(n) for n in (3, 0, 3, 1)], predictions.Joined()
    for batch in batches:
        joined.add(batch)
    p.assert_same(joined.result(), concatenate(batches), 0)


@on(["ddp"])
def test_memory_stays_near_the_outputs_size_or_far_below_it_with_files(job):
    def added(strategy, to):
        def megabytes(field):
            lines = Path("/proc/self/status").read_text().splitlines()
            return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))

        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = megabytes("VmRSS")
        result = predict(lambda ids, _: ids.expand(-1, 1 << 16), 800, strategy, 2, to=to)
        most = megabytes("VmHWM") - before
        column = (
            torch.from_numpy(np.load("out/output.npy", "r")[:, -1].copy()) if to else result[:, -1]
        )
        assert column.tolist() == list(range(800))
        return most

    def work(strategy):
        predict(mixed, strategy=strategy)  # The first call imports.
        return added(strategy, None), added(strategy, "out")

    for in_memory, in_files in job.run(work):  # Of 200 MB.
        assert in_memory < 280 and in_files < 60
    (job.folder / "out/output.npy").unlink()


@on(["fsdp", "zero3"], (3,))
def test_files_and_a_function_get_every_sample_in_order(job):
    def work(strategy):
        taken = []
        assert predict(mixed, 23, strategy, to="out") is None
        predict(mixed, 23, strategy, to=taken.append)
        with pytest.raises(DataError, match="out already has a%2Fb.left.npy"):
            predict(mixed, 5, strategy, to="out")
        return [name for output in taken for name in output["names"]]

    names, out = [f"é{at}" for at in range(23)], job.folder / "out"
    assert job.run(work) == [names, [], []]
    files = sorted(file.name for file in out.iterdir())
    assert files == ["a%2Fb.left.npy", "a%2Fb.right.npy", "names.jsonl"]
    assert np.load(out / files[0]).tolist() == [[2.0 * at] for at in range(23)]
    assert np.load(out / files[1]).tolist() == list(range(23))
    assert list(map(json.loads, (out / files[2]).read_text().splitlines())) == names


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda ids, _: ids.expand(-1, len(ids)), r"float32 \[2\], and then of float32 \[1\]"),
        (lambda ids, _: list(ids), "must make the same ones"),
        (lambda ids, _: {"a.b": ids, "a": {"b": ids}}, "once each"),
        (lambda ids, _: (ids, [object()]), "which JSON cannot hold"),
    ],
)
def test_outputs_that_files_cannot_hold_leave_none(here, step, message):
    with pytest.raises(DataError, match=message):
        predict(step, to="out")
    assert not list((here / "out").iterdir())


def test_a_place_that_is_no_folder_is_refused_before_any_work(here):
    (here / "taken").write_text("mine")
    for to, error in [
        ("a.npy", ConfigurationError),
        ("memory://a", ConfigurationError),
        ("taken", DataError),
    ]:
        with pytest.raises(error, match="folder"):
            predict(None, to=to)
    assert [file.read_text() for file in here.iterdir()] == ["mine"]


def test_a_function_computes_outside_the_models_autocast(here):
    types, trainer = [], p.trainer("none", config={"precision": "bf16", "batch_size": 2})
    trainer.predict(p.data(6), to=lambda _: types.append((torch.eye(2) @ torch.eye(2)).dtype))
    assert types == [torch.float] * 3


def test_names_beside_tensors_are_kept_for_every_sample(here):
    found = predict(mixed)
    assert found["names"] == [f"é{at}" for at in range(7)] and found["unused"] is None
    assert found["a/b"].left.flatten().tolist() == list(range(0, 14, 2))
    assert concatenate([(torch.ones(1, n), [n]) for n in (1, 2)])[1] == [1, 2]

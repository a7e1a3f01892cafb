"""`itw plan`: its figures against real runs and arithmetic, and what it prints."""

import ctypes
import gc
import json
import re

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from itw.config.sizes import bytes_in
from itw.data.batches import tensors_in
from itw.errors import ConfigurationError
from itw.strategies.planning.layouts import layouts_for
from itw.strategies.planning.trace import Cluster
from tests.cli import planned, toy
from tests.support.needs import need_module
from tests.support.pool import on

GB = 10**9


def plans(forked, folder, *requests):
    with forked(planned.SCRIPT, "write_plans", *map(json.dumps, requests), cwd=folder) as command:
        assert command.wait(300) == 0, command.output
    return json.loads((folder / "plans.json").read_text())


@pytest.fixture(scope="module")
def small_plans(forked, tmp_path_factory):
    requests = [(name, 2, 2, GB) for name in ("encoder", "accumulating")]
    return plans(forked, tmp_path_factory.mktemp("plans"), *requests)


class Allocated(TorchDispatchMode):
    """The most that malloc has handed out after any operator, which owes nothing to itw's count."""

    def __init__(self):
        super().__init__()

        class Info(ctypes.Structure):
            _fields_ = [("counts", ctypes.c_size_t * 10)]

        self._info = ctypes.CDLL(None).mallinfo2
        self._info.restype = Info
        gc.collect()
        self._before, self.peak = self._in_use(), 0

    def _in_use(self):
        counts = self._info().counts
        return counts[4] + counts[7]  # Mapped blocks, and those on the heap.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if any(each.numel() > 10_000 for each in tensors_in(result)):
            self.peak = max(self.peak, self._in_use() - self._before)
        return result


def real_peak(name, strategy):
    with Allocated() as allocated:
        getattr(planned, name)(strategy)
    return allocated.peak


@on(["ddp", "fsdp"], (2,))
def test_the_memory_is_within_15_percent_of_a_real_runs(job, small_plans):
    def work(strategy):
        planned.encoder(strategy)  # Libraries keep what they allocate on first use.
        return {name: real_peak(name, strategy) for name in ("encoder", "accumulating")}

    for name, real in job.run(work)[0].items():
        assert small_plans[name][job.label]["peak"] == pytest.approx(real, rel=0.15)


def test_the_traffic_is_a_rings_and_accumulating_multiplies_fsdps(small_plans):
    model = planned.Encoder()
    whole, blocks = (sum(p.nbytes for p in each.parameters()) for each in (model, model.encoder))
    for name, turns in (("encoder", 1), ("accumulating", 4)):
        rows = small_plans[name]
        assert rows["ddp"]["traffic"] == [whole, 0] and rows["pick"]["layout"] == "ddp"
        # The blocks are gathered for the backward pass again, and the rest stays whole.
        assert rows["fsdp"]["traffic"] == [turns * (2 * whole + blocks) / 2, 0]


def test_a_large_model_is_planned_without_its_memory_and_by_its_own_tensor_plan(forked, tmp_path):
    need_module("transformers")
    found = plans(forked, tmp_path, ("llama", 64, 8, 20 * GB))
    rows, weights = found["llama"], 4 * (3 * 8192 * 32768 + 2 * 8192 * (32768 + 8192 + 512))
    assert found["resident"] < weights / 4
    # Weights, DDP's buckets and Adam's two moments are in memory together.
    assert rows["ddp"]["peak"] > 4 * weights and rows["ddp"]["largest"] == 0
    hybrid, split = rows["{name: fsdp, shard_size: node}"], rows["{name: fsdp, tensor_parallel: 4}"]
    assert hybrid["peak"] - rows["fsdp"]["peak"] > 3 * weights * (1 / 8 - 1 / 64)
    assert hybrid["traffic"][1] == pytest.approx(2 * weights * 7 / 8, rel=1e-3)
    assert split["peak"] < rows["fsdp"]["peak"] and split["batch_size"] == 4
    # Each node still needs every weight once, but each worker only a quarter of them.
    assert split["traffic"][1] == pytest.approx(rows["fsdp"]["traffic"][1], rel=1e-3)
    assert split["traffic"][0] < rows["fsdp"]["traffic"][0]
    assert rows["pick"]["layout"] == split["layout"]
    assert [row["is_traced"] for name, row in rows.items() if "zero" in name] == 3 * [False]


def test_the_jobs_own_mesh_and_a_step_that_reads_values(forked, tmp_path):
    rows = plans(forked, tmp_path, ("own_mesh", 4, 4, GB))["own_mesh"]
    ddp, halves = rows["ddp"], rows["{name: ddp, workers_per_sample: 2}"]
    assert halves["largest"] // 2 == ddp["largest"] and not halves["is_traced"]
    assert (ddp["global_batch_size"], halves["global_batch_size"]) == (16, 8)
    # Half of each layer is gathered twice and reduced, and 16 MB are all-reduced each way.
    assert rows["{name: fsdp, tensor_parallel: 2}"]["traffic"] == [3 * 4e6 / 2 + 2 * 16e6, 0]
    assert "{name: fsdp, tensor_parallel: 2, workers_per_sample: 2}" in rows
    assert "select every element" in ddp["notes"][0]


def test_hybrid_sharding_crosses_the_nodes_once_however_many_micro_batches(forked, tmp_path):
    rows = plans(forked, tmp_path, ("four_turns", 4, 2, GB))["four_turns"]
    assert rows["{name: fsdp, shard_size: node}"]["traffic"][1] == 4e6
    assert rows["fsdp"]["traffic"][1] == 4 * 4e6


def test_the_command_shrinks_the_batch_to_fit_and_writes_nothing(forked, tmp_path):
    (tmp_path / "itw_.py").write_text("from itw.cli import main\nmain()")
    (tmp_path / "job.yaml").write_text(toy.JOB + "logger: csv\n")

    def plan(*words):
        with forked("itw_.py", "plan", "job.yaml", "-n", 1, *words, cwd=tmp_path) as command:
            return command.wait(120), command.output

    code, output = plan("--device-memory", "2 kB", "global_batch_size=1000")
    row = re.search(r"^ddp +1000 +[\d.]+ kB +no +(\d+) +0 B +0 B +traced$", output, re.M)
    picked = re.search(r"Pick strategy: ddp, with batch_size: (\d+) and .*: 1000", output)
    assert code == 0 and 0.9 * int(row[1]) < int(picked[1]) <= int(row[1]), output
    code, output = plan("--device-memory", "20B")
    assert code == 1 and "Nothing fits" in output
    assert {path.name for path in tmp_path.iterdir()} == {"itw_.py", "job.yaml"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-n", 8, "--device-memory", 80], "--device-memory is '80'. Write an amount and its unit"),
        (["-n", 8, "--device-memory", "80 GiBs"], "Write an amount and its unit"),
        (["-n", 12, "--device-memory", "80GB"], "do not fill nodes of 8. Set --gpus-per-node"),
    ],
)
def test_wrong_options_are_refused(itw_here, words, message):
    assert message in itw_here("plan", toy.SCRIPT, *words).error


def test_amounts_are_read_as_people_write_them():
    written = {"80GB": 80 * GB, " 80 gb": 80 * GB, "80G": 80 * GB, "1.5GiB": 3 << 29, GB: GB}
    assert {text: bytes_in(text, "it") for text in written} == written


@pytest.mark.parametrize("key", ["shard_size", "tensor_parallel", "workers_per_sample"])
@pytest.mark.parametrize("count", [3, 16, "many"])
def test_a_mesh_that_the_workers_cannot_form_is_refused(key, count):
    with pytest.raises(ConfigurationError, match=f"{key}.*{count}"):
        layouts_for({"name": "fsdp", key: count}, Cluster(8, 4))

"""Tokens per second, MFU, peak memory and energy, against arithmetic and stand-in counters."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import itw
from itw.callbacks.flops import FlopCount
from itw.cluster import energy
from itw.cluster.peaks import peak_by_name
from itw.tools.report.page import write_report
from tests.support import problems as p
from tests.support.operations import Operations
from tests.support.pool import on

# Forward and both gradients are 2 FLOPs a weight each. The first layer's input needs no gradient.
FLOPS_PER_SAMPLE = 4 * 5 * 7 + 6 * 7 * 3
PEAK = {"device_peak_tflops": 1e-6}


def rows_of(strategy, model=None, data=None, epochs=2, **arguments):
    trainer = p.trainer(strategy, model, epochs, checkpoints_location="saved", **arguments)
    weights, _ = p.fit(trainer, data or p.data())
    trainer.strategy.barrier()
    return json.loads((trainer.run_folder / "history.json").read_text()), weights


def flops_per_sample(row, workers=1):
    return row["mfu"] * 1e6 * workers / row["samples_per_second"]


@on(["ddp", "horovod", "fsdp", "zero3"], (2,))
def test_mfu_counts_the_models_own_work_and_changes_no_weight(job):
    # Three micro-batches leave one worker a filler, which must count no more than recomputation.
    config = {"batch_size": 2, "activation_checkpointing": True}

    def work(strategy):
        return rows_of(strategy, config=config | PEAK), rows_of(strategy, config=config)

    (rows, weights), (unknown, expected) = job.run(work)[0]
    assert [flops_per_sample(row, 2) for row in rows] == pytest.approx(2 * [FLOPS_PER_SAMPLE])
    p.assert_same(weights, expected, 0)
    assert not {"mfu", "tokens_per_second"} & unknown[0].keys()


def test_mfu_waits_for_an_update_that_runs_and_is_absent_where_bits_count(here):
    class SkipsFirst(itw.Callback):
        def on_step_start(self, trainer):
            if trainer.train_glob_step == 0:
                trainer.skip_step()

    rows, _ = rows_of("none", config=PEAK, callbacks=[SkipsFirst()])
    assert flops_per_sample(rows[1]) == pytest.approx(FLOPS_PER_SAMPLE)
    assert "mfu" not in rows_of("none", config=PEAK | {"bitwise": True, "batch_size": 2})[0][0]


def test_attention_and_derivatives_in_the_loss_are_counted():
    query = torch.ones(2, 3, 8, 4, requires_grad=True)
    with FlopCount() as count:
        nn.functional.scaled_dot_product_attention(query, query, query)
    assert count.total == 2 * 2 * (2 * 3 * 8 * 8 * 4)
    inputs, weight = torch.ones(2, 5, requires_grad=True), torch.ones(5, 3)
    with FlopCount() as count:
        torch.autograd.grad((inputs @ weight).sum(), inputs, create_graph=True)
    assert count.total == 2 * 2 * (2 * 5 * 3)


def test_compiled_code_stays_compiled_while_it_is_counted(here):
    calls = []

    def backend(graph, inputs):
        return lambda *args: calls.append(1) or graph(*args)

    rows, _ = rows_of("none", epochs=1, config=PEAK | {"compile": {"backend": backend}})
    torch.compiler.reset()
    assert len(calls) == 5
    if "mfu" in rows[0] or torch.__version__ >= "2.9":
        assert flops_per_sample(rows[0]) == pytest.approx(FLOPS_PER_SAMPLE)


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 3)

    def forward(self, input_ids, attention_mask=None):
        return self.embedding(input_ids).mean(1)


@on(["ddp"], (2,))
def test_tokens_leave_padding_out_and_memory_is_the_largest_workers(job):
    ids = torch.ones(25, 10, dtype=torch.long)
    masks = (torch.arange(10) < torch.arange(25)[:, None] % 4 + 1).long()
    padded = [
        {"input_ids": each, "attention_mask": mask, "label": 0}
        for each, mask in zip(ids, masks, strict=True)
    ]

    def work(strategy):
        peak = 1000 * (1 + itw.get_strategy(strategy).global_rank())
        with mock.patch("itw.cluster.memory.peak_bytes", lambda device: peak):
            sets = padded, TensorDataset(ids, ids[:, 0])
            return [rows_of(strategy, Words(), data)[0][1] for data in sets]

    for row, tokens in zip(job.run(work)[0], (int(masks.sum()), 250), strict=True):
        assert row["tokens_per_second"] / row["samples_per_second"] == pytest.approx(tokens / 25)
        assert row["peak_memory_bytes"] == 2000


def test_counting_reads_no_number_back_in_an_update(here):
    batch = {"input_ids": torch.ones(2, 4).long(), "attention_mask": torch.ones(2, 4).long()}
    trainer = p.trainer("none", Words())
    p.fit(trainer, TensorDataset(batch["input_ids"], torch.zeros(2).long()))
    with Operations() as seen:
        trainer._run_parts.usage._count_tokens(batch)
    assert seen.of("count_nonzero") and not seen.reads


ZONES = {"0": "package-0", "0:0": "core", "0:1": "dram", "1": "psys"}


def set_zones(folder, microjoules):
    for number, name in ZONES.items():
        (zone := folder / f"intel-rapl:{number}").mkdir(parents=True, exist_ok=True)
        for file, text in (("name", name), ("max_energy_range_uj", 10**9)):
            (zone / file).write_text(f"{text}\n")
        (zone / "energy_uj").write_text(f"{microjoules % 10**9}\n")


class Uses360JoulesAnUpdate(itw.Callback):
    def on_step_start(self, trainer):
        trainer.strategy.barrier()
        if trainer.strategy.is_main_worker:
            used = int(Path("rapl/intel-rapl:0/energy_uj").read_text())
            set_zones(Path("rapl"), used + 360 * 10**6)
        trainer.strategy.barrier()


@on(["ddp"], (2,))
def test_energy_counts_each_zone_once_through_wraps_and_a_resume(job):
    set_zones(job.folder / "rapl", 0)

    def work(strategy):
        arguments = {"callbacks": [Uses360JoulesAnUpdate()], "resume": "auto", "logger": "jsonl"}
        with (
            mock.patch.object(energy, "POWERCAP", Path("rapl")),
            mock.patch.multiple("itw.callbacks.usage", _POLL_SECONDS=0, _READING_SHARE=1),
        ):
            rows_of(strategy, epochs=1, config=PEAK, **arguments)
            rows = rows_of(strategy, epochs=2, config=PEAK, **arguments)[0]
            if itw.get_strategy(strategy).global_rank():
                energy.POWERCAP = Path("unreadable")
            return rows, rows_of(strategy, callbacks=arguments["callbacks"])[0]

    rows, partly_known = job.run(work)[0]
    # Five updates, in the package and the memory that both workers share.
    assert [row["energy_kwh"] for row in rows] == pytest.approx([0.001, 0.002])
    assert "energy_kwh" not in partly_known[0] and partly_known[0]["peak_memory_bytes"] > 1e7
    write_report([job.folder / "mllogs"], page := job.folder / "report.html")
    assert all(name in page.read_text() for name in ("energy_kwh", "mfu", "peak_memory_bytes"))


DRIVERS = """
#include <stdint.h>
#include <string.h>
static uint64_t calls;
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **handle) {
    *handle = &calls;
    return strcmp(uuid, "GPU-abc") ? 6 : 0;
}
int nvmlDeviceGetTotalEnergyConsumption(void *handle, unsigned long long *millijoules) {
    *millijoules = (1ULL << 40) + 2500 * ++calls;
    return handle == &calls ? 0 : 2;
}
int rsmi_init(uint64_t flags) { return flags; }
int rsmi_num_monitor_devices(uint32_t *count) { *count = 3; return 0; }
int rsmi_dev_pci_id_get(uint32_t at, uint64_t *id) {
    *id = 1ULL << 32 | (0xC0 + at) << 8;
    return 0;
}
int rsmi_dev_energy_count_get(uint32_t at, uint64_t *ticks, float *resolution, uint64_t *time) {
    *ticks = 1000000 * at * ++calls, *resolution = 15.25, *time = 0;
    return 0;
}
"""


def test_the_gpu_libraries_are_called_as_their_headers_say(tmp_path, monkeypatch):
    library = str(tmp_path / "drivers.so")
    words = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(words, input=DRIVERS, text=True, check=True, timeout=60)
    card = SimpleNamespace(uuid="abc", pci_domain_id=1, pci_bus_id=0xC2, pci_device_id=0)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda device: card)

    def joules(hip, library):
        monkeypatch.setattr("torch.version.hip", hip)
        monkeypatch.setattr(energy, "ROCM_SMI" if hip else "NVML", library)
        return [counter.joules() for counter in energy.counters_of(torch.device("cuda"))]

    assert joules(None, library) == pytest.approx([2.5])
    assert joules("6.4", library) == pytest.approx([30.5])
    assert joules(None, str(tmp_path / "missing.so")) == []
    card.uuid, card.pci_bus_id = "other", 7
    assert joules(None, library) == joules("6.4", library) == []


def test_a_peak_is_known_only_for_the_very_model():
    peaks = {
        "NVIDIA H100 80GB HBM3": 989,
        "NVIDIA H100 PCIe": 756,
        "NVIDIA GH200 120GB": 989,
        "NVIDIA A100-SXM4-40GB": 312,
        "NVIDIA L40S": 362,
        "AMD Instinct MI250X": 191.5,
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb": None,
        "NVIDIA RTX A1000": None,
        "NVIDIA L40": None,
    }
    assert {name: peak_by_name(name, "bf16") for name in peaks} == peaks
    assert peak_by_name("Tesla V100-SXM2-32GB", "fp32") == 15.7

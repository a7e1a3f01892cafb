"""The real launchers. Any of them can start any strategy."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import itw
from itw.cluster import cores
from tests.support import problems as p
from tests.support.needs import need_module, need_program
from tests.support.pool import Pool, on
from tests.support.processes import BIN, ROOT, free_port, run

SCRIPT = ROOT / "tests/support/every_engine.py"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}


def command(launcher):
    port = free_port()
    return {
        "python": [sys.executable],
        "deepspeed": [BIN / "deepspeed", "--num_accelerators=2", f"--master_port={port}"],
        "accelerate": [
            *(BIN / "accelerate", "launch", "--multi_gpu", "--num_processes=2"),
            f"--main_process_port={port}",
        ],
        "horovodrun": [BIN / "horovodrun", "--gloo", "-np", "2", sys.executable],
        "mpirun": ["mpirun", "-np", "2", sys.executable],
    }[launcher]


@pytest.mark.parametrize(
    ("launcher", "workers", "names"),
    [
        ("python", 1, ["none", "ddp", "fsdp", "horovod", "accelerate"]),
        ("deepspeed", 2, ["deepspeed", "ddp"]),
        ("accelerate", 2, ["accelerate", "horovod"]),
        ("horovodrun", 2, ["horovod", "fsdp", "horovod"]),
        ("mpirun", 2, ["horovod", "deepspeed", "accelerate", "horovod"]),
    ],
)
def test_a_real_launch_gives_the_plain_result(tmp_path, launcher, workers, names):
    for package in {"horovod", "deepspeed", "accelerate"} & set(names):
        need_module(package)
    if launcher == "mpirun":
        need_program("mpirun")
    output = run(
        *command(launcher), SCRIPT, *names, cwd=tmp_path, env=NO_GPU | {"RESULTS": tmp_path}
    )
    assert output.output.count("ddp runs undistributed") == (workers == 1)
    expected, _ = p.plain_loop(p.network(), p.batches(p.data(), 6))
    for rank in range(workers):
        seen, results = torch.load(tmp_path / f"{rank}.pt")
        assert seen == (launcher, workers, "fp32")
        p.assert_same(results, dict.fromkeys(names, expected))


@pytest.fixture
def fresh_pool():
    pool = Pool(2, env=NO_GPU)
    yield pool
    pool.close()


def test_a_users_own_process_group_is_adopted_and_left_open(fresh_pool, tmp_path):
    need_module("horovod")

    def work():
        import horovod.torch as hvd

        dist.init_process_group("gloo")
        group = dist.group.WORLD
        weights, _ = p.fit(p.trainer("ddp"))
        assert dist.group.WORLD is group
        # Under torchrun, this makes each process a Horovod job of its own.
        hvd.init()
        with pytest.raises(itw.LaunchError, match="Horovod sees 1 workers, but torchrun started 2"):
            p.fit(p.trainer("horovod"))
        dist.barrier()
        dist.destroy_process_group()
        return weights

    for weights in fresh_pool.run(work, tmp_path):
        p.assert_same(weights, p.plain_loop(p.network(), p.batches(p.data(), 6))[0])


def test_under_mpirun_adasum_works_and_only_loopback_is_opened(tmp_path):
    need_module("horovod")
    need_program("mpirun")

    def work():
        p.fit(p.trainer("ddp"))
        addresses = {address.ip for address in listening()}
        # Orthogonal gradients add up under Adasum, and equal ones average.
        dataset = [(row, 0.0) for row in torch.tensor([[2.0, 0], [0, 4], [1, 1], [1, 1]])]
        model = nn.Linear(2, 1, bias=False)
        nn.init.zeros_(model.weight)
        config = {
            "loss": lambda output, _: output.mean(),
            "optim_momentum": 0,
            "global_batch_size": 2,
        }
        trainer = p.trainer(ROOT / "strategies/horovod-adasum.yaml", model, config=config)
        return addresses, p.fit(trainer, dataset)[0]["weight"]

    pool = Pool(2, ["mpirun", "-np", "2"], env=NO_GPU)
    try:
        for addresses, weight in pool.run(work, tmp_path):
            assert addresses == {"127.0.0.1"}
            p.assert_same(weight, torch.tensor([[-0.3, -0.5]]))
    finally:
        pool.close()


@on(["ddp"])
def test_gloos_threads_are_patient_for_the_run_only(job):
    def policies():
        names = {int(n.parent.name): n.read_text() for n in Path("/proc/self/task").glob("*/comm")}
        return {os.sched_getscheduler(t) for t, name in names.items() if "gloo_tcp" in name}

    def work(spec):
        with itw.get_strategy(spec):
            during = policies()
        return during, policies()

    assert job.run(work) == 2 * [({os.SCHED_BATCH}, {os.SCHED_OTHER})]


@pytest.mark.parametrize(
    ("cpus", "threads", "shares"),
    [
        ([range(4)] * 2, 2, [{0, 1}, {2, 3}]),
        ([range(4)] * 2, 1, [set(), set()]),
        ([range(2)] * 3, 1, [set(), set(), set()]),
        ([range(2), range(2, 4)], 2, [set(), set()]),
        ([(4, 6), (1, 3), (4, 6), (1, 3)], 1, [{4}, {1}, {6}, {3}]),
    ],
)
def test_cores_are_dealt_out_only_where_the_threads_fill_them(cpus, threads, shares):
    members = [SimpleNamespace(host="node", cpus=list(own)) for own in cpus]
    assert [cores.share_of(members, rank, threads) for rank in range(len(cpus))] == shares


@pytest.mark.parametrize("bind", [True, False])
def test_workers_keep_to_their_own_cores_for_the_run_only(bind, pools, tmp_path):
    def work():
        class Look(itw.Callback):
            def on_step_end(self, trainer):
                self.seen = os.sched_getaffinity(0)

        before, threads, look = os.sched_getaffinity(0), torch.get_num_threads(), Look()
        torch.set_num_threads(max(len(before) // 2, 1))
        p.fit(p.trainer("ddp", config={"bind_cores": bind}, callbacks=[look]))
        torch.set_num_threads(threads)
        after = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
        return look.seen, all(own == before for own in after)

    everything = sorted(os.sched_getaffinity(0))
    half, odd = divmod(len(everything), 2)
    shares = [everything[:half], everything[half:]] if bind and not odd else 2 * [everything]
    assert pools[2].run(work, tmp_path) == [(set(share), True) for share in shares]


@on(["horovod"])
def test_horovods_rendezvous_is_closed_once_all_have_joined(job):
    def work(spec):
        import horovod.torch as hvd

        seen, real_init = {}, hvd.init

        def init():
            seen.update(os.environ, during=listening())
            real_init()

        with mock.patch.object(hvd, "init", init), itw.get_strategy(spec):
            return (
                ("127.0.0.1", int(seen["HOROVOD_GLOO_RENDEZVOUS_PORT"])),
                seen["during"],
                listening(),
            )

    rendezvous, during, after = job.run(work)[0]
    assert rendezvous in during and rendezvous not in after
    assert {address.ip for address in during | after} == {"127.0.0.1"}

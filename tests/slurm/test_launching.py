"""People's own job scripts: itw must see the launch that they meant."""

import json
import shlex
from pathlib import Path

import pytest

from tests.slurm.cluster import ADDRESSES
from tests.support.needs import need_module

pytestmark = pytest.mark.slurm

ROLL_CALL = shlex.quote(str(Path(__file__).with_name("roll_call.py")))
ONE_NODE = ["--nodes=1", "--nodelist=node1"]


def members(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def test_torchrun_inside_a_one_task_job_has_its_own_workers(cluster, tmp_path):
    line = f"srun torchrun --standalone --nproc-per-node=2 {ROLL_CALL} job"
    cluster.sbatch("--ntasks=1", "--wrap", line, cwd=tmp_path).succeed()
    assert len(members(tmp_path, "job")) == 2


def test_plain_python_in_an_allocation_waits_for_nobody(cluster, tmp_path):
    output = cluster.sbatch(
        "--ntasks=4", "--wrap", f"python {ROLL_CALL} job", cwd=tmp_path
    ).succeed()
    assert len(members(tmp_path, "job")) == 1
    assert "4 tasks" in output and "runs on 1 worker" in output


@pytest.mark.parametrize("launches", ["jobs", "steps"])
def test_two_launches_share_a_node_and_listen_on_loopback_only(cluster, tmp_path, launches):
    lines = [
        f"srun --exact --ntasks=2 python {ROLL_CALL} {name} ddp {other}"
        for name, other in ("ab", "ba")
    ]
    if launches == "steps":
        scripts = [["--ntasks=4", "--wrap", f"{lines[0]} & {lines[1]} && wait $!"]]
    else:
        scripts = [["--ntasks=2", "--wrap", line] for line in lines]
    for job in [cluster.sbatch(*ONE_NODE, *words, cwd=tmp_path) for words in scripts]:
        job.succeed()

    for name in "ab":
        found = members(tmp_path, name)
        assert [(member["host"], member["name"]) for member in found] == [("node1", name)] * 2
        addresses = {address for member in found for address, _ in member["listening"]}
        assert addresses == {"127.0.0.1"}


def test_the_users_address_and_port_win_and_horovod_opens_nothing_wider(cluster, tmp_path):
    need_module("horovod")
    # The nodes do not know each other as "elsewhere", so only the user's address can work.
    line = f"srun env SLURM_STEP_NODELIST=elsewhere python {ROLL_CALL} job horovod"
    env = {"MASTER_ADDR": ADDRESSES["node1"], "MASTER_PORT": 12345}
    cluster.sbatch("--nodes=2", "--wrap", line, cwd=tmp_path, env=env).succeed()

    first, second = members(tmp_path, "job")
    assert (first["host"], second["host"]) == ("node1", "node2")
    assert 12345 in [port for _, port in first["listening"]]
    for member in (first, second):
        addresses = {address for address, port in member["listening"] if port != 12345}
        assert addresses == {ADDRESSES[member["host"]]}


def test_doctor_measures_the_link_between_the_nodes(cluster, tmp_path):
    line = "srun itw doctor --strategies ddp --json >report.json"
    cluster.sbatch("--nodes=2", "--wrap", line, cwd=tmp_path).succeed()

    # srun joins the workers' outputs, so this also fails if more than one of them prints.
    report = json.loads((tmp_path / "report.json").read_text())
    checks = {check["name"]: check for check in report["checks"]}
    assert (report["launcher"]["name"], report["launcher"]["workers"]) == ("srun", 2)
    assert checks["network"]["figures"]["nodes"] == ["node1", "node2"]
    assert checks["bandwidth"]["figures"]["bytes_per_second"] > 0
    assert checks["ddp"]["status"] == "ok"

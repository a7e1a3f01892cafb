"""What is read from each launcher's environment. tests/test_launches.py starts the real ones."""

import pytest
import torch

import itw
from itw.cluster.devices import choose_device
from itw.cluster.launcher import detect, first_host

SRUN = {
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "2",
    "SLURM_LOCALID": "0",
    "SLURM_NTASKS": "4",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
}


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu-a[007-009,12],b3", "gpu-a007"),
        ("x1,y[2,4]", "x1"),
        ("r[1-2]n[03-04]", "r1n03"),
        ("127.0.0.[1-2]", "127.0.0.1"),
    ],
)
def test_first_host(nodes, first):
    assert first_host(nodes) == first


def test_srun():
    launch = detect(SRUN)
    assert (launch.launcher, launch.rank, launch.world_size, launch.address) == (
        "srun",
        2,
        4,
        "gpu07",
    )
    assert detect(SRUN | {"SLURM_STEP_NUM_NODES": "1"}).address == "127.0.0.1"


def test_jobs_and_steps_get_their_own_ports_and_the_users_wins():
    others = [{}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "42"}]
    assert len({detect(SRUN | other).port for other in others}) == 3
    launch = detect(SRUN | {"MASTER_ADDR": "head", "MASTER_PORT": "1234"})
    assert (launch.address, launch.port) == ("head", 1234)


def test_torchrun_wins_over_the_slurm_step_around_it():
    inner = {"RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "x"}
    launch = detect(SRUN | inner)
    assert (launch.launcher, launch.rank, launch.world_size) == ("torchrun", 1, 2)


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_JOB_ID": "41", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
        SRUN | {"SLURM_STEP_ID": "4294967290"},
        SRUN | {"SLURM_PTY_PORT": "1"},
    ],
)
def test_plain_python_in_an_allocation_runs_alone_and_says_so(env):
    launch = detect(env)
    assert launch.world_size == 1 and "srun python" in launch.notice


@pytest.mark.parametrize(
    ("env", "message"),
    [({"RANK": "2", "WORLD_SIZE": "2"}, "worker 2 of 2"), ({"RANK": "x"}, "RANK is 'x'")],
)
def test_a_broken_environment_is_named(env, message):
    with pytest.raises(itw.LaunchError, match=message):
        detect(env)


def test_device_choice():
    assert choose_device(2, gpus=0) == torch.device("cpu")
    assert choose_device(2, gpus=1) == torch.device("cuda:0")
    assert choose_device(2, gpus=4) == torch.device("cuda:2")
    assert choose_device(2, gpus=4, requested="cuda:3") == torch.device("cuda:3")
    assert choose_device(2, gpus=4, requested="cpu") == torch.device("cpu")
    with pytest.raises(itw.LaunchError, match="at most 2 workers"):
        choose_device(2, gpus=2)

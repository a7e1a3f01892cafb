import pytest

from tests.cli.conftest import itw_here  # noqa: F401
from tests.slurm.conftest import cluster, session_cluster  # noqa: F401
from tests.support.needs import need_module
from tests.support.processes import environment


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    """For searches that this process runs."""
    need_module("optuna")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # Also restores what checking a job adds.
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    for name in ("PYTHONPATH", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, environment()[name])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)

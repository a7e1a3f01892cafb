import gc
import os

import pytest
import torch
from hypothesis import settings

from tests.support.forked import fork_server
from tests.support.pool import Job, Pool, need_engine

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# The workers need the cores more. For the collector, see support/startup/sitecustomize.py.
torch.set_num_threads(1)
gc.set_threshold(200_000)

CORE_JOBS = [
    ("none", 1),
    *((label, 2) for label in ("ddp", "accelerate", "fsdp", "zero2", "zero3")),
]


def pytest_addoption(parser):
    parser.addoption(
        "--core", action="store_true", help=f"of the tests on workers, run only {CORE_JOBS}"
    )
    parser.addoption(
        "--random-jobs", default="0:40", metavar="FIRST[:END]", help="the seeds of the random jobs"
    )


def is_core(item):
    job = item.callspec.params.get("job") if hasattr(item, "callspec") else None
    return job in CORE_JOBS or item.get_closest_marker("core") or "pools" not in item.fixturenames


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("core"):
        config.hook.pytest_deselected(items=[item for item in items if not is_core(item)])
        items[:] = filter(is_core, items)
    # Under xdist, the tests that share a costly fixture run in the one process that has it.
    for item in items:
        for name in {"pools", "session_cluster", "gpus"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(name))


@pytest.fixture(scope="session")
def pools():
    # The GPU tests start workers of their own; these compare with plain PyTorch on the CPU.
    env = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": 1}
    started = {n: Pool(n, env=env) for n in (1, 2, 3, 4)}
    yield started
    for pool in started.values():
        pool.close()


@pytest.fixture(scope="session")
def forked():
    with fork_server() as start:
        yield start


@pytest.fixture
def jobs(pools, tmp_path):
    def make(label, workers):
        need_engine(label)
        return Job(label, pools[workers], tmp_path)

    return make


@pytest.fixture
def job(request, jobs):
    return jobs(*request.param)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """For a trainer in the test's own process, which must leave no variable behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    before = dict(os.environ)
    yield tmp_path
    changed = {name for name, _ in before.items() ^ os.environ.items()}
    # torch's compiler notes its cache folder there when an optimizer first imports it.
    assert changed <= {"PYTEST_CURRENT_TEST", "TORCHINDUCTOR_CACHE_DIR"}

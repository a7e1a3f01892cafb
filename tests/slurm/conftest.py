import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.slurm.cluster import Cluster
from tests.support.needs import need, need_program


@pytest.fixture(scope="session")
def session_cluster():
    need(os.geteuid() == 0, "root, to start a Slurm cluster in network namespaces")
    for program in ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter"):
        need_program(program)
    probe = subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "true"])
    need(probe.returncode == 0, "the right to create namespaces (a privileged container has it)")
    # Not pytest's folder: the path of a socket must be short.
    with tempfile.TemporaryDirectory(prefix="itw-slurm-") as folder:
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture
def cluster(session_cluster):
    yield session_cluster
    session_cluster.reset()

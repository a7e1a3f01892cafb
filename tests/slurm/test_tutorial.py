"""The tutorial's last step. tests/test_docs.py runs the others."""

import shlex
import shutil

import pytest

from tests.support.manual import TUTORIAL_FILES, assert_shows, tutorial_steps
from tests.support.processes import BIN

pytestmark = pytest.mark.slurm


def test_the_tutorial_s_job_ends_on_the_plain_loop_s_loss(cluster, tmp_path):
    shutil.copytree(TUTORIAL_FILES, tmp_path, dirs_exist_ok=True)
    *_, (command, reply), (_, log) = tutorial_steps().items()
    program, *words = shlex.split(command)
    output = cluster.run(BIN / program, *words, cwd=tmp_path, env={"ITW_SITE": ""}).stdout
    assert_shows(output, reply)
    output = cluster.job(output).succeed()
    assert_shows(output, log)
    assert "2 worker(s) on 2 node(s)" in output

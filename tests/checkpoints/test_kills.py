import re
import sys

from tests.support.processes import ROOT, run


def test_a_job_killed_at_random_moments_ends_as_the_unbroken_one(tmp_path):
    script = ROOT / "benchmarks/kill_and_resume.py"
    output = run(sys.executable, script, "--kills=8", "--seed=1", cwd=tmp_path).output
    assert "8 kills" in output and "every restart resumed" in output
    assert float(re.search(r"by (\S+)\.$", output.strip())[1]) <= 1e-5

"""`itw doctor` on one machine; tests/slurm runs it under srun."""

import json
import os
import sys

from tests.support.processes import ROOT, run


def checks(text):
    report = json.loads(text)
    return report, {check["name"]: check for check in report["checks"]}


def test_a_crashing_engine_hides_no_other(tmp_path):
    broken = tmp_path / "horovod"
    broken.mkdir()
    (broken / "__init__.py").write_text("import os; os._exit(5)")
    env = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    words = ("-n", 2, "--json", "--strategies", "horovod,ddp")
    result = run("itw", "doctor", *words, cwd=tmp_path, env=env, check=False)
    report, found = checks(result.output)
    assert result.returncode == 1 and not report["ok"] and report["versions"]["torch"]
    assert found["horovod"]["status"] == "failed" and "code 5" in found["horovod"]["detail"]
    assert "reinstall" in found["horovod"]["fix"]
    assert found["ddp"]["status"] == "ok" and found["ddp"]["figures"]["weight_difference"] < 1e-6


def test_an_engine_that_was_asked_for_must_be_installed(itw_here, monkeypatch):
    monkeypatch.setitem(sys.modules, "horovod", None)
    result = itw_here("doctor", "--strategies", "horovod")
    assert result.code == 1 and "FAILED Not installed" in result.out
    assert "itw install horovod" in result.out

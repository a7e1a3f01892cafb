"""`itw.launch`, from scripts and from a real notebook kernel."""

import os
import sys
import threading
import time

import pytest

import itw
from tests.support.needs import need_module
from tests.support.processes import Command, run, torchrun

UNGUARDED = """\
import itw

def total():
    with itw.get_strategy("ddp") as strategy:
        return strategy.global_rank(), int(strategy.all_reduce(strategy.global_rank() + 1))

print(f"result {itw.launch(total, workers=2)}\\n", end="")
"""
CELLS = [
    """\
import itw, psutil, torch
from tests.cli import toy

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line = toy.line()

    def forward(self, x):
        return self.line(x)

def train():
    config = dict(global_batch_size=8, shuffle_train=False, loss="mse", optimizer="sgd", lr=0.05)
    trainer = itw.TorchTrainer(config, 1, Net(), checkpoints_location=None)
    print("I am worker", trainer.strategy.global_rank())
    return trainer.execute(toy.points())[-1]
""",
    """\
model = itw.launch(train, workers=2)
assert type(model) is Net
torch.testing.assert_close(dict(model.line.state_dict()), toy.by_plain_pytorch(), atol=1e-6, rtol=0)
""",
    """\
class Planted(Exception):
    pass

def fail():
    with itw.get_strategy("ddp") as strategy:
        if strategy.global_rank() == 1:
            raise Planted("only here")
        strategy.barrier()

try:
    itw.launch(fail, workers=2)
except Planted as error:
    print("caught", error, *error.__notes__)
assert not psutil.Process().children()
""",
]
EXECUTE = """\
import nbclient, nbformat
notebook = nbformat.read("in.ipynb", 4)
nbclient.NotebookClient(notebook, timeout=200, kernel_name="python3").execute()
print("".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs))
"""


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    assert run(sys.executable, "script.py", cwd=tmp_path).output == "result (0, 3)\n"


def test_under_a_launcher_every_worker_gets_the_main_one_s_result(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    assert run(*torchrun(2), "script.py", cwd=tmp_path).output.count("result (0, 3)") == 2


def test_from_a_notebook(tmp_path):
    need_module("nbclient"), need_module("ipykernel")
    import nbformat

    cells = list(map(nbformat.v4.new_code_cell, CELLS))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "in.ipynb")
    env = {"IPYTHONDIR": tmp_path, "JUPYTER_RUNTIME_DIR": tmp_path}
    output = run(sys.executable, "-c", EXECUTE, cwd=tmp_path, env=env, timeout=420).output
    assert "I am worker 0" in output and "I am worker 1" in output
    caught = output.partition("caught only here Raised on worker 1 of 2:")[2]
    assert 'raise Planted("only here")' in caught


def test_workers_do_not_outlive_a_killed_caller(tmp_path):
    code = "import itw, time; itw.launch(lambda: (print('started'), time.sleep(600)), 1)"
    with Command(sys.executable, "-c", code, cwd=tmp_path, env={"TMPDIR": tmp_path}) as command:
        command.wait_for("started")
        (worker,) = [each for each in command.alive() if each.pid != command.process.pid]
        command.process.kill()
        for _ in range(100):
            if worker not in command.alive():
                break
            time.sleep(0.1)
        assert not command.alive()


def test_a_worker_that_dies_is_named():
    with pytest.raises(itw.WorkerError, match="Worker 1 of 2 exited with code 7"):
        itw.launch(lambda: os.environ["RANK"] == "1" and os._exit(7), workers=2)


def test_what_cannot_run_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(itw.LaunchError, match="cannot be sent"):
        itw.launch(lambda: lock, workers=2)
    with pytest.raises(itw.LaunchError, match="1 or more"):
        itw.launch(print, workers=0)
    with pytest.raises(itw.LaunchError, match="takes a function"):
        itw.launch(None)

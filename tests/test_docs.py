"""The examples in the README and docs/ run, and the reference is complete."""

import ast
import json
import re
import shlex
import shutil
import sys

import pytest
import torch

import itw
from tests import test_mnist
from tests.cli import test_verify
from tests.support import problems as p
from tests.support import trackers
from tests.support.manual import (
    TUTORIAL,
    TUTORIAL_FILES,
    assert_shows,
    blocks,
    side,
    tutorial_steps,
)
from tests.support.needs import need_module
from tests.support.processes import BIN, ROOT, run, run_as_typed

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HAVE_THEIR_OWN_TESTS = {test_mnist.TUTORIAL, test_verify.DOCUMENTED}
WRITTEN = {
    "README.md": "outputs/mnist/model.pt",
    "cli.md": "model.safetensors",
    "plan.md": ".",  # It only prints.
    "report.md": "compare.html",
    "restarts.md": "outputs/mnist/model.pt",
    "scaling.md": "scaling",
}
# As `python FILE` does, but in a process that has torch already.
AS_PYTHON = """import runpy, sys
sys.path.insert(0, "")
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def commands(page):
    """The lines that need neither a cluster nor a set-up; tests/slurm runs those that do."""
    lines = [line for block in blocks(page, "sh", "bash") for line in block.splitlines()]
    local = [
        line for line in lines if line.startswith(("itw ", "torchrun use", "torchrun --nproc"))
    ]
    return [
        line
        for line in local
        if not re.search("submit|slurm", line) and line not in HAVE_THEIR_OWN_TESTS
    ]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.name != "lightning.md"],
    ids=lambda page: page.name,
)
def test_python_examples_run_on_two_workers(pools, tmp_path, page):
    code = "\n".join(blocks(page, "python"))
    ran = pools[2].run(lambda: exec(code, {"__name__": "example"}) or True, tmp_path)
    assert ran == [True, True] and "Traceback" not in pools[2].output


def test_the_tutorial_shows_its_files():
    (diff,), (callback,) = blocks(TUTORIAL, "diff"), blocks(TUTORIAL, "py")
    assert side(diff, "-") == (TUTORIAL_FILES / "plain.py").read_text()
    assert side(diff, "+") == (TUTORIAL_FILES / "train.py").read_text()
    assert callback in (TUTORIAL_FILES / "crash.py").read_text()


def test_the_tutorial_prints_what_it_shows(forked, tmp_path):
    shutil.copytree(TUTORIAL_FILES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "python.py").write_text(AS_PYTHON)
    *local, _, _ = tutorial_steps().items()  # tests/slurm has the last two.
    for command, shown in local:
        program, *words = shlex.split(command)
        with forked(
            "python.py" if program == "python" else BIN / program, *words, cwd=tmp_path
        ) as c:
            assert c.wait() == (137 if "crash.py" in words else 0), c.output
        assert_shows(c.output, shown)
        if "--resume" in words:
            assert "Epoch 1/4" not in c.output
    first, *others = map(itw.load_weights, sorted(tmp_path.glob("checkpoints/run-*")))
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=1e-5)


@pytest.mark.parametrize("peer", ["lightning", "accelerate"])
def test_a_ported_script_trains_the_weights_of_the_original(forked, pools, tmp_path, peer):
    need_module(peer)
    (diff,) = blocks(ROOT / f"docs/from-{peer}.md", "diff")
    (tmp_path / "before.py").write_text(f"{side(diff, '-')}torch.save(model.state_dict(), 'w.pt')")
    with forked("before.py", cwd=tmp_path) as before:
        assert before.wait() == 0, before.output
    code = side(diff, "+")
    (after,) = pools[1].run(
        lambda: exec(code, names := {}) or names["model"].state_dict(), tmp_path
    )
    torch.testing.assert_close(after, torch.load(tmp_path / "w.pt"), rtol=0, atol=1e-5)


def messages_in(path):
    """A file's strings, with a mark where an f-string has a value. Docstrings are left out."""
    if path.suffix == ".sh":
        return re.findall(r'itw_(?:say|fail) "(.*)', path.read_text())
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [
        "".join(str(p.value) if isinstance(p, ast.Constant) else "…" for p in parts)
        for node in nodes
        if isinstance(node, ast.Constant | ast.JoinedStr) and node not in docstrings
        for parts in [getattr(node, "values", [node])]
    ]


def test_every_message_of_the_troubleshooting_page_is_in_the_source():
    files = [*ROOT.glob("itw/**/*.py"), *ROOT.glob("itw/**/*.sh")]
    source = "\0".join(message for path in files for message in messages_in(path))
    lines = (ROOT / "docs/troubleshooting.md").read_text().splitlines()
    quoted = [line.split("`")[1] for line in lines if re.match(r"\| (?!Message)", line)]
    assert len(quoted) > 30
    patterns = {message: re.escape(message).replace("…", "[^\0]+") for message in quoted}
    assert [message for message in quoted if not re.search(patterns[message], source)] == []


LIGHTNING_PACKAGE = """
import lightning, torch

class Classifier(lightning.LightningModule):
    def __init__(self, width: int):
        super().__init__()
        self.layer = torch.nn.Linear(4, width)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

class Digits(lightning.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(4, 4), 2)
"""


def test_the_lightning_example_runs(tmp_path):
    need_module("lightning")
    trackers.need_tracker("mlflow", tmp_path / "mllogs")
    page = ROOT / "docs/lightning.md"
    (tmp_path / "my_package.py").write_text(LIGHTNING_PACKAGE)
    (tmp_path / "fit.yaml").write_text(blocks(page, "yaml")[0])
    code = "\n".join(["import mlflow", *blocks(page, "python"), "print('loaded', model.layer)"])
    result = run(
        sys.executable, "-c", code, cwd=tmp_path, env=trackers.offline_environment(tmp_path)
    )
    assert "loaded Linear(in_features=4, out_features=64" in result.output


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_shell_examples_run_in_the_order_of_the_page(here, page):
    need_module("mlxtend")
    need_module("horovod")
    for _ in range(3):
        p.fit(p.trainer("none", checkpoints_location="checkpoints", logger="csv", name="baseline"))
    short = {"ITW_OVERRIDES": json.dumps({"epochs": 1}), "CUDA_VISIBLE_DEVICES": ""}
    for line in commands(page):
        run_as_typed(line, here, env=short, timeout=400)
    assert (here / WRITTEN[page.name]).exists()


def test_no_page_of_shell_examples_is_missed():
    assert {page.name for page in PAGES if commands(page)} == set(WRITTEN)


def test_yaml_examples_are_valid(here):
    need_module("mlxtend")
    (here / "config.yaml").write_text(blocks(ROOT / "docs/configuration.md", "yaml")[0])
    assert itw.TrainingConfiguration.from_file("config.yaml").param_groups[0].lr == 1e-5
    (here / "job.yaml").write_text(blocks(ROOT / "docs/cli.md", "yaml")[0])
    assert "Epoch 2/2" in run(BIN / "itw", "run", "job.yaml", cwd=here).output


def test_every_setting_is_documented():
    text = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in itw.TrainingConfiguration.model_fields if f"`{key}`" not in text] == []


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    broken = []
    for page in [*PAGES, *ROOT.glob("use_cases/*/README.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            anchors = [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings
            ]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, path, anchor))
    assert broken == []
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []

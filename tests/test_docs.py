"""The examples in the README and docs/ run, and the reference is complete."""

import json
import re
import sys

import pytest

import itw
from tests import test_mnist
from tests.cli import test_verify
from tests.support import problems as p
from tests.support import trackers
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


def blocks(page, *languages):
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", page.read_text(), re.M | re.S)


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

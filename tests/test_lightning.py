"""`TorchLightningTrainer` with real Lightning, read back with MLflow's own client."""

import copy
import os
import sys
from pathlib import Path

import pytest
import torch
import yaml

import itw
from tests.support.needs import need_module
from tests.support.processes import ROOT, run, torchrun
from tests.support.trackers import mlflow_runs, need_tracker, offline_environment

MODEL = """
import torch
from lightning.pytorch import LightningModule


class Line(LightningModule):
    def __init__(self, slope: float = 2.0, fail: bool = False):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(1, 1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.linspace(-1, 1, 16)[:, None], batch_size=4)

    def training_step(self, x):
        if self.hparams.fail:
            raise RuntimeError("the step failed")
        loss = (self.layer(x) - self.hparams.slope * x).square().mean()
        self.log_dict({"loss": loss, "workers": float(self.trainer.world_size)})
        return loss
"""
SCRIPT = """
import sys
import itw

trainer = itw.TorchLightningTrainer(sys.argv[1])
trainer.execute()
print("worker", trainer.lightning_trainer.global_rank, "has", sys.argv[1:])
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    need_module("lightning")
    for name, value in offline_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    need_tracker("mlflow", tmp_path / "mllogs")
    (tmp_path / "straight_line.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    variables = dict(os.environ)
    yield {
        "seed_everything": 0,
        "model": {"class_path": "straight_line.Line", "init_args": {"slope": 3.0}},
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.4}},
        "trainer": {"max_epochs": 8, "log_every_n_steps": 1, "accelerator": "cpu"},
    }
    for name in os.environ.keys() - variables.keys():  # Lightning leaves its seed there.
        del os.environ[name]


def only_run(savedir="mllogs"):
    client, runs = mlflow_runs(savedir)
    assert len(runs) == 1
    return client, runs[0]


def saved_model(found, name="my_model"):
    import mlflow.pytorch

    return mlflow.pytorch.load_model(f"{found.info.artifact_uri}/{name}")


def test_one_run_holds_the_config_the_metrics_and_the_model(config, monkeypatch, recwarn):
    import mlflow

    monkeypatch.setattr(sys, "argv", ["train.py", "--not-for-lightning", "7"])
    untouched = copy.deepcopy(config)
    trainer = itw.TorchLightningTrainer(config, mlflow_saved_model="line")
    model = trainer.execute()

    assert sys.argv == ["train.py", "--not-for-lightning", "7"]
    assert not [each for each in recwarn if "sys.argv" in str(each.message)]
    assert config == untouched
    assert mlflow.active_run() is None and not mlflow.is_tracking_uri_set()
    client, found = only_run()
    assert (found.info.run_id, found.info.status) == (trainer.run_id, "FINISHED")
    assert found.data.params["optimizer.init_args.lr"] == "0.4"
    assert len(client.get_metric_history(trainer.run_id, "loss")) == 32
    assert [each.path for each in client.list_artifacts(trainer.run_id)] == ["config.yaml", "line"]
    recorded = mlflow.artifacts.load_text(f"{found.info.artifact_uri}/config.yaml")
    assert yaml.safe_load(recorded)["model"]["init_args"] == {"slope": 3.0, "fail": False}
    loaded = mlflow.pytorch.load_model(trainer.model_uri)
    assert torch.equal(loaded.layer.weight, model.layer.weight)
    assert loaded.layer.weight.item() == pytest.approx(3, abs=0.05)


def test_the_users_own_loggers_are_used(config):
    need_tracker("mlflow", "mine")
    options = {"experiment_name": "lines", "tracking_uri": "sqlite:///mine/mlflow/mlflow.db"}
    config["trainer"]["logger"] = [
        {"class_path": "CSVLogger", "init_args": {"save_dir": "tables"}},
        {"class_path": "MLFlowLogger", "init_args": options},
    ]
    Path("fit.yaml").write_text(yaml.safe_dump({"fit": config}))
    itw.TorchLightningTrainer("fit.yaml").execute()

    client, found = only_run("mine")
    assert client.get_experiment(found.info.experiment_id).name == "lines"
    assert saved_model(found).hparams.slope == 3
    assert mlflow_runs("mllogs")[1] == []
    assert list(Path("tables").rglob("metrics.csv"))


def test_ckpt_path_continues_a_fit(config):
    config["trainer"]["max_epochs"] = 1
    first = itw.TorchLightningTrainer(config)
    first.execute()
    config["ckpt_path"] = first.lightning_trainer.checkpoint_callback.best_model_path
    config["trainer"]["max_epochs"] = 2
    second = itw.TorchLightningTrainer(config)
    second.execute()
    history = mlflow_runs("mllogs")[0].get_metric_history(second.run_id, "loss")
    assert sorted(point.step for point in history) == [4, 5, 6, 7]


def test_a_failed_fit_is_marked_and_has_no_model(config):
    config["model"]["init_args"]["fail"] = True
    with pytest.raises(RuntimeError, match="the step failed"):
        itw.TorchLightningTrainer(config).execute()
    client, found = only_run()
    assert found.info.status == "FAILED"
    assert [each.path for each in client.list_artifacts(found.info.run_id)] == ["config.yaml"]


def test_fast_dev_run_records_nothing(config, capsys):
    config["trainer"]["fast_dev_run"] = True
    itw.TorchLightningTrainer(config).execute()
    assert mlflow_runs("mllogs")[1] == []
    assert "MLflow gets no run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trainer": {"max_epoch": 1}}, "max_epoch"),
        ({"trainer": {"strategy": "horovod"}}, "horovod"),
        ({"model": {"class_path": "nowhere.Net"}}, "nowhere"),
        ({"model": None}, "model"),
        ({"trainer": {"strategy": {"class_path": "ModelParallelStrategy"}}}, "TorchTrainer"),
    ],
)
def test_a_wrong_config_is_named(config, change, message):
    with pytest.raises(itw.ConfigurationError, match=message):
        itw.TorchLightningTrainer(config | change).execute()
    assert mlflow_runs("mllogs")[1] == []


def test_wrong_arguments_are_named(tmp_path):
    with pytest.raises(itw.ConfigurationError, match="Cannot read"):
        itw.TorchLightningTrainer(tmp_path / "absent.yaml")
    with pytest.raises(itw.ConfigurationError, match="must be a mapping"):
        itw.TorchLightningTrainer(["fit"])
    with pytest.raises(itw.ConfigurationError, match="mlflow_saved_model"):
        itw.TorchLightningTrainer({}, mlflow_saved_model="../up")


def test_a_missing_package_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning", None)
    with pytest.raises(itw.MissingDependencyError, match=r"pip install 'itw\[lightning\]'"):
        itw.TorchLightningTrainer({}).execute()


def test_workers_that_would_each_train_alone_are_refused(config, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    config["trainer"]["devices"] = 1
    with pytest.raises(itw.ConfigurationError, match="started 2 workers.*trainer.devices"):
        itw.TorchLightningTrainer(config).execute()


def test_lightnings_own_launcher_makes_one_run(config, tmp_path):
    config["trainer"]["devices"] = 2
    Path("fit.yaml").write_text(yaml.safe_dump(config))
    Path("fit.py").write_text(SCRIPT)
    done = run(sys.executable, "fit.py", "fit.yaml", cwd=tmp_path)

    assert all(f"worker {rank} has ['fit.yaml']" in done.output for rank in (0, 1))
    _, found = only_run()
    assert (found.info.status, found.data.metrics["workers"]) == ("FINISHED", 2)
    assert saved_model(found).layer.weight.item() == pytest.approx(3, abs=0.1)


def test_the_use_case_under_torchrun_makes_one_run(config, tmp_path, monkeypatch):
    need_module("mlxtend")
    folder = ROOT / "use_cases" / "lightning"
    words = ("--output", "mllogs", "--strategy", "ddp", "epochs=1", "data.init_args.batch_size=90")
    run(*torchrun(2), folder / "train.py", *words, cwd=tmp_path)

    client, found = only_run()
    assert found.info.status == "FINISHED"
    # Two workers take 3,600 digits in 20 updates; one alone would need 40.
    assert client.get_metric_history(found.info.run_id, "validation_accuracy")[0].step == 19
    monkeypatch.syspath_prepend(folder)
    images, labels = itw.load_mnist("test").tensors
    accuracy = (saved_model(found, "classifier")(images).argmax(1) == labels).float().mean().item()
    assert found.data.metrics["test_accuracy"] == pytest.approx(accuracy, abs=0.002)
    assert accuracy > 0.5
    assert (tmp_path / "mllogs" / "mlflow.png").stat().st_size > 5000

import io
import json
import math
import pickle
import sqlite3
import time
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from itw.errors import ConfigurationError
from itw.loggers import CSVLogger, JSONLinesLogger, MLFlowLogger, WandBLogger, get_logger
from itw.messages import ItwWarning
from tests.support import trackers
from tests.support.trackers import need_tracker, read_metrics

pytestmark = pytest.mark.filterwarnings("error::itw.messages.ItwWarning")
PIXELS = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)


def pixels(source):
    return np.array(Image.open(source)).tolist()


def log_every_kind(name, savedir):
    need_tracker(name, savedir)
    Path("step-3").mkdir()
    Path("step-3/weights.bin").write_bytes(b"weights")
    Path("notes.txt").write_text("notes")
    figure = Figure(figsize=(1, 1))
    figure.add_subplot().plot([1, 2])
    model = torch.nn.Linear(2, 1)
    with get_logger({"name": name, "savedir": savedir}).start_logging(run_name="mine") as loggers:
        loggers.save_hyperparameters({"optim": {"lr": 0.1}, "seed": 1})
        loggers.save_hyperparameters({"optim": {"lr": 0.2}, "seed": 1})
        loggers.log(torch.tensor(0.5, requires_grad=True), "train/loss", step=3)
        loggers.log(torch.tensor([1, 2], dtype=torch.bfloat16), "f1", step=np.int64(3))
        loggers.log(math.nan, "z", step=4)
        loggers.log(PIXELS, "sample", "image", step=3)
        loggers.log(figure, "curve", "figure", step=3)
        loggers.log("step-3", "checkpoints", "artifact", step=3)
        loggers.log("notes.txt", "notes", "artifact")
        loggers.log("<b>é</b>", "note", "text", step=3)
        loggers.log({"workers": {"count": 3}}, "run", "dict")
        loggers.log(64, "width", "param")
        loggers.log(model, "model", "watch", log_freq=1)
        model(torch.ones(2)).backward()
    assert pickle.dumps(model)
    ((*numbers, nan),) = read_metrics(name, savedir)
    assert numbers == [("f1_0", 3, 1), ("f1_1", 3, 2), ("train/loss", 3, 0.5)]
    assert math.isnan(nan[2])
    return loggers.loggers[0]


def check_files(folder):
    assert pixels(folder / "images/sample/00000003.png") == PIXELS.tolist()
    assert len(pixels(folder / "images/curve/00000003.png")) > 50
    assert (folder / "artifacts/checkpoints/step-3/weights.bin").read_bytes() == b"weights"
    assert (folder / "artifacts/notes/notes.txt").read_text() == "notes"


def test_csv(savedir):
    folder = log_every_kind("csv", savedir).run_dir
    assert folder == savedir / "csv" / "mine"
    check_files(folder)
    notes = {row["identifier"]: row["value"] for row in trackers.csv_rows(folder / "notes.csv")}
    assert (notes["note"], notes["width"]) == ("<b>é</b>", "64")
    assert json.loads((folder / notes["run"]).read_text()) == {"workers": {"count": 3}}
    assert json.loads((folder / "hyperparameters.json").read_text())["optim"] == {"lr": 0.2}


def test_jsonl(savedir):
    folder = log_every_kind("jsonl", savedir).run_dir
    check_files(folder)
    values = {row["identifier"]: row["value"] for row in trackers.jsonl_rows(folder)}
    assert values["run"] == {"workers": {"count": 3}}
    assert (values["note"], values["width"], values["z"]) == ("<b>é</b>", 64, "NaN")


def test_tensorboard(savedir):
    events = trackers.tensorboard_events(log_every_kind("tensorboard", savedir).run_dir)
    assert pixels(io.BytesIO(events.Images("sample")[0].encoded_image_string)) == PIXELS.tolist()
    assert events.Images("curve")[0].step == 3
    texts = {
        tag: events.Tensors(tag)[-1].tensor_proto.string_val[0].decode()
        for tag in events.PluginTagToContent("text")
    }
    assert texts["note"] == "<b>é</b>"
    assert json.loads(texts["hyperparameters"])["optim"] == {"lr": 0.2}
    assert json.loads(texts["run"]) == {"workers": {"count": 3}}
    assert texts["checkpoints"].endswith("step-3")


def test_mlflow(savedir):
    logger = log_every_kind("mlflow", savedir)
    import mlflow

    client, (run,) = trackers.mlflow_runs(savedir)
    assert (run.info.run_id, run.info.run_name) == (logger.run_id, "mine")
    assert run.info.status == "FINISHED"
    assert run.data.params == {"optim.lr": "0.1", "optim.lr.v2": "0.2", "seed": "1", "width": "64"}
    folder = Path(client.download_artifacts(logger.run_id, "", str(savedir)))
    check_files(folder)
    assert (folder / "texts/note/00000003.txt").read_text() == "<b>é</b>"
    assert json.loads((folder / "dicts/run.json").read_text()) == {"workers": {"count": 3}}
    assert mlflow.active_run() is None
    assert not Path("mlruns").exists()


def test_wandb(savedir):
    folder = log_every_kind("wandb", savedir).run_dir

    def values(kind, field):
        records = trackers.wandb_records(folder, kind)
        return trackers.wandb_values(item for record in records for item in getattr(record, field))

    (files,) = folder.glob("wandb/offline-run-*/files")
    history = values("history", "item")
    assert pixels(files / history["sample.path"]) == PIXELS.tolist()
    assert (files / history["curve.path"]).exists()
    assert "&lt;b&gt;é" in (files / history["note.path"]).read_text()
    assert any(key.startswith("gradients/") for key in history)
    config = values("config", "update")
    assert (config["optim"], config["width"]) == ({"lr": 0.2}, 64)
    assert values("summary", "update")["run"] == {"workers": {"count": 3}}
    artifacts = trackers.wandb_records(folder, "artifact")
    stored = [entry.path for artifact in artifacts for entry in artifact.manifest.contents]
    assert stored == ["weights.bin", "notes.txt"]


def test_odd_identifiers_stay_inside_the_run(store, savedir, tmp_path):
    Path("a.txt").write_text("a")
    names = [
        "../" * 4 + "out",
        "../" * 6 + "out",
        f"{tmp_path}/out",
        "..",
        "a b//c/",
        "top@5",
        "top#5",
        "é" * 300,
    ]
    with get_logger({"name": store, "savedir": savedir}).start_logging(run_name="../..") as loggers:
        for name in names:
            loggers.log(1, name, step=1)
            for kind, item in (("image", PIXELS), ("artifact", "a.txt"), ("dict", {})):
                loggers.log(item, name, kind, step=2)
    (stored,) = read_metrics(store, savedir)
    assert len({row[0] for row in stored}) == len(names)
    home = savedir / "mlflow" if store == "mlflow" else trackers.run_folders(store, savedir)[0]
    outside = [p for p in tmp_path.rglob("*") if p.is_file() and not p.is_relative_to(home)]
    assert outside == [tmp_path / "a.txt"]


def test_csv_text_is_not_a_formula(savedir):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "'quoted"]
    with CSVLogger(savedir).start_logging() as logger:
        for text in [*texts, 'a,"b"\n=1']:
            logger.log(text, "=name", "text")
        logger.log(-1, "=name")
    notes = trackers.csv_rows(logger.run_dir / "notes.csv")
    assert [row["value"] for row in notes] == [*(f"'{text}" for text in texts), 'a,"b"\n=1']
    assert {row["identifier"] for row in notes} == {"'=name"}
    assert read_metrics("csv", savedir) == [[("'=name", 0, -1)]]


def test_an_artifact_replaces_its_older_copy_and_may_hold_the_run(savedir):
    with JSONLinesLogger(savedir).start_logging() as logger:
        (savedir / "old").touch()
        logger.log(savedir, "all", "artifact")
        (savedir / "old").rename(savedir / "new")
        logger.log(savedir, "all", "artifact")
    copies = (logger.run_dir / "artifacts").rglob("*")
    assert [path.name for path in copies if path.is_file()] == ["new"]


def test_mlflow_sends_by_itself_and_reports_a_lost_database_once(savedir, monkeypatch):
    need_tracker("mlflow", savedir)
    monkeypatch.setattr("itw.loggers.mlflow.SEND_AFTER_SECONDS", 0.05)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{savedir}/mlflow/mlflow.db")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(KeyError), get_logger(MLFlowLogger("other")).start_logging() as loggers:
            for step in range(1100):
                loggers.log(step, "loss", step=step)
            deadline = time.monotonic() + 30
            while len(read_metrics("mlflow", savedir)[0]) != 1100:
                assert time.monotonic() < deadline
                time.sleep(0.05)
            with closing(sqlite3.connect(savedir / "mlflow" / "mlflow.db")) as database:
                database.execute("DROP TABLE metrics")
            for step in (2000, 2001):
                loggers.log(step, "loss", step=step)
                loggers.state_dict()
            raise KeyError
    (warning,) = [each for each in caught if each.category is ItwWarning]
    assert "MLFlowLogger failed" in str(warning.message)
    assert trackers.mlflow_runs(savedir)[1][0].info.status == "FAILED"


def test_wandb_options_and_a_run_of_the_users_own(savedir):
    need_tracker("wandb")
    import wandb

    with pytest.raises(ConfigurationError, match="Use project_name"):
        WandBLogger(project="p")
    with pytest.raises(ConfigurationError, match="Use log_freq"):
        WandBLogger(logfreq=1)
    logger = WandBLogger(savedir, project_name="p", mode="Offline", group="g")
    with wandb.init() as own:
        with logger.start_logging(), pytest.warns(ItwWarning, match="not watched"):
            logger.log(torch.nn.Linear(1, 1), "model", "watch")
        assert wandb.run is own
    run = trackers.wandb_records(logger.run_dir, "run")[0]
    assert (run.project, run.run_group, run.run_id) == ("p", "g", logger.run_id)

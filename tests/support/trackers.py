"""Read back what each logger stored, with the tracker's own library and not with itw's readers."""

import csv
import functools
import json
import struct
import tempfile
from pathlib import Path

from tests.support.needs import need_module

STORES = ("csv", "jsonl", "tensorboard", "mlflow", "wandb")


def need_tracker(name, savedir=None):
    """With `savedir`, MLflow finds its empty tables there: making them takes it seconds."""
    if name in ("tensorboard", "mlflow", "wandb"):
        need_module(name)
    if name == "mlflow" and savedir is not None:
        Path(savedir, "mlflow").mkdir(parents=True)
        Path(savedir, "mlflow", "mlflow.db").write_bytes(_empty_mlflow_database())


@functools.cache
def _empty_mlflow_database():
    from mlflow import MlflowClient

    with tempfile.TemporaryDirectory() as folder:
        MlflowClient(f"sqlite:///{folder}/mlflow.db").search_experiments()
        return Path(folder, "mlflow.db").read_bytes()


def offline_environment(folder):
    """Variables that keep the trackers off the network and out of the home folder."""
    return {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": "",
        "DO_NOT_TRACK": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "WANDB_CONSOLE": "off",
        **{f"WANDB_{name}_DIR": str(Path(folder, name)) for name in ("CONFIG", "CACHE", "DATA")},
    }


def run_folders(name, savedir):
    return sorted(path for path in Path(savedir, name).glob("*") if path.is_dir())


def read_metrics(name, savedir):
    """The runs in order of name, each a list of (identifier, step, value) sorted by step."""
    if name == "mlflow":
        client, runs = mlflow_runs(savedir)
        found = [
            [
                (key, point.step, point.value)
                for key in run.data.metrics
                for point in client.get_metric_history(run.info.run_id, key)
            ]
            for run in runs
        ]
    else:
        read = {"csv": _csv, "jsonl": _jsonl, "tensorboard": _tensorboard, "wandb": _wandb}[name]
        found = [read(folder) for folder in run_folders(name, savedir)]
    return [sorted(rows, key=lambda row: (row[1], row[0])) for rows in found]


def csv_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def jsonl_rows(folder):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    lines = Path(folder, "log.jsonl").read_bytes().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def tensorboard_events(folder):
    from tensorboard.backend.event_processing import event_accumulator as reader

    everything = reader.STORE_EVERYTHING_SIZE_GUIDANCE
    return reader.EventAccumulator(str(folder), everything, purge_orphaned_data=False).Reload()


def mlflow_runs(savedir):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{Path(savedir, 'mlflow', 'mlflow.db').absolute()}")
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
    return client, sorted(runs, key=lambda run: (run.info.run_name, run.info.start_time))


def wandb_records(folder, kind):
    """The records of one kind that `wandb sync` would upload, from each job of a run."""
    from wandb.proto.wandb_internal_pb2 import Record

    records = []
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        # LevelDB's log format: chunks with a 7-byte head, which never cross a 32 KiB block.
        data, at, pending = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (left := -at % 32768) and left < 7:
                at += left
                continue
            _, length, part = struct.unpack_from("<IHB", data, at)
            pending += data[at + 7 : at + 7 + length]
            at += 7 + length
            if part in (1, 4) and at <= len(data):
                records.append(Record.FromString(pending))
                pending = b""
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def wandb_values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _csv(folder):
    rows = csv_rows(folder / "metrics.csv")
    return [(row["identifier"], int(row["step"]), float(row["value"])) for row in rows]


def _jsonl(folder):
    rows = [row for row in jsonl_rows(folder) if row["kind"] == "metric"]
    return [(row["identifier"], row["step"], float(row["value"])) for row in rows]


def _tensorboard(folder):
    events = tensorboard_events(folder)
    tags = events.Tags()["scalars"]
    return [(tag, point.step, point.value) for tag in tags for point in events.Scalars(tag)]


def _wandb(folder):
    assert len({run.run_id for run in wandb_records(folder, "run")}) == 1
    found = []
    for record in wandb_records(folder, "history"):
        items = [item for item in record.item if len(item.nested_key) < 2]
        row = wandb_values(items)
        step = row.pop("global_step", None)
        found += [
            (key, step, float(value))
            for key, value in row.items()
            if step is not None and not key.startswith("_") and not isinstance(value, dict)
        ]
    return found

"""MLflow, through its client, so that a run the user has open is left alone."""

from __future__ import annotations

import fcntl
import itertools
import json
import os
import tempfile
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from itw.loggers.items import flatten, png, safe_path
from itw.loggers.tracker import Tracker

SEND_AFTER_SECONDS = 5.0
# MLflow's own limits.
_METRICS_PER_REQUEST, _PARAMS_PER_REQUEST, _PARAM_LENGTH = 1000, 100, 6000


class MLFlowLogger(Tracker):
    """Logs to `tracking_uri`, else MLFLOW_TRACKING_URI, else SQLite in `<savedir>/mlflow`."""

    package = "mlflow"

    def __init__(
        self,
        savedir: str | os.PathLike[str] = "mllogs",
        log_freq: int | str = "epoch",
        log_on_workers: int | Sequence[int] = 0,
        *,
        experiment_name: str = "itw",
        tracking_uri: str | None = None,
        run_name: str | None = None,
        run_description: str | None = None,
    ) -> None:
        super().__init__(savedir, log_freq, log_on_workers, run_name=run_name)
        self.experiment_name = str(experiment_name)
        self.run_description = run_description
        self._folder = (self.savedir / "mlflow").absolute()
        self.tracking_uri = str(
            tracking_uri
            or os.environ.get("MLFLOW_TRACKING_URI")
            or f"sqlite:///{self._folder / 'mlflow.db'}"
        )
        #: The latest run, on a worker that logs.
        self.run_id: str | None = None

    def _open(self, name: str, saved: Mapping[str, Any] | None) -> None:
        experiment = self._connect()
        mark = f"{self._key}-{self.worker_rank}"
        run = None if saved is None else self._find(experiment, mark, saved.get("run_id"))
        if run is None:
            tags = {"itw.key": mark}
            if self.run_description:
                tags["mlflow.note.content"] = self.run_description
            run = self._client.create_run(experiment, tags=tags, run_name=name)
        else:
            self._client.update_run(run.info.run_id, status="RUNNING")
        self.run_id = run.info.run_id
        self._params: dict[str, str] = dict(run.data.params)
        self._unread = set(run.data.metrics)
        self._steps: dict[str, set[int]] = {}
        self._outbox = _Outbox(self._client, run.info.run_id)

    def _connect(self) -> str:
        from mlflow import MlflowClient

        if not self.tracking_uri.startswith("sqlite:"):
            self._client = MlflowClient(self.tracking_uri)
            return self._experiment(None)
        self._folder.mkdir(parents=True, exist_ok=True)
        # Two processes that create the tables at once leave a broken database.
        with (self._folder / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._client = MlflowClient(self.tracking_uri)
            return self._experiment((self._folder / "artifacts").as_uri())

    def _experiment(self, artifacts: str | None) -> str:
        from mlflow.exceptions import MlflowException

        if self._client.get_experiment_by_name(self.experiment_name) is None:
            try:
                return self._client.create_experiment(self.experiment_name, artifacts)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another worker was quicker.
                    raise
        return self._client.get_experiment_by_name(self.experiment_name).experiment_id

    def _find(self, experiment: str, mark: str, run_id: str | None) -> Any:
        runs = self._client.search_runs([experiment], f"tags.`itw.key` = {json.dumps(mark)}")
        runs = [run for run in runs if run_id in (None, run.info.run_id)]
        if not runs:
            self._say_new_run(f"the resumed run is not in the experiment {self.experiment_name!r}")
        return runs[0] if runs else None

    def _held(self, kind: str, identifier: str) -> Collection[int]:
        if kind != "metric":  # The rest are files named by step, so a repeat replaces them.
            return ()
        name = safe_path(identifier)
        if name in self._unread:
            history = self._client.get_metric_history(self.run_id, name)
            self._steps[name] = {metric.step for metric in history}
            self._unread.remove(name)
        return self._steps.get(name, ())

    def _write(
        self, kind: str, identifier: str, value: Any, step: int | None, **options: Any
    ) -> None:
        from mlflow.entities import Metric

        name = safe_path(identifier)
        if kind == "metric":
            self._outbox.add(Metric(name, value, int(time.time() * 1000), step))
        elif kind in ("image", "figure"):
            self._put(f"images/{name}", f"{step:08d}.png", png(value))
        elif kind == "text":
            self._put(f"texts/{name}", f"{step:08d}.txt", value.encode())
        elif kind == "dict":
            folder, _, stem = f"dicts/{name}".rpartition("/")
            self._put(folder, f"{stem}.json", json.dumps(value, indent=2).encode())
        elif kind == "param":
            self._put_params({identifier: value})
        elif kind == "artifact":
            self._put_artifact(name, value)

    def _write_hyperparameters(self, params: dict[str, Any]) -> None:
        self._put_params(params)
        super()._write_hyperparameters(params)

    def _put(self, folder: str, name: str, data: bytes) -> None:
        with tempfile.TemporaryDirectory() as spare:
            Path(spare, name).write_bytes(data)
            self._client.log_artifact(self.run_id, str(Path(spare, name)), folder)

    def _put_artifact(self, name: str, source: Path) -> None:
        target = Path("artifacts", name)
        if target.name == source.name:
            target = target.parent
        if source.is_dir():
            self._client.log_artifacts(self.run_id, str(source), (target / source.name).as_posix())
        else:
            self._client.log_artifact(self.run_id, str(source), target.as_posix())

    def _put_params(self, params: dict[str, Any]) -> None:
        """MLflow never changes a param, so a new value goes under `name.v2`, `name.v3`..."""
        from mlflow.entities import Param

        new = []
        for key, value in flatten(params).items():
            name, text = safe_path(key), str(value)[:_PARAM_LENGTH]
            latest = None
            for slot in itertools.chain([name], (f"{name}.v{n}" for n in itertools.count(2))):
                if slot not in self._params:
                    break
                latest = self._params[slot]
            if text != latest:
                self._params[slot] = text
                new.append(Param(slot, text))
        for start in range(0, len(new), _PARAMS_PER_REQUEST):
            self._client.log_batch(self.run_id, params=new[start : start + _PARAMS_PER_REQUEST])

    def _save(self) -> dict[str, Any]:
        self._outbox.flush()
        return {"run_id": self.run_id}

    def _close(self, failed: bool) -> None:
        self._client.set_terminated(self.run_id, "FAILED" if failed else "FINISHED")


class _Outbox:
    """Sends metrics in batches from a timer, so that no update waits for the server."""

    def __init__(self, client: Any, run_id: str) -> None:
        self._client, self._run_id = client, run_id
        self._waiting: list[Any] = []
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._error: Exception | None = None

    def add(self, metric: Any) -> None:
        if self._error:
            raise self._error
        with self._lock:
            self._waiting.append(metric)
            if self._timer is None:
                self._timer = threading.Timer(SEND_AFTER_SECONDS, self._send)
                self._timer.daemon = True
                self._timer.start()

    def flush(self) -> None:
        if timer := self._timer:
            timer.cancel()
            timer.join()
        self._send()
        if self._error:
            raise self._error

    def _send(self) -> None:
        while True:
            with self._lock:
                batch = self._waiting[:_METRICS_PER_REQUEST]
                del self._waiting[:_METRICS_PER_REQUEST]
                if not batch or self._error:
                    self._timer = None
                    return
            try:
                self._client.log_batch(self._run_id, metrics=batch, synchronous=True)
            except Exception as error:
                self._error = error

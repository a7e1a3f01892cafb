import importlib.util
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from itw.errors import ConfigurationError, DataError, MissingDependencyError
from itw.loggers import ConsoleLogger, CSVLogger, Logger, get_logger
from itw.messages import ItwWarning
from tests.support.trackers import read_metrics


class Rows(Logger):
    """The least that a user can write."""

    rows = ()

    def log(self, item, identifier, kind="metric", step=None, batch_idx=None, **kwargs):
        self.rows += ((identifier, item),)


def test_every_form_of_spec(savedir):
    own = Rows()
    loggers = get_logger(["Console", {"name": "CSV", "log_freq": "10"}, get_logger(own)])
    assert [type(logger) for logger in loggers.loggers] == [ConsoleLogger, CSVLogger, Rows]
    assert loggers.loggers[1].log_freq == 10
    assert get_logger(loggers) is loggers
    assert len(get_logger(None)) == 0
    assert not list(savedir.parent.iterdir())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("tensorbord", "Did you mean 'tensorboard'.*console, csv"),
        ({"savedir": "x"}, "not a logger"),
        (CSVLogger, "an instance"),
        ([Rows()] * 2, "listed twice"),
        ({"name": "csv", "save_dir": "x"}, "Did you mean 'savedir'"),
        ({"name": "csv", "savedir": None}, "savedir must be"),
        ({"name": "csv", "log_freq": 0}, "log_freq must be"),
        ({"name": "csv", "log_freq": True}, "log_freq must be"),
        ({"name": "csv", "log_on_workers": [0, -1]}, "log_on_workers must be"),
    ],
)
def test_a_bad_spec_names_the_fix(spec, message):
    with pytest.raises(ConfigurationError, match=message):
        get_logger(spec)


@pytest.mark.parametrize("name", ["tensorboard", "mlflow", "wandb"])
def test_a_missing_tracker_gives_the_install_command(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    assert importlib.util.find_spec(name) is None
    with pytest.raises(MissingDependencyError, match=f"pip install {name}"):
        get_logger(name)


def test_importing_loggers_loads_no_tracker():
    heavy = {"torch", "numpy", "matplotlib", "tensorboard", "mlflow", "wandb"}
    code = f"import sys, itw.loggers; sys.exit(bool({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("log_freq", "batches"), [("epoch", []), ("batch", [0, 1, 2, 3, 4]), (2, [0, 2, 4])]
)
@pytest.mark.parametrize(("workers", "ranks"), [(0, [0]), ([1, 2], [1, 2]), (-1, [0, 1, 2])])
def test_a_bare_subclass_is_filtered(log_freq, batches, workers, ranks):
    for rank in range(3):
        own = Rows(log_freq=log_freq, log_on_workers=workers)
        with get_logger(own).start_logging(rank) as loggers:
            assert [batch for batch in range(5) if loggers.should_log(batch)] == batches
            for batch in range(5):
                loggers.log(batch, "step_loss", batch_idx=batch)
            loggers.log(9, "loss")
        expected = [*(("step_loss", batch) for batch in batches), ("loss", 9)]
        assert list(own.rows) == (expected if rank in ranks else [])


def test_an_override_may_leave_out_the_options():
    class Short(Rows):
        def create_logger_context(self, rank):
            self.rows += (("start", rank),)

        def destroy_logger_context(self):
            self.rows += (("end", None),)

    own = Short(log_on_workers=1)
    with get_logger(own).start_logging(1, run_name="x") as loggers:
        loggers.save_hyperparameters({"lr": 0.5})
    assert own.rows == (("start", 1), ("hyperparameters", {"lr": 0.5}), ("end", None))


def test_images_in_each_layout_give_the_same_pixels(tmp_path):
    from PIL import Image

    pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    chw = torch.from_numpy(pixels).permute(2, 0, 1)
    own = Rows()
    with get_logger(own).start_logging() as loggers:
        for image in (pixels, pixels / 255, chw, (chw / 255).requires_grad_(), tmp_path / "a.png"):
            loggers.log(image, "colour", "image")
        for image in (chw[0], chw[:1].bfloat16() / 255, pixels[..., :1]):
            loggers.log(image, "grey", "image")
    assert len(own.rows) == 8
    for name, image in own.rows:
        np.testing.assert_array_equal(image, pixels if name == "colour" else pixels[..., 0])


def undrawable():
    figure = Figure()
    figure.suptitle(r"$\nosuchsymbol$")
    return figure


@pytest.mark.filterwarnings("error::itw.messages.ItwWarning")
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((1, "a", "metrics"), ConfigurationError, "Did you mean 'metric'"),
        (("loss", 1.0), ConfigurationError, r"log\(item, identifier\)"),
        ((1, "a", "metric", 0.5), ConfigurationError, "step of 'a'"),
        (("0.5", "a"), DataError, "'a'.*real number"),
        ((torch.zeros(8, 3, 4, 4), "a", "image"), DataError, r"\(8, 3, 4, 4\).*Tile"),
        ((-torch.ones(4, 4), "a", "image"), DataError, "from -1.0.*Rescale"),
        (("absent.png", "a", "image"), DataError, "absent.png"),
        (("absent", "a", "artifact"), DataError, "does not exist"),
        ((1, "a", "figure"), DataError, "matplotlib Figure"),
        ((undrawable(), "a", "figure"), DataError, "cannot draw"),
        ((1, "a", "text"), DataError, "takes a str"),
        (([1], "a", "dict"), DataError, "mapping"),
        ((1, "a", "watch"), DataError, "Module"),
    ],
)
def test_a_wrong_call_is_the_callers_error(savedir, arguments, error, message):
    with get_logger(CSVLogger(savedir)).start_logging() as loggers:
        with pytest.raises(error, match=message):
            loggers.log(*arguments)
        loggers.log(1, "after", step=0)
    assert read_metrics("csv", savedir) == [[("after", 0, 1)]]


@pytest.mark.parametrize("logger", [ConsoleLogger(), get_logger("console")])
def test_a_run_must_be_open_exactly_once(logger):
    with pytest.raises(ConfigurationError, match="no open run"):
        logger.log(1, "a")
    with logger.start_logging(), pytest.raises(ConfigurationError, match="already has an open"):
        logger.create_logger_context()


def test_failing_to_start_is_an_error_and_closes_the_others(savedir):
    savedir.write_text("a file")
    first = ConsoleLogger()
    with pytest.raises(ConfigurationError, match="CSVLogger could not start.*my logs"):
        get_logger([first, CSVLogger(savedir)]).create_logger_context()
    with pytest.raises(ConfigurationError, match="no open run"):
        first.log(1, "a")


def test_failing_mid_run_warns_once_and_loses_no_stored_row(savedir):
    table, own = CSVLogger(savedir, "batch"), Rows()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with get_logger([table, own]).start_logging() as loggers:
            loggers.log(1, "loss", step=1)
            (table.run_dir / "dicts").write_text("in the way")
            for step in (2, 3):
                loggers.log({}, "info", "dict")
                loggers.log(step, "loss", step=step)
            assert loggers.should_log(5)
            state = loggers.state_dict()
    assert [warning.category for warning in caught] == [ItwWarning]
    assert "CSVLogger failed" in str(caught[0].message)
    assert len(own.rows) == 5
    with get_logger(table).start_logging(state=state) as loggers:
        loggers.log(4, "loss", step=4)
    assert read_metrics("csv", savedir) == [[("loss", 1, 1), ("loss", 4, 4)]]


def test_console(capsys):
    with ConsoleLogger(log_on_workers=-1).start_logging(2) as logger:
        logger.log(torch.tensor(0.25), "loss", step=3)
        logger.log(1, "thinned", step=3, batch_idx=0)
        logger.save_hyperparameters({"lr": 0.1})
    assert capsys.readouterr().out.splitlines() == [
        "[worker 2] step 3: loss = 0.25",
        '[worker 2] hyperparameters = {"lr": 0.1}',
    ]

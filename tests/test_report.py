import base64
import io
import json
import math
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from itw.cli.report import report
from itw.errors import ConfigurationError, DataError
from itw.loggers import get_logger
from itw.tools.report.charts import _thinned, chart
from itw.tools.report.runs import Run, read_runs
from tests.support.processes import BIN, run

HISTORY = [
    {"epoch": 0, "step": 16, "train_loss": 2.0, "f1": None, "samples_per_second": 1000.0},
    {"epoch": 1, "step": 32, "train_loss": 0.5, "f1": [0.25, 0.75], "samples_per_second": 3000.0},
]


def record(name="mnist", **config):
    return {
        "name": name,
        "seed": 0,
        "config": {"optim_lr": 0.001, "loss": "mse", **config},
        "strategy": {"name": "ddp"},
        "workers": {"world_size": 3, "hosts": ["a"], "device": "cpu"},
    }


def checkpoint_run(folder, about=None, history=HISTORY):
    (folder / "images").mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(about or record()))
    (folder / "history.json").write_text(json.dumps(history))
    return folder


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.rows, self.images = set(), "", [], {}
        self._in_cell = False
        self.feed(path.read_text(encoding="utf-8"))
        self.words = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        found = dict(attributes)
        assert set(found) <= {"lang", "charset", "name", "content", "http-equiv"} or (
            set(found) <= {"class", "style", "alt", "src"}
        )
        if "src" in found:
            assert found["src"].startswith("data:image/")
            self.images[found["alt"]] = base64.b64decode(found["src"].split(",")[1])
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data


def page_of(folder):
    report([folder], folder / "out.html")
    return Page(folder / "out.html")


def test_the_command_compares_every_run_below_a_folder(tmp_path):
    checkpoint_run(tmp_path / "runs" / "run-10", record(optim_lr=0.1, dropout=0.5))
    first = checkpoint_run(tmp_path / "runs" / "run-9")
    checkpoint_run(first / "step-16")
    done = run(BIN / "itw", "report", "runs", first, "--output", "new/page.html", cwd=tmp_path)
    assert "Wrote new/page.html (2 runs)" in done.output
    page = Page(tmp_path / "new" / "page.html")
    assert ["run-9", "mnist", "ddp", "3", "cpu", "32", "2,000"] in page.rows
    assert ["config.optim_lr", "0.001", "0.1"] in page.rows
    assert ["config.dropout", "–", "0.5"] in page.rows
    assert ["config.loss", "mse"] in page.rows
    assert ["train_loss", "0.5", "0.5"] in page.rows
    assert "Equal to 3 digits: run-9, run-10" in page.text
    assert list(page.images) == ["Chart of train_loss", "Chart of samples_per_second"]
    assert "f1_1 0.75 at update 32, in every run" in page.words


@pytest.fixture
def figures(monkeypatch):
    """The figures that are drawn, as they are once saved."""
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (save(f, *a, **k), saved.append(f)))
    return saved


def test_training_and_validation_share_a_chart(tmp_path, figures):
    sets = ["train_loss", "validation_a_loss", "validation_b_loss"]
    plain = ["train_top_5", "validation_top_5", "validation_aux_top_5", "train_norm"]
    history = [
        {name: at + step / 4 for at, name in enumerate(sets + plain)} | {"step": step}
        for step in (1, 2)
    ]
    history[1] |= {"train_f1": [0.5] * 5, "validation_f1": [0.25] * 5}
    page = page_of(checkpoint_run(tmp_path / "run", history=history))
    curves = [[line.get_ydata()[-1] for line in figure.axes[0].lines] for figure in figures]
    assert dict(zip(page.images, curves, strict=True)) == {
        "Chart of train_loss and validation_a_loss": [0.5, 1.5],
        "Chart of train_loss and validation_b_loss": [0.5, 2.5],
        "Chart of train_top_5 and validation_top_5": [3.5, 4.5],
        "Chart of validation_aux_top_5": [5.5],
        "Chart of train_norm": [6.5],
        "Chart of train_f1 and validation_f1": [0.5, 0.25],
    }
    train, validation = figures[0].axes[0].lines
    assert sum(train.get_color()) > sum(validation.get_color()) + 0.5  # Paler.


def test_a_single_value_is_a_number_unless_another_run_has_a_curve(tmp_path):
    history = [
        {"step": 1, "skipped_updates": 0},
        {"step": 2000, "skipped_updates": 0, "train_loss": 0.5, "validation_loss": 0.75},
    ]
    page = page_of(checkpoint_run(tmp_path / "short", history=history))
    assert page.images == {}
    assert "train_loss 0.5 at update 2,000 validation_loss 0.75 at update 2,000" in page.words
    assert "skipped_updates 0 throughout" in page.words
    checkpoint_run(tmp_path / "long")
    assert "Chart of train_loss and validation_loss" in page_of(tmp_path).images


@pytest.mark.parametrize(
    "points",
    [
        [(0, 1.25e-5), (100, 1.275e-5)],
        [(1_000_001, -1.234561e-4), (1_000_009, -1.234569e-4)],
        [(0, 1e-9), (2_500_000_000, 1e12)],
        [(123_450, 123_456.1), (123_500, 123_456.2)],
    ],
)
def test_tick_labels_are_whole_apart_and_true(tmp_path, figures, points):
    chart({Run(0, tmp_path, "run"): points}, may_log=True)
    (figure,) = figures
    figure.draw_without_rendering()
    for axis in (figure.axes[0].xaxis, figure.axes[0].yaxis):
        low, high = axis.get_view_interval()
        ticks = [tick for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
        boxes = [tick.label1.get_window_extent() for tick in ticks]
        assert len(boxes) > 1
        assert all(figure.bbox.count_contains(box.corners()) == 4 for box in boxes)
        assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)
        shown = [float(t.label1.get_text().replace("k", "e3").replace("M", "e6")) for t in ticks]
        assert shown == pytest.approx([tick.get_loc() for tick in ticks], rel=1e-12, abs=0)


def test_restarts_are_listed_with_the_goodput(tmp_path):
    restart = {"cause": "Lost node b", "update": 20, "updates_lost": 4, "seconds_lost": 8}
    restarts = [restart | {"seconds_per_update": 1.5}, restart | {"seconds_per_update": 2.5}]
    (checkpoint_run(tmp_path / "run") / "restarts.json").write_text(json.dumps(restarts))
    page = page_of(tmp_path)
    assert ["2", "Lost node b", "20", "4", "8"] in page.rows
    assert "goodput about 80.0%" in page.text  # 32 updates of 2 s, in 64 + 16 s.


def test_logger_folders_read_as_the_checkpoint_folder_does(tmp_path):
    checkpoint_run(tmp_path / "checkpoints" / "run")
    spec = [{"name": name, "savedir": tmp_path} for name in ("csv", "jsonl")]
    with get_logger(spec).start_logging() as loggers:
        loggers.log(record(), "run", "dict")
        loggers.save_hyperparameters(record()["config"])
        loggers.log(np.zeros((4, 4)), "val/samples", "image", step=32)
        for row in HISTORY:
            for name, value in row.items():
                if value is not None:
                    loggers.log(value, name, step=row["step"])
    for path in ("csv/run/metrics.csv", "jsonl/run/log.jsonl"):
        with (tmp_path / path).open("a") as file:
            file.write('48,"half a ro')
    saved, *logged = read_runs([tmp_path])
    assert [each.label for each in logged] == ["csv/run", "jsonl/run"]
    for each in logged:
        assert (each.series, each.record) == (saved.series, saved.record)
        assert list(each.images()) == ["val/samples"]
    assert "step 32" in page_of(tmp_path).images


def test_names_and_values_stay_text(tmp_path):
    odd = "\"><script x='1'>$\\bad{$ &amp; 損失"
    history = [{"step": 1, odd: math.nan, f"{odd}v": [1] * 9}, {"step": 2, odd: 1, f"{odd}n": 7}]
    folder = checkpoint_run(tmp_path / odd, record(odd, **{odd: odd}), history)
    Image.new("L", (2, 2)).save(folder / "images" / f"{odd}.png")
    (folder / "images" / f"{odd}2.png").write_text("not a picture")
    checkpoint_run(tmp_path / "plain")
    page = page_of(tmp_path)
    assert "script" not in page.tags
    assert page.rows[1][:2] == [odd, odd]
    assert [f"config.{odd}", odd, "–"] in page.rows
    assert {odd, f"Chart of {odd}", f"Chart of {odd}v"} <= set(page.images)
    assert f"{odd}: 1 NaN or infinite, first at 1" in page.text
    assert f"{odd}n 7 {odd} at update 2" in page.words
    assert f"{odd}2.png cannot be read" in page.text


def test_images_are_picked_from_first_to_last(tmp_path):
    folder = checkpoint_run(tmp_path / "run", history=[])
    for epoch in range(11):
        Image.new("L", (1600, 8), epoch).save(folder / "images" / f"epoch-{epoch}.png")
    page = page_of(folder)
    assert list(page.images) == [f"epoch-{epoch}" for epoch in range(0, 11, 2)]
    last = Image.open(io.BytesIO(page.images["epoch-10"]))
    assert (last.size, last.getpixel((0, 0))) == ((800, 4), 10)
    assert "No metrics yet" in page.text


def test_a_long_curve_keeps_its_spike():
    points = np.stack([np.arange(100_000.0), np.ones(100_000)], axis=1)
    points[54_321, 1] = 9
    thin = _thinned(points).tolist()
    assert len(thin) <= 1002
    assert [54_321, 9] in thin
    assert (thin[0][0], thin[-1][0]) == (0, 99_999)


def test_bad_input_is_named(tmp_path):
    output = tmp_path / "out.html"
    with pytest.raises(ConfigurationError, match="absent is not a folder"):
        report([tmp_path / "absent"], output)
    with pytest.raises(ConfigurationError, match="There is no run in"):
        report([tmp_path], output)
    folder = checkpoint_run(tmp_path / "run")
    with pytest.raises(ConfigurationError, match="must name an .html file"):
        report([folder], folder / "run.json")
    for text in ('[{"step": 1', '{"step": 1}', '[{"loss": 1}]', '[{"step": 1, "loss": "low"}]'):
        (folder / "history.json").write_text(text)
        with pytest.raises(DataError, match="history.json is not as itw writes it"):
            report([folder], output)
    assert not output.exists()


def test_the_command_line_loads_no_plotting_library():
    heavy = {"torch", "pandas", "matplotlib", "numpy"}
    code = f"import sys, itw.cli; sys.exit(bool({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

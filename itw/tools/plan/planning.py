"""Run a job on fake weights up to its `execute`, and trace each layout from there."""

import contextlib
import gc
import multiprocessing
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from itw.cluster.job import environment
from itw.cluster.workers import cpu_count
from itw.data.seeds import seed_all
from itw.errors import ItwError, LaunchError, UnsupportedError
from itw.messages import notice
from itw.strategies.planning import fakes
from itw.strategies.planning.layouts import Layout, layouts_for
from itw.strategies.planning.strategy import PlannedStrategy
from itw.strategies.planning.trace import Cluster
from itw.tools.plan.rows import Row, rows_of
from itw.tools.run.program import Program
from itw.trainers import base, lifecycle
from itw.trainers.building import build_run
from itw.trainers.rehearsal import replaced

_NO_OUTPUTS = {**dict.fromkeys(("logger", "resume", "checkpoints_location")), "random_seed": 0}
_NO_VALUES = (
    "A plan gives the weights shapes but no values, so the job cannot use what they compute before "
    "it trains, or in shapes that depend on it. Measure such a job with `itw scale`."
)


@dataclass
class Plan:
    rows: list[Row] = field(default_factory=list)
    failures: dict[Layout, str] = field(default_factory=dict)

    def recommended(self) -> Row | None:
        """Of those that fit, the one that sends least: first between nodes, and then in all.

        A traced layout comes before an estimated one, unless the job itself splits its samples.
        """

        def cost(row: Row) -> tuple[Any, ...]:
            rounded = (float(f"{count:.2g}") for count in reversed(row.traffic))
            return bool(row.layout.zero_stage), *rounded

        return min(filter(None, (row.fitting for row in self.rows)), key=cost, default=None)


class _Planned(BaseException):
    """Ends the job. It is no `Exception`, so that the user's code lets it pass."""


def make_plan(program: Program, cluster: Cluster, device_memory: int) -> Plan:
    """Raises an `ItwError` if the job is wrong, or no layout could be traced."""
    plan, weights = Plan(), fakes.Fakes()

    def in_place_of_building(trainer: Any, status: Any, datasets: Any) -> Any:
        build = partial(build_run, trainer, status, datasets)
        if datasets is None:  # The job only evaluates here.
            return build()
        layouts = layouts_for(trainer.strategy.asked, cluster)
        trace = partial(
            rows_of, trainer=trainer, build=build, weights=weights, device_memory=device_memory
        )
        _trace_each(layouts, trace, plan)
        raise _Planned

    seed_all("plan")
    with (
        environment({"CUDA_VISIBLE_DEVICES": "", "ITW_DEADLINE": None, "ITW_PROGRESS_FILE": None}),
        replaced(base, get_strategy=partial(PlannedStrategy, cluster=cluster)),
        replaced(lifecycle, build_run=in_place_of_building),
        contextlib.redirect_stdout(sys.stderr),
        weights.for_weights(),
    ):
        try:
            program.execute(_NO_OUTPUTS)
        except _Planned:
            return plan
        except (RuntimeError, TypeError) as error:
            error.add_note(_NO_VALUES)
            raise
    raise LaunchError(
        "The job ended without training. It must call execute() on an itw.TorchTrainer or "
        "itw.GANTrainer, with a training set."
    )


def _trace_each(layouts: list[Layout], trace: Callable[[Any], list[Row]], plan: Plan) -> None:
    groups: dict[Layout, list[Layout]] = {}
    for layout in layouts:
        groups.setdefault(layout.traced_as(), []).append(layout)
    notice("Tracing the job's update on fake tensors.")
    fakes.load_for_forks()
    outcomes = _in_forks([partial(trace, group) for group in groups.values()])
    for layout, outcome in zip(groups, outcomes, strict=True):
        if isinstance(outcome, str):
            plan.failures[layout] = outcome
        else:
            plan.rows += outcome
    if not plan.rows:
        raise UnsupportedError(next(iter(plan.failures.values())))
    plan.rows.sort(key=lambda row: (not row.is_traced, row.layout.zero_stage))


def _in_forks(tasks: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    """Each task's result, or the text of its error. Each gets the job as it is now."""
    context, at_once = multiprocessing.get_context("fork"), cpu_count()
    for first in range(0, len(tasks), at_once):
        with contextlib.ExitStack() as stack:
            lines = []
            for task in tasks[first : first + at_once]:
                ours, theirs = context.Pipe(duplex=False)
                with theirs:
                    (process := context.Process(target=_answer, args=(task, theirs))).start()
                stack.callback(process.join)
                stack.callback(process.kill)
                lines.append(stack.enter_context(ours))
            for line in lines:
                try:
                    yield line.recv()
                except EOFError:
                    yield "Its process was killed, perhaps for want of memory on this machine."


def _answer(task: Callable[[], Any], line: Any) -> None:
    torch.set_num_threads(1)  # The parent's threads are gone.
    gc.freeze()
    gc.disable()  # Or it would free tensors at other moments in each trace.
    warnings.simplefilter("ignore")
    try:
        line.send(task())
    except ItwError as error:
        line.send(str(error))
    except Exception:
        line.send(f"{traceback.format_exc(limit=-8)}{_NO_VALUES}")

"""Measures several plans against the first, for `tune compare` and `tune sweep`."""

import contextlib
from dataclasses import asdict, dataclass
from typing import Any

from tuner._cli.console import notice
from tuner._cli.progress import ProgressView
from tuner._core.errors import InputError
from tuner._host.cpu_lock import CpuLock
from tuner._host.host import Host
from tuner._measure.interface import Sample
from tuner._measure.job import Job
from tuner._measure.local import LocalMeasurer
from tuner._measure.scenarios import scenario_of
from tuner._results.result import Interval
from tuner._space.plan import LaunchPlan
from tuner._space.space import Space
from tuner._space.values import render
from tuner._study.confirm import compare
from tuner._study.experiment import Experiment


@dataclass(frozen=True)
class Row:
    name: str
    plan: LaunchPlan
    sample: Sample
    speedup: Interval
    # The first row's time divided by the speed-up, so that the machine's drift between rows cancels.
    time: float
    pairs: int = 0

    def as_json(self) -> dict[str, Any]:
        return {"name": self.name, "time": self.time, "speedup": asdict(self.speedup), "applied": self.sample.applied}


def refuse_what_is_lacking(space: Space) -> None:
    """A study goes on without a value that cannot work. A comparison that was asked for by name does not."""
    for out in space.left_out:
        raise InputError(f"{out.name}={render(out.values[0])} cannot be used here: {out.reason}.")
    for value in space.axes["dtype"].values if "dtype" in space.axes and not space.context.command else ():
        setting = space.setting("dtype")
        if setting and value != setting.default and (reason := setting.futile(value, space.context)):
            raise InputError(f"dtype={value} cannot be used here: {reason}.")


def measure_rows(job: Job, host: Host, plans: dict[str, LaunchPlan], pairs: int, *, wait: bool) -> list[Row]:
    (first, reference), *others = plans.items()
    scenario = scenario_of(job)
    for line in scenario.announcements(2 * pairs * len(others), f"Comparing settings for {scenario.describe()}."):
        notice(line)
    rows: list[Row] = []
    with (
        contextlib.closing(CpuLock(host.hardware.cpus, "a comparison", notice if wait else None)),
        contextlib.closing(LocalMeasurer(job, host)) as measurer,
        contextlib.closing(ProgressView()) as view,
    ):
        experiment = Experiment(job, measurer, observer=view)
        for name, plan in others:
            view.step(f"measuring {name} beside {first}, on {pairs} fresh pairs")
            measured = compare(experiment, plan, reference, pairs, [name, first])
            rows = rows or [
                Row(
                    first,
                    reference,
                    measured.reference,
                    Interval(),
                    experiment.scenario.objective.in_unit(measured.reference.cost),
                )
            ]
            time = experiment.scenario.objective.in_unit(rows[0].sample.cost / measured.speedup.estimate)
            rows.append(Row(name, plan, measured.sample, measured.speedup, time, measured.pairs))
    return rows

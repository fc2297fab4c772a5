"""The HTML report: one file that opens offline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from tuner._deploy.deployment import deployment_of, requirements
from tuner._report import wording
from tuner._report.figures import study_figures
from tuner._results.result import Result, Trial


def render_page(result: Result, trials: Sequence[Trial]) -> str:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    failures: dict[str, list[Trial]] = {}
    for trial in trials:
        if trial.failure:
            failures.setdefault(trial.failure.cause, []).append(trial)
    return templates.get_template("page.html").render(
        result=result,
        wording=wording,
        trials=trials,
        variables=deployment_of(result).variables,
        requirements=requirements(result),
        failures=failures,
        core_maps=_core_maps(result),
        figures={name: figure.to_json() for name, figure in study_figures(result, trials).items()},
        plotly=get_plotlyjs(),
    )


def _core_maps(result: Result) -> dict[str, dict[str, list[dict[str, Any]]]]:
    """For each side and each NUMA node, the CPUs with their instance and their load."""
    sides = {"Baseline": result.baseline_sample} | ({"Recommended": result.winner.sample} if result.winner else {})
    maps: dict[str, dict[str, list[dict[str, Any]]]] = {side: {} for side in sides}
    for side, sample in sides.items():
        owner = {cpu: index for index, cpus in enumerate(sample.instance_cpus) for cpu in cpus}
        for core in result.host.hardware.cores:
            cells = [{"cpu": cpu, "instance": owner.get(cpu), "load": sample.utilisation.get(cpu)} for cpu in core.cpus]
            maps[side].setdefault(f"socket {core.socket}, node {core.node}", []).extend(cells)
    return maps

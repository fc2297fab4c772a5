"""The HTML report: one file that opens offline."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from tuner._report import diagnosis, wording
from tuner._report.deploying import costs, deploy_command, line_to_add, resume_command
from tuner._report.figures import study_figures
from tuner._results.result import Result, Trial
from tuner._space.values import changes

# Enough of a failed trial's output to hold a traceback.
_LOG_LINES = 30


def render_page(
    result: Result,
    trials: Sequence[Trial],
    env_file: Path,
    log_of: Callable[[int], tuple[Path, str]],
    storage_flag: str,
) -> str:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    figures = {}
    for name, figure in study_figures(result, trials).items():
        # The page sets each title as text, which wraps.
        title = figure.layout.title.text
        figures[name] = title, figure.update_layout(title=None, margin_t=10).to_json()
    return templates.get_template("page.html").render(
        result=result,
        wording=wording,
        diagnosis=diagnosis,
        trials=trials,
        command=deploy_command(result, env_file),
        typed=resume_command(result.typed, result.needed_timeout),
        line=line_to_add(result),
        costs=costs(result),
        export=f"tune export --study {shlex.quote(result.study)}{storage_flag} --format",
        failures=[_failure(result, trial, *log_of(trial.number)) for trial in trials if trial.failure],
        core_maps=_core_maps(result),
        figures=figures,
        plotly=get_plotlyjs(),
    )


def _failure(result: Result, trial: Trial, path: Path, log: str) -> dict[str, Any]:
    log = "\n".join(log.splitlines()[-_LOG_LINES:])
    return {"trial": trial, "settings": changes(trial.settings, result.baseline.settings), "path": path, "log": log}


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

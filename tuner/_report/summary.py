"""The end of a study: one screen for people, one object for programs."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from tuner._deploy.deployment import deployment_of
from tuner._measure.interface import Sample
from tuner._report import diagnosis, wording
from tuner._report.answers import other_file
from tuner._report.deploying import costs, deploy_command, line_to_add
from tuner._results.front import Point, pareto_front
from tuner._results.result import Result, Trial


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """Cells are Text, so that brackets in users' values are never taken for markup."""
    built = Table(box=None, padding=(0, 0, 0, 2), header_style="bold")
    for title in header:
        built.add_column(Text(title), overflow="fold")
    for row in rows:
        built.add_row(*map(Text, row))
    return built


def screen(
    result: Result, trials: Sequence[Trial], env_file: Path, storage_flag: str, *, verbose: bool
) -> Iterator[RenderableType]:
    """The gain, what changed, what a start costs, the command and the other offer. `verbose` adds the report's text."""
    yield Text(f"\n{wording.headline(result)}", "bold green" if result.verdict == "faster" else "bold yellow")
    if result.winner:
        yield Text("\nWhat changed:")
        yield table(wording.EFFECT_HEADER[:-1], [row[:-1] for row in wording.effect_rows(result)])
        if line := line_to_add(result):
            yield Text(f"\nAdd this line to your program, after `import tuner`:\n  {line}")
        yield Text(f"\nTo run with these settings:\n  {deploy_command(result, env_file)}", "bold")
    yield Text()
    if result.winner:
        yield from (Text(f"{name}: {figure}.") for name, figure, _ in costs(result) if name == "Accuracy")
    yield from map(Text, wording.main_findings(result))
    yield from (Text(f"warning: {warning}", "yellow") for warning in result.warnings)
    if verbose:
        yield from _details(result, trials)
    study = f"--study {shlex.quote(result.study)}{storage_flag}"
    yield Text(f"Trials: {wording.trial_counts(result)}. For the details: tune report {study}")


def _details(result: Result, trials: Sequence[Trial]) -> Iterator[RenderableType]:
    yield Text()
    yield table(*wording.comparison(result))
    yield Text()
    yield from map(Text, wording.further_findings(result))
    if backends := wording.backend_rows(result):
        yield Text(f"\nThe backends. {wording.BACKEND_LEGEND}")
        yield table(wording.BACKEND_HEADER, backends)
        yield from (Text(f"  {line}") for line in wording.untried_backends(result))
    if result.candidate_applied:
        yield Text()
        yield Text(f"{wording.proof_title(result)}:")
        yield table(["", ""], wording.proof_rows(result.candidate_applied))
    if not result.baseline_sample.training and (front := wording.front_rows(result, trials)):
        yield Text("\nThe best trade-offs, as multiples of the baseline beside each:")
        yield table(wording.FRONT_HEADER, front)
    yield Text(f"\n{result.scenario.describe()} on {result.host.hardware.describe()}")
    yield Text(result.host.software.describe())


def _latency(sample: Sample) -> dict[str, float | None]:
    first_token = {"first_token": sample.first_token} if sample.first_token else {}
    return {"p50": sample.p50, "p99": sample.p99, **first_token}


def as_json(result: Result, trials: Sequence[Trial], env_file: Path) -> dict[str, Any]:
    sample, baseline, other = result.sample, result.baseline_sample, result.other_answers
    unit = f"{wording.unit_of_work(sample)}s/s"
    rates = {"baseline": baseline.throughput, "recommended": sample.throughput, "unit": unit}
    return {
        "study": result.study,
        "verdict": result.verdict,
        "conclusive": result.conclusive,
        "host_busy": result.host_busy,
        "reason": wording.headline(result),
        "speedup": asdict(result.speedup),
        "basis": wording.basis(result),
        "start_seconds": {"baseline": baseline.start_seconds, "recommended": sample.start_seconds},
        "whole_job": result.winner and result.winner.whole_job,
        "agreement": (fast := sample.fast_path) and fast.agreement and asdict(fast.agreement),
        "settings": result.plan.settings,
        "env": deployment_of(result).variables,
        "env_file": str(env_file),
        "trials": result.trials,
        "warnings": list(map(str, result.warnings)),
        "diagnosis": result.diagnosis and diagnosis.as_json(result.diagnosis),
        "untried": result.untried or None,
        "applied": sample.applied,
        "throughput": None if sample.throughput is None else rates,
        "latency": sample.p50 and {"baseline": _latency(baseline), "recommended": _latency(sample)},
        "late": sample.lateness and dict(zip(("count", "of"), sample.lateness, strict=True)),
        "same_text": sample.same_text,
        "other_answers": other
        and {
            "settings": other.plan.settings,
            "speedup": asdict(other.measured.speedup),
            "error": other.measured.sample.error,
            "same_text": other.measured.sample.same_text,
            "env_file": str(other_file(result)),
        },
        "effects": {effect.name: effect.gain for effect in result.shares},
        "backends": [asdict(row) | {"speedup": row.own_speedup} for row in result.backends],
        "over_recipe": result.over_recipe and asdict(result.over_recipe),
        "candidate": result.candidate
        and {
            "speedup": result.candidate_speedup and asdict(result.candidate_speedup),
            "settings": result.candidate,
            "applied": result.candidate_applied,
        },
        "front": [_point(point, baseline) for point in pareto_front(result, trials)],
    }


def _point(point: Point, baseline: Sample) -> dict[str, Any]:
    """Its absolute figures are the baseline's times its ratios, so that they can be compared with each other."""
    return {
        "trial": point.trial,
        "throughput": point.speedup * (baseline.throughput or 0),
        "p99_seconds": point.latency * (baseline.p99 or 0),
        "speedup": point.speedup,
        "p99_ratio": point.latency,
        "basis": point.basis,
        "recommended": point.is_recommended,
        "settings": point.settings,
    }

"""The end of a study: one screen for people, one object for programs."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from tuner._deploy.deployment import deployment_of, needs
from tuner._report import wording
from tuner._results.front import pareto_front
from tuner._results.result import Result, Trial


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """Cells are Text, so that brackets in users' values are never taken for markup."""
    built = Table(box=None, padding=(0, 0, 0, 2), header_style="bold")
    for title in header:
        built.add_column(Text(title), overflow="fold")
    for row in rows:
        built.add_row(*map(Text, row))
    return built


def screen(result: Result, trials: Sequence[Trial], env_file: Path, storage_flag: str) -> Iterator[RenderableType]:
    yield Text(f"{result.study}: {result.scenario.describe()}", "bold")
    yield Text(f"{result.host.hardware.describe()}\n{result.host.software.describe()}")
    yield Text(f"Trials: {wording.trial_counts(result)}\n")
    yield Text(wording.headline(result) + "\n", "bold green" if result.verdict == "faster" else "bold yellow")
    yield table(*wording.comparison(result))
    if result.effects:
        yield Text()
        yield table(wording.EFFECT_HEADER, wording.effect_rows(result))
    if backends := wording.backend_rows(result):
        yield Text("\nBackends, each from one unconfirmed trial:")
        yield table(wording.BACKEND_HEADER, backends)
    yield Text()
    yield from map(Text, wording.findings(result))
    if not result.baseline_sample.training and len(front := wording.front_rows(result, trials)) > 1:
        points = ", ".join(f"{rate}/s at {p99} ms" for _, rate, p99, _ in front[:: 1 + len(front) // 5])
        yield Text(f"Throughput and p99 front, unconfirmed: {points}.")
    yield from (Text(f"warning: {warning}", "yellow") for warning in result.warnings)
    study, file = f"--study {shlex.quote(result.study)}{storage_flag}", shlex.quote(str(env_file))
    steps = [f"tune run {file} -- {shlex.join(result.job.command) or 'python your_script.py'}"] if result.winner else []
    if any(needs(result, effect.name) == "tuner.apply" for effect in result.effects):
        line = "model = tuner.apply(model, example)"
        if result.baseline_sample.training:
            line = "model, optimizer = tuner.apply(model, example, optimizer=optimizer)"
        steps.append(f"  with, in the script: {line}")
    steps += [f"tune export {study}", f"tune report {study}", f"tune dashboard{storage_flag}"]
    yield Text(f"\nWrote {env_file}. Next:\n" + "\n".join(f"  {step}" for step in steps))


def as_json(result: Result, trials: Sequence[Trial], env_file: Path) -> dict[str, Any]:
    fp32, sample = result.best_fp32, result.winner.sample if result.winner else result.baseline_sample
    baseline = result.baseline_sample
    return {
        "study": result.study,
        "verdict": result.verdict,
        "conclusive": result.conclusive,
        "host_busy": result.host_busy,
        "reason": wording.headline(result),
        "speedup": asdict(result.speedup),
        "settings": result.plan.settings,
        "env": deployment_of(result).variables,
        "env_file": str(env_file),
        "trials": result.trials,
        "warnings": list(map(str, result.warnings)),
        "applied": sample.applied,
        "throughput": sample.throughput
        and {
            "baseline": baseline.throughput,
            "recommended": sample.throughput,
            "unit": f"{wording.unit_of_work(sample)}s/s",
        },
        "latency": sample.p50
        and {
            "baseline": {"p50": baseline.p50, "p99": baseline.p99},
            "recommended": {"p50": sample.p50, "p99": sample.p99},
        },
        "effects": {effect.name: effect.gain for effect in result.effects},
        "backends": [asdict(row) for row in result.backends],
        "over_recipe": result.over_recipe and asdict(result.over_recipe),
        "best_fp32": fp32 and {"speedup": asdict(fp32.speedup), "settings": fp32.settings},
        "candidate": result.candidate
        and {
            "speedup": result.candidate_speedup and asdict(result.candidate_speedup),
            "settings": result.candidate,
            "applied": result.candidate_applied,
        },
        "front": [
            {"trial": t.number, "throughput": t.sample.throughput, "p99_seconds": t.sample.p99, "settings": t.settings}
            for t in pareto_front(trials)
            if t.sample
        ],
    }

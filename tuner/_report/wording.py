"""The sentences and tables that the terminal, the HTML report and the dashboard note share."""

from collections.abc import Iterator, Sequence

from tuner._core.objectives import STEP_OBJECTIVES, Objective
from tuner._core.warnings import HOST_BUSY
from tuner._measure.interface import Sample
from tuner._report.answers import about_other_answers, about_the_text
from tuner._report.counting import about_the_job, about_the_threads, pairs_behind, start_cost, what_gains
from tuner._report.diagnosis import about_the_limit
from tuner._report.serving import about_the_load, about_the_rate
from tuner._results.front import pareto_front
from tuner._results.result import BackendRow, Confirmed, Result, Trial
from tuner._space.catalog import CATALOG
from tuner._space.values import changes, render

Rows = list[list[str]]
EFFECT_HEADER = ["setting", "now", "was", "gives", "what it is"]
BACKEND_HEADER = ["backend", "dtype", "screened", "measured", "outputs moved", "to prepare", ""]
BACKEND_LEGEND = (
    "Screened is the model alone, on a sample of its calls. "
    "Measured is the mean of the trials that changed nothing else."
)
FRONT_HEADER = ["known as", "throughput", "p99", "settings"]
TRIAL_HEADER = ["speed-up", "trial", "settings"]
_PLAIN_WORDS = {"thread masks": "its threads may run on", "isa": "instruction set", "openmp": "OpenMP runtime"}
_BEST_TRIALS = 5


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def headline(result: Result) -> str:
    return " ".join(filter(None, [*_verdict(result), HOST_BUSY if result.host_busy else None]))


def _verdict(result: Result) -> Iterator[str | None]:
    if (winner := result.winner) is None:
        yield "No confirmed gain: keep what you have." if result.conclusive else "Inconclusive."
        yield result.reason
    elif result.for_limits:
        yield f"No faster, but other settings are exported, since the baseline has {result.for_limits}."
        yield f"They measured {result.speedup} on {pairs_behind(winner)}."
    elif result.earlier_basis:
        yield f"Faster: {result.speedup}, as {result.earlier_basis}. Repeat the study's command to confirm that."
    else:
        yield f"Faster: {result.speedup}{what_gains(result)}, confirmed on {pairs_behind(winner)}."
        yield start_cost(winner)


def _about_the_runs(winner: Confirmed) -> Iterator[str]:
    if factor := winner.sample.first_run:
        yield f"The first run with these settings took {factor:.1f} times as long as the next, and is not in the gain."
    if winner.set_aside:
        yield f"{winner.set_aside} more pair(s) were set aside, since one side stalled."
    if winner.own_stalls:
        yield f"These settings stalled in {winner.own_stalls} of the pairs, which is counted against them."


def unit_of_work(sample: Sample) -> str:
    return "step" if sample.counting and not sample.counting.knows_samples else sample.unit


def figures(sample: Sample, objective: Objective) -> dict[str, str]:
    rows = {objective.unit.replace("sample", unit_of_work(sample)): number(objective.in_unit(sample.cost))}
    if sample.throughput is not None:
        # Under --job-length the cost holds the start too, and would seem to contradict the rate.
        rows = {} if objective is STEP_OBJECTIVES["throughput"] else rows
        rows[f"{unit_of_work(sample)}s/s"] = number(sample.throughput)
    if latency := sample.latency:
        what = "request" if sample.curve else "step" if sample.same_text is None or sample.counting else "prompt"
        rows[f"ms a {what}, p50 / p99"] = " / ".join(number(seconds * 1000) for seconds in latency)
    if sample.first_token:
        rows["ms to the first token"] = number(sample.first_token * 1000)
    if sample.start_seconds:
        rows["seconds to start"] = f"{sample.start_seconds:.1f}"
    if sample.batch:
        rows["global batch" if sample.training else "batch per instance"] = str(sample.batch)
    memory = number(sample.memory >> 20) if sample.memory else "unknown"
    return rows | {"instances": str(len(sample.instance_cpus)), "peak memory, MB": memory}


def comparison(result: Result) -> tuple[list[str], Rows]:
    columns = [figures(sample, result.scenario.objective) for sample in result.sides.values()]
    names = dict.fromkeys(name for column in reversed(columns) for name in column)
    return ["", *result.sides], [[name, *(column.get(name, "") for column in columns)] for name in names]


def effect_rows(result: Result) -> Rows:
    return [
        [
            effect.name,
            render(effect.value),
            render(effect.instead_of),
            f"{effect.gain:.2f}x" if effect.gain else effect.reason,
            CATALOG[effect.name].help.partition(";")[0] if effect.name in CATALOG else "",
        ]
        for effect in result.shares
    ]


def is_recommended(result: Result, row: BackendRow) -> bool:
    exported = result.plan.settings.get("backend"), result.plan.settings.get("dtype", "fp32")
    return result.conclusive and (row.backend, row.dtype) == exported


def backend_rows(result: Result) -> Rows:
    """None where there was nothing to choose from."""
    rows = [
        [
            " + ".join([row.backend, *row.switches]),
            row.dtype or "",
            f"{row.screened:.2f}x" if row.screened else "",
            "baseline" if row.basis == "baseline" else f"{row.speedup:.2f}x" if row.own_speedup else "",
            "" if row.error is None else f"{row.error:.2%}",
            f"{row.first_prepare_seconds:.1f} s" if row.first_prepare_seconds else "",
            f"Refused: {row.refused}" if row.refused else "recommended" * is_recommended(result, row),
        ]
        for row in result.backends
        if row.dtype
    ]
    return rows if len(result.backends) > 1 else []


def untried_backends(result: Result) -> list[str]:
    names: dict[str | None, list[str]] = {}
    for row in result.backends:
        if not row.dtype:
            names.setdefault(row.refused, []).append(row.backend)
    return [f"{', '.join(group)}: {reason}." for reason, group in names.items()]


def findings(result: Result) -> list[str]:
    return main_findings(result) + further_findings(result)


def main_findings(result: Result) -> list[str]:
    """What decides whether, and how, to deploy."""
    lines = [*about_the_candidate(result), *_why_no_gain(result), *about_the_rate(result), *about_the_text(result)]
    lines += about_the_threads(result)
    if result.winner and (fast := result.winner.sample.fast_path) and fast.agreement:
        lines.append(fast.agreement.describe())
    return [*lines, *about_other_answers(result), *filter(None, [None if result.winner else result.untried])]


def further_findings(result: Result) -> list[str]:
    lines = [*about_the_job(result), *about_the_load(result)]
    lines += _about_the_runs(result.winner) if result.winner else ()
    if result.winner and (fast := result.winner.sample.fast_path) and fast.int8_share:
        lines.append(f"{fast.int8_share:.0%} of its linear and convolution layers ran in int8.")
    if result.over_recipe:
        lines.append(f"Against the defaults of Intel's launcher, ipexrun, by the search's runs: {result.over_recipe}.")
    return [*lines, *result.earlier_findings, *filter(None, [result.untried if result.winner else None])]


def _why_no_gain(result: Result) -> Iterator[str]:
    if result.diagnosis and result.conclusive and not result.winner:
        yield from filter(None, (about_the_limit(result.diagnosis), result.diagnosis.remedy))


def about_the_candidate(result: Result) -> Iterator[str]:
    if result.candidate is None:
        return
    named, measured = changes(result.candidate, result.baseline.settings), ""
    if result.candidate_speedup:
        measured = f" They measured {result.candidate_speedup}."
    elif result.candidate_gain:
        measured = f" They measured {result.candidate_gain:.2f}x in the search."
    which = "The best of the other settings were" if result.conclusive else "Unconfirmed, the best settings so far are"
    yield f"{which} {named}.{measured}"


def basis(result: Result) -> str:
    """How the headline's gain is known."""
    return (result.earlier_basis or "confirmed") if result.winner else "measured"


def proof_title(result: Result) -> str:
    whose = (
        "the recommended settings" if result.candidate is None else "the best other settings, which are not exported"
    )
    return f"Seen in the running process of {whose}"


def proof_rows(applied: dict[str, str]) -> Rows:
    masks = {"thread masks": "; ".join(f"CPU {mask}" for mask in applied.get("thread masks", "").split())}
    return [[_PLAIN_WORDS.get(name, name), masks.get(name, value)] for name, value in applied.items()]


def front_rows(result: Result, trials: Sequence[Trial]) -> Rows:
    """None where the recommendation is all that there is."""
    rows = [
        [
            f"{point.basis}, recommended" if point.is_recommended else point.basis,
            f"{point.speedup:.2f}x",
            f"{point.latency:.2f}x",
            changes(point.settings, result.baseline.settings),
        ]
        for point in pareto_front(result, trials)
    ]
    return rows if len(rows) > 1 else []


def best_trial_rows(trials: Sequence[Trial]) -> Rows:
    best = sorted((trial for trial in trials[1:] if trial.speedup), key=lambda trial: trial.score)[:_BEST_TRIALS]
    return [[f"{t.speedup:.2f}x", str(t.number), changes(t.settings, trials[0].settings)] for t in best]


def trial_counts(result: Result) -> str:
    return ", ".join(f"{count} {state}" for state, count in result.trials.items())

"""The Plotly figures of the report and the dashboard."""

import html
import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from tuner._measure.interface import Sample
from tuner._report.wording import unit_of_work
from tuner._results.front import pareto_front
from tuner._results.result import Result, Trial
from tuner._space.values import changes, render

_BLUE = "#2563eb"
_GREY = "#94a3b8"
_GREEN = "#15803d"
_RED = "#dc2626"
# Characters in a label beside an axis, which leaves a phone room for the bars.
_AXIS_WIDTH = 20
_LOG_AXIS = {"type": "log", "tickvals": [digit * 10**power for power in range(-1, 6) for digit in (1, 2, 5)]}
Figure = Any


def _label(text: str, width: int = 60) -> str:
    """Plotly draws a subset of HTML, links included."""
    return "<br>".join(html.escape(line, quote=False) for line in textwrap.wrap(text, width, break_long_words=False))


def _figure(title: str, x: str, y: str, traces: Sequence[Any], **layout: Any) -> Figure:
    figure = go.Figure(list(traces))
    figure.update_layout(
        template="simple_white",
        title={"text": title, "font": {"size": 15}, "x": 0.01},
        xaxis_title=x,
        yaxis_title=y,
        height=340,
        margin={"l": 60, "r": 20, "t": 70, "b": 50},
        legend={"orientation": "h", "y": 1.02, "yanchor": "bottom", "x": 0},
        xaxis_automargin=True,
        yaxis_automargin=True,
    )
    return figure.update_layout(**layout)


def _points(result: Result, trials: Sequence[Trial], x: Any, y: Any, name: str, colour: str, **style: Any) -> Any:
    labels = [_label(f"trial {t.number}: {changes(t.settings, result.baseline.settings)}") for t in trials]
    style = {"mode": "markers", **style}
    return go.Scatter(
        x=[*map(x, trials)], y=[*map(y, trials)], hovertext=labels, name=name, marker_color=colour, **style
    )


def _effects(result: Result) -> Figure | None:
    effects = [(effect, effect.gain) for effect in reversed(result.effects) if effect.gain]
    bars = go.Bar(
        y=[
            _label(textwrap.shorten(f"{effect.name} {render(effect.value)}", 50, placeholder="..."), _AXIS_WIDTH)
            for effect, _ in effects
        ],
        x=[100 * (gain - 1) for _, gain in effects],
        text=[f"{gain:.2f}x" for _, gain in effects],
        orientation="h",
        marker_color=_GREEN,
    )
    title = "What each setting gives (measured, a few runs each)"
    return _figure(title, "% faster than without it", "", [bars], bargap=0.4) if effects else None


def _progress(result: Result, trials: Sequence[Trial]) -> Figure:
    groups = {
        ("complete", _BLUE): [t for t in trials if t.state == "complete" and t.within_limits],
        ("stopped early", _GREY): [t for t in trials if t.state == "pruned" and t.within_limits],
        ("over a limit", _RED): [t for t in trials if not t.within_limits],
    }
    traces = [
        _points(result, rows, lambda t: t.number, lambda t: t.speedup, *key) for key, rows in groups.items() if rows
    ]
    best = [*itertools.accumulate((math.exp(-trial.score) for trial in trials), max)]
    line = {"shape": "hv", "color": _GREEN}
    traces.append(go.Scatter(x=[t.number for t in trials], y=best, name="best so far", mode="lines", line=line))
    return _figure("Search progress (measured, one run each)", "trial", "speed-up over the baseline", traces)


def _drift(result: Result, trials: Sequence[Trial]) -> Figure:
    costs = {
        trial.number: result.scenario.objective.in_unit(trial.baseline_cost) for trial in trials if trial.baseline_cost
    }
    trace = go.Scatter(x=[*costs], y=[*costs.values()], mode="lines+markers", marker_color=_GREY)
    # A program's trials may have run beside a stand-in.
    how = "estimated" if result.baseline_sample.counting else "measured"
    return _figure(
        f"The baseline beside each trial ({how})",
        "trial",
        result.scenario.objective.unit,
        [trace],
        yaxis_rangemode="tozero",
    )


def _front(result: Result, trials: Sequence[Trial]) -> Figure | None:
    timed = [t for t in trials if t.sample and t.sample.p99 and t.sample.throughput and not t.sample.curve]
    axes = (lambda t: t.sample.p99 * 1000), (lambda t: t.sample.throughput)
    traces = [
        _points(result, timed, *axes, "trials", _GREY),
        _points(result, pareto_front(trials), *axes, "front", _GREEN, mode="lines+markers", line_shape="hv"),
        _points(result, timed[:1], *axes, "baseline", _RED),
    ]
    return (
        _figure(
            "Throughput and latency (measured, one run each)",
            "p99 of a step, ms",
            f"{unit_of_work(result.sample)}s/s",
            traces,
        )
        if timed
        else None
    )


def _sides(result: Result) -> list[tuple[str, Sample, str]]:
    return [
        ("baseline", result.baseline_sample, _GREY),
        *([("recommended", result.winner.sample, _BLUE)] if result.winner else []),
    ]


def _latency(result: Result) -> Figure | None:
    traces = []
    for name, sample, colour in _sides(result):
        for percentile, dash in (("p99", "solid"), ("p50", "dot")) if sample.curve else ():
            rates, times = [p.rate for p in sample.curve], [1000 * getattr(p, percentile) for p in sample.curve]
            line = {"color": colour, "dash": dash}
            traces.append(go.Scatter(x=rates, y=times, name=f"{name} {percentile}", mode="lines+markers", line=line))
    if traces and (limit := result.limits.p99):
        ends = [0, max(max(trace.x) for trace in traces)]
        traces.append(go.Scatter(x=ends, y=[1000 * limit] * 2, name="limit", mode="lines", line_color=_RED))
    title = "Latency against the rate of requests (measured)"
    return _figure(title, "requests/s", "ms", traces, yaxis=_LOG_AXIS, height=380) if traces else None


def _backends(result: Result) -> Figure | None:
    rows = [row for row in reversed(result.backends) if row.dtype]
    is_screened = any(row.screened for row in rows)
    rows = [row for row in rows if row.screened or row.refused or not is_screened]
    gains = [row.screened if is_screened else row.speedup for row in rows]
    chosen = result.plan.settings.get("backend"), result.plan.settings.get("dtype", "fp32")
    bars = go.Bar(
        y=[f"{row.backend} {row.dtype}" for row in rows],
        x=[gain or 0 for gain in gains],
        text=[f"{gain:.2f}x" if gain else "refused" for gain in gains],
        textposition="outside",
        cliponaxis=False,
        orientation="h",
        marker_color=[_GREEN if (row.backend, row.dtype) == chosen else _GREY for row in rows],
    )
    how = "screened, the model alone" if is_screened else "measured, each one's best run"
    title, height = f"The backends tried ({how})", max(240, 130 + 26 * len(rows))
    return _figure(title, "times as fast as the baseline", "", [bars], height=height) if len(rows) > 1 else None


def _timeline(result: Result) -> Figure | None:
    traces = []
    origin = min((line[0][0] for _, sample, _ in _sides(result) for line in sample.timeline if line), default=0)
    for name, sample, colour in reversed(_sides(result)):
        steps = [(f"{name} {index}", *span) for index, line in enumerate(sample.timeline) for span in line]
        rows, starts, lengths = [s[0] for s in steps], [s[1] - origin for s in steps], [s[2] - s[1] for s in steps]
        marker = {"color": colour, "line": {"color": "white", "width": 1}}
        traces += [go.Bar(y=rows, base=starts, x=lengths, orientation="h", marker=marker, name=name)] if steps else []
    title = "Each instance's steps, in turns (measured)"
    return _figure(title, "seconds", "", traces, barmode="overlay", showlegend=False) if traces else None


def _operators(result: Result) -> Figure | None:
    sides = [side for side in reversed(_sides(result)) if side[1].operators]
    names = {name for _, sample, _ in sides for name in sample.operators}
    top = sorted(names, key=lambda name: max(sample.operators.get(name, 0) for _, sample, _ in sides))[-10:]
    labels = [
        _label(f"{rank}. {name.rpartition('::')[2][:_AXIS_WIDTH]}")
        for rank, name in zip(range(len(top), 0, -1), top, strict=True)
    ]
    traces = [
        go.Bar(
            y=labels,
            x=[1000 * sample.operators.get(n, 0) for n in top],
            orientation="h",
            name=name,
            marker_color=colour,
        )
        for name, sample, colour in sides
    ]
    return (
        _figure(
            "Top operators (measured under a profiler)", f"ms per {unit_of_work(result.sample)}", "", traces, height=400
        )
        if top
        else None
    )


def study_figures(result: Result, trials: Sequence[Trial]) -> dict[str, Figure]:
    figures = {
        "latency": _latency(result),
        "backends": _backends(result),
        "effects": _effects(result),
        "progress": _progress(result, trials),
        "drift": _drift(result, trials),
        "front": _front(result, trials),
        "timeline": _timeline(result),
        "operators": _operators(result),
    }
    return {name: figure for name, figure in figures.items() if figure is not None}


def sweep_figure(name: str, values: Sequence[str], speedups: Sequence[float], ideal: Sequence[float] | None) -> Figure:
    labels = [*map(_label, values)]
    traces = [go.Scatter(x=labels, y=list(speedups), mode="lines+markers", name="measured", marker_color=_BLUE)]
    traces += (
        [go.Scatter(x=labels, y=list(ideal), mode="lines", name="ideal", line={"dash": "dot", "color": _GREY})]
        if ideal
        else []
    )
    return _figure(_label(f"Sweep of {name}"), _label(name), f"speed-up over {labels[0]}", traces, height=480)

"""The Plotly figures of the report and the dashboard."""

import html
import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from tuner._measure.interface import Sample
from tuner._report.wording import is_recommended, unit_of_work
from tuner._results.front import Point, pareto_front, points_of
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
    return "<br>".join(html.escape(line, quote=False) for line in textwrap.wrap(text, width))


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
    # On a touch screen, a chart that can be dragged takes the swipe that should scroll the page.
    return figure.update_layout(**layout).update_layout(dragmode=False, xaxis_fixedrange=True, yaxis_fixedrange=True)


def _points(result: Result, trials: Sequence[Trial], x: Any, y: Any, name: str, colour: str, **style: Any) -> Any:
    labels = [_label(f"trial {t.number}: {changes(t.settings, result.baseline.settings)}") for t in trials]
    style = {"mode": "markers", **style}
    return go.Scatter(
        x=[*map(x, trials)], y=[*map(y, trials)], hovertext=labels, name=name, marker_color=colour, **style
    )


def _effects(result: Result) -> Figure | None:
    effects = [(effect, effect.gain) for effect in reversed(result.shares) if effect.gain]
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
    title = "Each setting's share of the gain (measured, a few runs each)"
    return _figure(title, "% faster", "", [bars], bargap=0.4) if effects else None


def _progress(result: Result, trials: Sequence[Trial]) -> Figure:
    groups = {
        ("complete", _BLUE): [t for t in trials if t.state == "complete" and t.within_limits],
        ("stopped early", _GREY): [t for t in trials if t.state == "pruned" and t.within_limits],
        ("over a limit", _RED): [t for t in trials if not t.within_limits],
    }
    traces = [
        _points(result, rows, lambda t: t.number, lambda t: t.speedup, *key) for key, rows in groups.items() if rows
    ]
    # The first trial is the baseline beside itself, so its figure is noise.
    best = [*itertools.accumulate((math.exp(-trial.score) for trial in trials[1:]), max, initial=1.0)]
    line = {"shape": "hv", "color": _GREEN}
    traces.append(go.Scatter(x=[t.number for t in trials], y=best, name="best so far", mode="lines", line=line))
    return _figure("Search progress (measured, one run each)", "trial", "speed-up over the baseline", traces)


def _drift(result: Result, trials: Sequence[Trial]) -> Figure:
    costs = {
        trial.number: result.scenario.objective.in_unit(trial.baseline_cost) for trial in trials if trial.baseline_cost
    }
    trace = go.Scatter(x=[*costs], y=[*costs.values()], mode="lines+markers", marker_color=_GREY)
    return _figure(
        "The baseline beside each trial (measured)",
        "trial",
        result.scenario.objective.unit,
        [trace],
        yaxis_rangemode="tozero",
    )


def _front(result: Result, trials: Sequence[Trial]) -> Figure | None:
    def trace(points: Sequence[Point], name: str, **marker: Any) -> Any:
        labels = [_label(f"{each.basis}: {changes(each.settings, result.baseline.settings)}", 40) for each in points]
        x, y = [each.latency for each in points], [each.speedup for each in points]
        return go.Scatter(x=x, y=y, hovertext=labels, name=name, mode="markers", marker=marker)

    points = points_of(result, trials)
    traces = [
        trace([each for each in points if each.basis == "measured"], "trials", color=_GREY),
        trace(pareto_front(result, trials), "front", color=_GREEN, size=9),
        trace([each for each in points if each.basis == "baseline"], "baseline", color=_RED, size=9),
        trace(points[:1], "recommended", color=_BLUE, size=15, symbol="star"),
    ]
    title = (
        f"Throughput and latency, times the baseline's beside each (measured; the star is {points[0].basis})"
        if points
        else ""
    )
    return _figure(title, "p99 of a step", "throughput", traces) if len(points) > 1 else None


def _sides(result: Result) -> list[tuple[str, Sample, str]]:
    return [(name, sample, _GREY if name == "baseline" else _BLUE) for name, sample in result.sides.items()]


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
    gains = [1.0 if row.basis == "baseline" else row.screened if is_screened else row.own_speedup for row in rows]
    drawn = [(row, gain) for row, gain in zip(rows, gains, strict=True) if gain or row.refused]
    names = [_label(" + ".join([f"{row.backend} {row.dtype}", *row.switches]), _AXIS_WIDTH) for row, _ in drawn]
    lengths = [gain or 0 for _, gain in drawn]
    colours = [_GREEN if is_recommended(result, row) else _GREY for row, _ in drawn]
    bars = go.Bar(y=names, x=lengths, orientation="h", marker_color=colours)
    # A bar of no length has no text of its own.
    texts = [f" {gain:.2f}x" if gain else " refused" for _, gain in drawn]
    labels = go.Scatter(y=names, x=lengths, text=texts, mode="text", textposition="middle right")
    how = "screened, the model alone" if is_screened else "measured, with nothing else changed"
    title, height = (
        f"The backends tried ({how})",
        max(240, 130 + sum(10 + 16 * (1 + name.count("<br>")) for name in names)),
    )
    layout = {"height": height, "showlegend": False, "xaxis_range": [0, 1.4 * max([1, *lengths])]}
    return _figure(title, "times the baseline", "", [bars, labels], **layout) if len(drawn) > 1 else None


def _timeline(result: Result) -> Figure | None:
    traces = []
    origin = min((line[0][0] for _, sample, _ in _sides(result) for line in sample.timeline if line), default=0)
    for name, sample, colour in reversed(_sides(result)):
        steps = [(f"{name} {index}", *span) for index, line in enumerate(sample.timeline) for span in line]
        rows, starts, lengths = [s[0] for s in steps], [s[1] - origin for s in steps], [s[2] - s[1] for s in steps]
        # Outlines would hide steps that are no wider than they are.
        marker = {"color": colour, "line": {"color": colour, "width": 1}}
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

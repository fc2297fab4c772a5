"""What the pages make of a study's timings."""

import math
from dataclasses import replace

import pytest

from tests.simulation import JOB
from tuner._core.failures import Cause, Failure
from tuner._core.objectives import REQUEST_RATE
from tuner._measure.interface import LoadPoint, Sample
from tuner._report import wording
from tuner._report.figures import study_figures
from tuner._results.columns import columns
from tuner._results.front import pareto_front
from tuner._results.result import BackendRow, Confirmed, Effect, Interval, Limits, Result, Trial
from tuner._space.plan import LaunchPlan
from tuner._study.observer import Observer

pytestmark = pytest.mark.quick
PLAN = LaunchPlan(settings={"knob": 0})


def sample(seconds, p99):
    return Sample(seconds, 1 / seconds, p99=p99)


def trial(number, speedup, latency, machine=1.0):
    """`machine` is how slow that was at the time."""
    own = sample(machine / speedup, machine * latency)
    return Trial(number, {"knob": number}, "complete", -math.log(speedup), own, machine)


def result_of(winner=None, **fields):
    return Result("s", JOB, None, Limits(), PLAN, PLAN, sample(1, 1), {}, winner, **fields)


def test_the_front_is_relative_to_the_baseline_beside_each_trial_and_holds_no_luck():
    trials = [
        trial(0, 1, 1),
        # The machine was fast, and the settings were not.
        trial(1, 0.94, 1.06, machine=0.36),
        trial(2, 1.5, 1.3),
        trial(3, 1.55, 1.2),
        trial(4, 0.8, 0.5, machine=2),
        trial(5, 1.9, 1.3),
    ]
    winner = Confirmed({"knob": 2}, Interval(1.5, 1.4, 1.6), 4, sample(2 / 1.5, 2.6), sample(2, 2))
    front = pareto_front(result_of(winner), trials)
    assert [(each.trial, each.basis, each.is_recommended) for each in front] == [
        (4, "measured", False),
        (0, "baseline", False),
        (2, "confirmed", True),
    ]
    assert [x for each in front for x in (each.speedup, each.latency)] == pytest.approx([0.8, 0.5, 1, 1, 1.5, 1.3])


def test_no_setting_gives_more_than_the_confirmed_whole():
    winner = Confirmed({}, Interval(1.15, 1.1, 1.2), 4, sample(1, 1), sample(1, 1))
    result = result_of(winner, effects=(Effect("a", 1, 0, 1.46), Effect("b", 1, 0, reason="too little to tell")))
    assert [row[3] for row in wording.effect_rows(result)] == ["1.15x", "too little to tell"]


def test_a_refused_backend_is_drawn_and_an_earlier_studys_best_trial_is_no_backends_speed():
    rows = (
        BackendRow("eager", "fp32", 1.0, basis="baseline"),
        BackendRow("packed", "fp32", 1.35),
        BackendRow("openvino", "fp32", refused="it was wrong"),
    )
    result = replace(result_of(), backends=rows)
    assert [row[3] for row in wording.backend_rows(result)] == ["baseline", "", ""]
    assert study_figures(result, [trial(0, 1, 1)])["backends"].data[1].text == (" refused", " 1.00x")


def test_the_baseline_beside_itself_is_never_the_best_so_far():
    line = study_figures(result_of(), [trial(0, 1.4, 1), trial(1, 0.9, 1), trial(2, 1.2, 1)])["progress"].data[-1]
    assert line.y == pytest.approx((1, 1, 1.2))


def test_a_servers_p99_is_the_one_at_its_rate_and_an_unconfirmed_candidate_has_its_curve():
    idle, loaded = LoadPoint(0, 0.01, 0.02, 0, 30, 0, 0), LoadPoint(95, 0.05, 0.3, 4, 300, 0, 0)
    served = Sample(0.01, 100, 0.01, 0.02, curve=[idle, loaded])
    assert columns(Trial(1, {}, "complete", 0, served), REQUEST_RATE)["p99_ms"] == 300
    assert "p99_ms" not in columns(Trial(1, {}, "pruned", 0, replace(served, curve=[idle])), REQUEST_RATE)
    result = replace(result_of(), limits=Limits(0.25), baseline_sample=served, candidate_sample=served)
    assert "unconfirmed p99" in [trace.name for trace in study_figures(result, [trial(0, 1, 1)])["latency"].data]
    assert "those settings the server takes an estimated 100 requests/s within a p99 of 250 ms" in str(
        wording.main_findings(result)
    )


def test_one_refusal_is_spelt_out_once():
    observer = Observer()
    observer.begin(PLAN.settings, 0, 3)
    failures = (Failure(Cause.MISMATCH, f"asked for backend={name}: it branches") for name in "ab")
    first, second = (observer.outcome(Trial(n, {"knob": n}, "failed", failure=each)) for n, each in enumerate(failures))
    assert first.endswith("it branches") and second.endswith("for the same reason as trial 0")

"""Jobs with phases, and settings with a cost of preparing. All simulated."""

import math
from dataclasses import replace

import pytest

from tests.simulation import SCRIPT_JOB, Machine, SimulatedJob, simulate, space_of
from tuner._measure.interface import Purpose
from tuner._report.wording import findings, headline
from tuner._study.budget import Budget
from tuner._study.confirm import confirm
from tuner._study.experiment import Experiment
from tuner._study.verdict import Claim, is_gain, summary_of

pytestmark = pytest.mark.quick
KNOB = space_of({"KNOB": [0, 1]}, {"KNOB": 0})
RIVALS = space_of({"WAY": ["plain", "allocator", "backend"]}, {"WAY": "plain"})


def seconds(plain, with_knob):
    return lambda settings: with_knob if settings["KNOB"] else plain


def job_of(phases, seed=0, noise=0.01, **more):
    return SimulatedJob(Machine(lambda settings: 1, seed, noise, drift=0.1), phases, **more)


def study(phases, seed=0, noise=0.01, **options):
    return simulate(KNOB, job_of(phases, seed, noise), 2, job=SCRIPT_JOB, **options)


def claims(store):
    return [pair for pair in store.pairs() if pair.purpose is Purpose.CLAIM]


FASTER_STEPS = 320, seconds(0.1, 0.1 / 1.15)


@pytest.mark.parametrize(
    "phases",
    [
        [FASTER_STEPS, (90, seconds(0.1, 0.2))],
        [(100, FASTER_STEPS[1]), (300, seconds(0.1, 0.11))],
        [(100, FASTER_STEPS[1]), (1, seconds(1, 3))] * 3,
    ],
    ids=["a slower evaluation", "steps that lose later on", "slower checkpoints"],
)
def test_faster_first_steps_are_no_gain_where_the_job_is_no_faster(phases):
    assert {study(phases, seed, noise=0.03)[0].verdict for seed in range(20)} == {"no_gain"}


def test_a_clear_gain_takes_two_pairs_and_a_small_one_more():
    clear, small = (study([(300, seconds(0.1, 0.1 / gain))])[0] for gain in (1.3, 1.06))
    assert (clear.winner.pairs, clear.verdict, small.verdict) == (2, "faster", "faster") and small.winner.pairs > 2
    assert clear.winner.whole_job == pytest.approx(33 / (3 + 30 / 1.3), rel=0.03)


@pytest.mark.parametrize(("gain", "timeout", "pairs"), [(1.11, math.inf, 3), (1.11, 150, 2), (1.05, math.inf, 2)])
def test_only_a_gain_that_is_nearly_shown_takes_a_study_past_its_usual_length(gain, timeout, pairs):
    measurer = job_of([(300, seconds(0.1, 0.1 / gain))], noise=0.001)
    budget, claim = Budget(timeout, lambda: measurer.machine.now), Claim(KNOB.plan(KNOB.resolve({"KNOB": 1})))
    budget.keep_to(10)
    confirm(Experiment(SCRIPT_JOB, measurer, budget=budget), [claim], KNOB.baseline_plan, math.inf)
    assert (len(claim.pairs), is_gain(summary_of(claim))) == (pairs, pairs > 2)


def test_settings_that_measured_no_gain_get_no_pair():
    for seed in range(10):
        result, store = study([(300, seconds(0.1, 0.101))], seed, noise=0.005)
        assert (result.verdict, result.conclusive, claims(store)) == ("no_gain", True, [])


def test_a_job_that_outlasts_the_budget_is_stopped_at_one_step_and_the_claim_names_it():
    result, store = study([(100_000, seconds(0.1, 0.05))], timeout=300)
    (steps,) = {pair.measurement.sample.counting.stop.steps for pair in claims(store)}
    assert f"stopped after the first {steps:,} steps" in headline(result) and result.winner.whole_job is None


@pytest.mark.parametrize(
    ("length", "way", "gain"), [(None, "backend", 1.6), (600, "backend", 1.52), (20, "allocator", 1.087)]
)
def test_a_start_decides_only_where_the_job_length_says_so(length, way, gain):
    gains = {"plain": 1, "allocator": 1.1, "backend": 1.6}
    phases = [(300, lambda settings: 0.1 / gains[settings["WAY"]])]
    measurer = job_of(phases, noise=0.003, start=lambda settings: 23 if settings["WAY"] == "backend" else 3)
    result, _ = simulate(RIVALS, measurer, 3, job=replace(SCRIPT_JOB, job_length=length))
    assert result.plan.settings["WAY"] == way and result.speedup.estimate == pytest.approx(gain, rel=0.02)
    assert ("A start takes 20.0 s more, so the settings pay for work that takes over 5" in headline(result)) == (
        gain > 1.5
    )


def test_when_the_time_runs_out_the_best_settings_are_named_as_unconfirmed():
    result, _ = study([(300, seconds(0.1, 0.05))], timeout=22)
    assert not result.conclusive and findings(result)[0].startswith("Unconfirmed, the best settings so far are KNOB=1")

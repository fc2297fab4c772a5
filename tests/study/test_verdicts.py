"""Stalls, cold caches, crashes, busy hosts and lack of time: each gets the true answer, with its reason."""

import contextlib
import itertools
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.helpers import CPUS, METRIC, knob_study, lines_of, start, tune, tune_json, wait_until, write
from tests.simulation import JOB, Machine, SimulatedMeasurer, SimulatedSteps, simulate, space_of
from tuner._core.failures import Cause, Failed, Failure
from tuner._deploy.envfile import Deployment
from tuner._deploy.verify import Recorded, verify
from tuner._host.load import busy_seconds
from tuner._measure.interface import Measurement, Request, Sample
from tuner._measure.job import Job
from tuner._measure.local import LocalMeasurer
from tuner._measure.scenarios import scenario_of
from tuner._report.wording import findings, headline
from tuner._results.result import Interval, Limits
from tuner._space.plan import LaunchPlan
from tuner._study.confirm import confirm
from tuner._study.experiment import Experiment
from tuner._study.verdict import Claim, summary_of

TWO = space_of({"FAST": [0, 1]}, {"FAST": 0})
FAST = TWO.plan({"FAST": 1})


def gaining(gain, on_run=lambda number: 1, on_fast_run=lambda number: 1, **machine):
    """The two functions give a factor for the nth run of all, and for the nth with FAST."""
    runs, fast_runs = itertools.count(1), itertools.count(1)

    def cost(settings):
        return on_run(next(runs)) * (on_fast_run(next(fast_runs)) / gain if settings["FAST"] else 1)

    return SimulatedMeasurer(Machine(cost, **{"noise": 0} | machine))


def confirmed(measurer):
    claim = Claim(FAST)
    confirm(Experiment(JOB, measurer), [claim], TWO.baseline_plan, math.inf)
    return summary_of(claim)


def failing(at, cause):
    def factor(number):
        if number == at:
            raise Failed(cause, "it went wrong")
        return 1

    return factor


@pytest.mark.quick
@pytest.mark.parametrize("stalled", range(1, 24))
def test_no_single_stall_changes_the_answer(stalled):
    result, _ = simulate(TWO, gaining(1.3, lambda number: 3 if number == stalled else 1), 2)
    assert result.verdict == "faster" and result.speedup.estimate == pytest.approx(1.3)


@pytest.mark.quick
@pytest.mark.parametrize("every", [2, 3])
def test_stalls_that_the_settings_cause_count_against_them(every):
    result, _ = simulate(TWO, gaining(1.3, on_fast_run=lambda number: 1 if number % every else 3), 2)
    assert result.verdict == "no_gain"


@pytest.mark.quick
def test_a_cold_trial_is_compared_warm_and_its_first_run_is_stated():
    result, store = simulate(TWO, gaining(1.3, cold=2), 2)
    assert result.speedup.estimate == store.trials()[1].speedup == pytest.approx(1.3)
    assert any("first run with these settings took 2.0 times" in line for line in findings(result))


@pytest.mark.quick
def test_a_value_that_alone_starts_cold_is_not_condemned():
    seen = set()

    def cost(settings):
        is_cold = settings["A"] == 7 and not seen
        seen.update([7] * is_cold)
        return 2 if is_cold else 0.7 if settings["A"] == 7 else 1

    space = space_of({"A": range(10)}, {"A": 0})
    assert simulate(space, SimulatedMeasurer(Machine(cost, noise=0.01)), 10)[0].plan.settings == {"A": 7}


@pytest.mark.quick
@pytest.mark.parametrize("lost", range(2, 5))
def test_a_launch_that_is_lost_in_the_finals_is_tried_again(lost):
    assert simulate(TWO, gaining(2, on_fast_run=failing(lost, Cause.LOST)), 2)[0].verdict == "faster"


@pytest.mark.quick
@pytest.mark.parametrize("crash", [2, 3])
def test_a_crash_in_the_finals_is_the_reason_and_is_never_forgotten(crash):
    space, measurer = space_of({"FAST": [0, 1], "B": [0, 1]}, {"FAST": 0, "B": 0}), gaining(2)
    own, cost = failing(crash, Cause.CRASH), measurer.machine.cost
    runs = itertools.count(1)
    measurer.machine.cost = lambda s: cost(s) * (own(next(runs)) if s == {"FAST": 1, "B": 0} else 1)
    first, store = simulate(space, measurer, 3)
    second, _ = simulate(space, measurer, 4, store=store)
    for result in (first, second):
        assert result.plan.settings != {"FAST": 1, "B": 0} and result.crashed == ({"FAST": 1, "B": 0},)
    assert "it went wrong" in headline(first) + str(first.warnings)


def test_after_ctrl_c_the_best_so_far_can_be_confirmed():
    script = '[ $(wc -l < runs) != 12 ] || { echo > asleep; sleep 60; }; echo >> runs; echo "cost: $((10 - $1))"'
    study = knob_study(script, list(range(9)), in_place=True)
    write("runs", "")
    controller = start(*study)
    wait_until(lambda: lines_of("asleep"))
    controller.send_signal(signal.SIGINT)
    trials = re.search(r"repeat the command with --trials (\d)", controller.communicate()[1])[1]
    write("runs", "\n" * 13)
    result = tune_json("--trials", trials, *study)
    assert result["verdict"] == "faster" and sum(result["trials"].values()) == int(trials)


@pytest.mark.quick
@pytest.mark.parametrize("cause", [Cause.LOST, Cause.CRASH])
def test_a_confirmed_result_stands_when_a_longer_study_fails_to_confirm_unless_it_crashed(cause):
    space, measurer = space_of({"FAST": [0, 1], "B": range(9)}, {"FAST": 0, "B": 0}), gaining(2)
    first, store = simulate(space, measurer, 5)

    class Broken(SimulatedMeasurer):
        def run(self, plan, request):
            if request.fresh and plan.settings["FAST"]:
                raise Failed(cause, "it went wrong")
            return super().run(plan, request)

    second, _ = simulate(space, Broken(measurer.machine), 8, store=store)
    assert first.winner and sum(second.trials.values()) == 8
    if cause is Cause.LOST:
        assert second.winner == first.winner and any("stands, since" in each.text for each in second.warnings)
    else:
        assert first.plan.settings in second.crashed and second.plan.settings != first.plan.settings


@pytest.mark.quick
def test_a_confirmed_gain_is_kept_when_what_is_left_of_it_gains_too_little():
    space = space_of({"A": [0, 1], "B": [0, 1]}, {"A": 0, "B": 0})
    machine = Machine(lambda settings: 1 / 1.028 ** settings["A"] / 1.012 ** settings["B"], noise=0.0005)
    result, _ = simulate(space, SimulatedMeasurer(machine), 4)
    assert result.plan.settings == {"A": 1, "B": 1} and result.speedup.estimate == pytest.approx(1.04, abs=0.002)


@pytest.mark.quick
def test_a_winner_that_crashes_as_a_reference_is_out():
    space, best = space_of({"A": [0, 1], "B": [0, 1]}, {"A": 0, "B": 0}), {"A": 1, "B": 1}

    class Crashes(SimulatedMeasurer):
        def measure(self, request):
            if request.reference.settings == best:
                return Measurement(failure=Failure(Cause.CRASH, "it went wrong", in_reference=True))
            return super().measure(request)

    result, _ = simulate(space, Crashes(Machine(lambda each: 0.7 ** each["A"] * 0.9 ** each["B"], noise=0.002)), 4)
    assert result.plan.settings != best and result.crashed == (best,)


class Paired(SimulatedMeasurer):
    """As steps are measured: `ratio` gives the trial's time beside a reference that takes 1."""

    def __init__(self, ratio, **sample):
        super().__init__(Machine(lambda settings: 1, noise=0.002))
        self.ratio, self.sample, self.requests = ratio, sample, []

    def measure(self, request):
        self.requests.append(request)
        cost = self.ratio(request) if request.plan != request.reference else 1
        return Measurement(Sample(cost * self.machine.run({}), **self.sample), Sample(1))


STEPS = Job("steps", "python", "/", command=("script",))


@pytest.mark.quick
def test_a_crash_counts_though_the_trial_only_ran_again_for_being_slow():
    runs = itertools.count()

    def cost(settings):
        if settings["FAST"] and next(runs):
            raise Failed(Cause.CRASH, "it went wrong")
        return 3 if settings["FAST"] else 1

    _, store = simulate(TWO, SimulatedSteps(Machine(cost)), 2, job=STEPS)
    assert store.trials()[1].state == "failed"


@pytest.mark.quick
def test_verify_fails_a_small_gain_that_now_reads_as_none():
    ratios = itertools.cycle([0.93, 1.11])
    recorded = Recorded("faster", Interval(1.04, 1.02, 1.06), {}, Limits(), JOB, TWO.baseline_plan)
    outcome = verify(Experiment(JOB, Paired(lambda request: next(ratios))), Deployment(FAST), recorded)
    assert outcome.measured.speedup.estimate < 1 and outcome.measured.speedup.high > 1.02 and outcome.problem


@pytest.mark.quick
def test_a_lucky_resident_baseline_vetoes_nothing():
    result, _ = simulate(TWO, Paired(lambda request: 1 / 1.05 if request.fresh else 1.01), 2, job=STEPS)
    assert result.speedup.estimate == pytest.approx(1.05, abs=0.01)


@pytest.mark.quick
def test_the_claim_comes_from_long_turns_in_balanced_order():
    measurer = Paired(lambda request: 1 / (1.2 if request.whole else 1.3))
    assert simulate(TWO, measurer, 2, job=STEPS)[0].speedup.estimate == pytest.approx(1.2, abs=0.01)
    assert statistics.mean(request.reference_first for request in measurer.requests if request.whole) == 0.5


@pytest.mark.quick
@pytest.mark.parametrize(("late", "steps", "verdict"), [(0, 100, "faster"), (1, 100, "no_gain"), (0, 20, "no_gain")])
def test_a_p99_limit_needs_a_binomial_bound(late, steps, verdict):
    measurer = Paired(lambda request: 0.5, p99=0.9, lateness=(late, steps))
    result, _ = simulate(TWO, measurer, 2, job=STEPS, limits=Limits(p99=1))
    assert result.verdict == verdict and (result.winner or "steps over 1000 ms" in result.reason)


@pytest.mark.quick
@pytest.mark.parametrize("timeout", [4, 6, 8])
def test_too_little_time_is_inconclusive_and_the_time_that_it_asks_for_is_enough(timeout):
    class Stopped(SimulatedMeasurer):
        def run(self, plan, request):
            if self.machine.now >= self.deadline:
                raise Failed(Cause.TIMEOUT, "it was not done")
            return super().run(plan, request)

    measurer = Stopped(gaining(1.3).machine)
    measurer.deadline = timeout
    result, store = simulate(TWO, measurer, 2, timeout=timeout)
    assert not result.conclusive and headline(result).startswith(f"Inconclusive. After {measurer.machine.now:.0f} s")
    assert measurer.machine.now >= timeout / 2
    measurer.deadline = measurer.machine.now + int(result.reason.rpartition("--timeout ")[2].rstrip("s."))
    assert simulate(TWO, measurer, 2, timeout=measurer.deadline, store=store)[0].verdict == "faster"


@pytest.mark.quick
def test_too_much_noise_is_inconclusive_and_little_is_not():
    noisy = [simulate(TWO, gaining(1.02, noise=0.25, seed=seed), 2)[0] for seed in range(30)]
    confirmed = [result for result in noisy if result.candidate_speedup]
    assert sum("The runs differ too much" in result.reason for result in confirmed) >= 0.6 * len(confirmed) > 0
    quiet, _ = simulate(TWO, gaining(1, noise=0.01), 2)
    assert (quiet.verdict, quiet.conclusive) == ("no_gain", True)


@pytest.mark.quick
def test_a_confirmation_that_has_ruled_a_gain_out_adds_no_pairs():
    assert confirmed(gaining(0.9, noise=0.002)).pairs == 2


@pytest.mark.quick
def test_verify_passes_an_unchanged_gain_and_fails_a_fallen_one():
    def problem(then, now, seed):
        speedup = confirmed(gaining(then, noise=0.03, seed=-seed)).speedup
        recorded = Recorded("faster", speedup, {}, Limits(), JOB, TWO.baseline_plan)
        return verify(Experiment(JOB, gaining(now, noise=0.03, seed=seed + 999)), Deployment(FAST), recorded).problem

    assert sum(bool(problem(1.05, 1.05, seed)) for seed in range(100)) <= 4
    assert all(problem(2, 1.05, seed) for seed in range(20))


@pytest.mark.quick
def test_a_confirmations_interval_holds_the_truth_though_it_stops_when_the_answer_is_clear():
    def holds(seed):
        measurer = gaining(1.1, noise=0.03, drift=0.1, stalls=0.05, seed=seed)
        speedup = confirmed(measurer).speedup
        return speedup.low <= 1.1 <= speedup.high

    assert 0.95 <= sum(map(holds, range(1000))) / 1000 < 0.985


def test_a_baseline_over_the_limit_gives_way_to_settings_that_are_no_faster():
    script = "[ $1 = 2 ] || dd if=/dev/zero of=/dev/null bs=60M count=1 2>/dev/null; echo cost: 1"
    result = tune_json("--max-memory", "30M", *knob_study(script, [1, 2]))
    assert (result["verdict"], result["settings"]) == ("no_gain", {"knob": 2})
    assert "over the limit of 30 MB" in result["reason"] and "over the limit" in Path(result["env_file"]).read_text()


def test_a_short_burst_over_several_processes_breaks_the_memory_limit():
    burst = f"{sys.executable} -S -c 'import time; held = bytes([1]) * (50 << 20); time.sleep(0.1)'"
    script = f"[ $1 = 1 ] || {{ sleep 2.6; for _ in 1 2 3 4; do {burst} & done; wait; }}; echo cost: $((3 - $1))"
    result = tune_json("--max-memory", "100M", *knob_study(script, [1, 2]))
    assert result["verdict"] == "no_gain" and "over the limit of 100 MB" in result["reason"]


def test_a_metric_that_moves_to_another_line_fails_the_trial():
    script = "echo load cost: 1; [ $1 = 1 ] && echo train cost: 5 || echo train is stuck"
    result = tune_json(*knob_study(script, [1, 2]))
    assert (result["trials"]["failed"], result["conclusive"]) == (1, False)
    assert "its 'load' line, and not the 'train' line" in result["warnings"][0]


@pytest.mark.parametrize("is_busy", [False, True])
def test_other_programs_on_the_cpus_are_told_from_the_trials_own_work(is_busy):
    study = knob_study("timeout 0.2 sh -c 'while :; do :; done'; echo cost: $((3 - $1))", [1, 2])
    before = sum(map(busy_seconds().get, CPUS))
    time.sleep(1)
    if not is_busy and sum(map(busy_seconds().get, CPUS)) - before > 0.15:
        pytest.skip("other programs are running on this host")
    with contextlib.ExitStack() as stack:
        for _ in CPUS * is_busy:
            stack.callback(stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"])).kill)
        result = tune_json(*study)
    assert result["verdict"] == "faster" and result["host_busy"] == is_busy
    for text in (result["reason"], Path(result["env_file"]).read_text(), tune("export", "--format", "sh").stdout):
        assert ("host was busy" in text) == is_busy


def test_a_stored_result_is_marked_and_an_edited_module_is_noticed():
    write("bench.py", "import sys; print('cost:', 10 - int(sys.argv[1]))")
    study = ["--set", "knob=1,2", *METRIC, "--", sys.executable, "-S", "-m", "bench", "{knob}"]
    assert "stored" not in tune(*study).stdout
    assert "This is the stored result of 20" in tune(*study).stdout
    write("bench.py", "print('cost: 1')")
    assert "contents of bench.py" in tune(*study, code=2).stderr


def test_an_edit_is_noticed_in_the_first_of_two_scripts_with_one_name():
    study = ["--trials", 1, *METRIC, "--", "sh", write("a/job.sh", "echo cost: 1"), write("b/job.sh", "")]
    tune(*study)
    write("a/job.sh", "echo cost: 2")
    assert "a/job.sh" in tune(*study, code=2).stderr


def test_a_resumed_command_is_judged_by_the_baseline_whatever_runs_first():
    job = Job("wall", sys.executable, os.getcwd(), command=("sleep", "{seconds}"))
    baseline, winner, simpler = (LaunchPlan(placeholders={"seconds": each}) for each in ("0.1", "0.5", "0.01"))
    with contextlib.closing(LocalMeasurer(job, scenario_of(job).survey())) as measurer:
        assert measurer.measure(Request(simpler, winner, baseline=baseline)).failure is None


def test_on_one_cpu_a_thread_count_is_not_searched():
    shown = tune_json("--dry-run", "--", "true", prefix=["taskset", "-c", str(min(os.sched_getaffinity(0)))])
    assert any(out["name"] == "threads_per_instance" for out in shown["left_out"])

"""A gain that is worked out from steps is held against whole runs. All simulated."""

from dataclasses import replace

import optuna
import pytest

from tests.simulation import EVERYTHING, JOB, Machine, SimulatedMeasurer, machine, simulate, space_of
from tuner._core.failures import Cause, Failure
from tuner._measure.interface import Counting, Length, Measurement, Purpose, Sample
from tuner._report.wording import headline
from tuner._space.narrow import narrow
from tuner._space.setting import Context
from tuner._space.spec import Entry, SpaceSpec
from tuner._storage.store import Store

pytestmark = pytest.mark.quick
COUNTING = Counting("one call", True, None, Length(20, 12, 60), 0, 4.0, step_speedup=2.4, job_range=(0.9, 1.05))


class WorksOut(SimulatedMeasurer):
    """Each whole run is the next of `whole_runs`: a gain, a measurement, or an exception to raise."""

    def __init__(self, whole_runs, counting=COUNTING, cost=lambda settings: 1 / settings["A"]):
        super().__init__(Machine(cost, noise=0.005))
        self.whole_runs, self.counting = list(whole_runs), counting

    def measure(self, request):
        if request.purpose is Purpose.CHECK:
            whole = self.whole_runs.pop(0)
            if isinstance(whole, BaseException):
                raise whole
            return whole if isinstance(whole, Measurement) else Measurement(Sample(1), Sample(whole))
        measurement = super().measure(request)
        return replace(measurement, sample=replace(measurement.sample, counting=self.counting_of(request.plan)))

    def counting_of(self, plan):
        return self.counting


def study(*whole_runs, counting=COUNTING, gain=1.3, store=None):
    """It must ask for exactly these whole runs."""
    measurer = WorksOut(whole_runs, counting)
    result = simulate(space_of({"A": [1, gain]}, {"A": 1}), measurer, 2, store=store)[0]
    assert not measurer.whole_runs
    return result


def test_one_pair_is_enough_if_it_bears_the_estimate_out():
    assert study(1.27).speedup.estimate == pytest.approx(1.3, abs=0.01)


def test_an_estimate_that_whole_runs_do_not_bear_out_yields_to_them():
    result = study(1.12, 1.16, 1.14)
    assert result.speedup.estimate == pytest.approx(1.14) and result.speedup.low < 1.1 < result.speedup.high < 1.25
    assert "From start to exit it measured 1.12x, 1.16x, 1.14x." in headline(result)


def test_one_lucky_pair_does_not_carry_a_job_that_gains_nothing():
    result = study(1.10, 0.97, 0.96, gain=1.16)
    assert result.verdict == "no_gain" and "whole job may gain nothing" in result.reason


def test_nothing_is_exported_if_the_whole_runs_lose_or_crash():
    assert study(0.98, 0.95).verdict == "no_gain"
    result = study(Measurement(failure=Failure(Cause.CRASH, "it exited with 1")))
    assert not result.winner and "failed in a whole run" in result.reason


def test_a_timeout_that_ends_the_whole_runs_while_the_gain_is_open_is_inconclusive():
    class UsesUpTheTime(WorksOut):
        def measure(self, request):
            if request.purpose is Purpose.CHECK:
                self.machine.now += request.time_limit - 1
            return super().measure(request)

    result = simulate(space_of({"A": [1, 1.3]}, {"A": 1}), UsesUpTheTime([1.05]), 2, timeout=10_000)[0]
    assert not result.conclusive and "--timeout ran out" in result.reason


def test_of_settings_that_prepare_nothing_only_a_large_gain_is_checked():
    counting = replace(COUNTING, preparation=0.0, job_range=(0.98, 1.02))
    assert study(counting=counting, gain=1.1).speedup.estimate == pytest.approx(1.1, abs=0.01)
    assert study(1.1, 1.1, 1.1, counting=counting).speedup.estimate == pytest.approx(1.1)


def test_a_stall_in_a_whole_run_neither_raises_the_claim_nor_ends_it():
    assert study(3).speedup.estimate == pytest.approx(1.3, abs=0.01)
    assert study(0.4, 1.3, 1.3).speedup.estimate == pytest.approx(1.3, abs=0.01)


def test_the_run_that_found_a_long_jobs_end_holds_its_estimate():
    counting = replace(COUNTING, length=Length(200, 190, 60), followed_speedup=2.0)
    result = study(counting=counting, gain=3)
    # The baseline never ran to its end, so nothing was measured from start to exit.
    assert result.speedup.estimate == pytest.approx(2) and "start to exit" not in headline(result)


def test_the_memory_of_the_whole_run_counts():
    assert study(Measurement(Sample(1, memory=1 << 40), Sample(1.3))).winner.sample.memory == 1 << 40


def test_a_resumed_study_keeps_the_whole_runs_that_it_made():
    store = Store(optuna.storages.InMemoryStorage(), "simulated", None)
    with pytest.raises(KeyboardInterrupt):
        study(1.12, KeyboardInterrupt(), store=store)
    assert study(1.16, 1.14, store=store).winner.sample.counting.whole_speedups == pytest.approx((1.12, 1.16, 1.14))


class PreparesTheModel(WorksOut):
    def counting_of(self, plan):
        return COUNTING if plan.changes_model else replace(COUNTING, preparation=0.0, job_range=(0.99, 1.01))


def study_of_a_backend(whole_runs, plain_gain):
    entries = {"A": Entry("env", (1, plain_gain)), "TUNE_BACKEND": Entry("env", ("eager", "packed"))}
    spec = SpaceSpec(entries, {"A": 1, "TUNE_BACKEND": "eager"})
    space = narrow(spec, Context(machine([[128]]), EVERYTHING, JOB.command), {})
    measurer = PreparesTheModel(whole_runs, cost=lambda s: 1 / s["A"] / (1.3 if s["TUNE_BACKEND"] == "packed" else 1))
    return simulate(space, measurer, 4)[0]


def test_where_a_changed_model_answers_wrongly_in_a_whole_run_the_other_settings_are_confirmed():
    result = study_of_a_backend([Measurement(failure=Failure(Cause.ACCURACY, "its gradients were lost"))], 1.1)
    assert (result.verdict, result.plan.settings["A"], result.plan.settings["TUNE_BACKEND"]) == ("faster", 1.1, "eager")
    assert any("its gradients were lost" in str(each) for each in result.warnings)


@pytest.mark.parametrize(("plain_gain", "settings"), [(1.1, {"A": 1.1, "TUNE_BACKEND": "eager"}), (1.001, None)])
def test_where_a_changed_model_does_not_repay_its_start_the_other_settings_are_confirmed(plain_gain, settings):
    result = study_of_a_backend([0.95, 0.96], plain_gain)
    if settings is None:
        assert result.verdict == "no_gain" and "whole job may gain nothing" in result.reason
        return
    assert settings.items() <= result.plan.settings.items() and result.speedup.estimate == pytest.approx(1.1, abs=0.01)
    assert any("packed was ahead" in str(each) and "0.95x, 0.96x" in str(each) for each in result.warnings)

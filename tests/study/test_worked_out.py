"""A gain that is worked out from steps is held against a pair of whole runs. All simulated."""

from dataclasses import replace

import pytest

from tests.simulation import Machine, SimulatedMeasurer, simulate, space_of
from tuner._core.failures import Cause, Failure
from tuner._measure.interface import Counting, Length, Measurement, Sample
from tuner._report.wording import headline

pytestmark = pytest.mark.quick
COUNTING = Counting("one call", True, None, Length(20, 12, 60), 0, 4.0, step_speedup=2.4, job_range=(0.9, 1.05))


class WorksOut(SimulatedMeasurer):
    def __init__(self, whole_run, counting=COUNTING):
        super().__init__(Machine(lambda settings: 1 / settings["A"], noise=0.005))
        self.whole_run, self.counting = whole_run, counting

    def measure(self, request):
        if request.to_the_end:
            return self.whole_run.pop(0) if isinstance(self.whole_run, list) else self.whole_run
        measurement = super().measure(request)
        return replace(measurement, sample=replace(measurement.sample, counting=self.counting))


def study(*arguments, gain=1.3):
    return simulate(space_of({"A": [1, gain]}, {"A": 1}), WorksOut(*arguments), 2)[0]


def test_the_interval_holds_what_the_whole_runs_gave():
    result = study(Measurement(Sample(1), Sample(1.1)))
    assert result.speedup.low < 1.1 and result.speedup.estimate == pytest.approx(1.155)
    assert "One pair of whole runs gave 1.10x" in headline(result)


def test_nothing_is_exported_if_the_whole_run_gains_nothing_or_crashes():
    result = study(Measurement(Sample(1), Sample(0.98)))
    assert result.verdict == "no_gain" and "whole job may gain nothing" in result.reason
    result = study(Measurement(failure=Failure(Cause.CRASH, "it exited with 1")))
    assert not result.winner and "failed in a whole run" in result.reason


def test_of_settings_that_prepare_nothing_only_a_large_gain_is_checked():
    counting = replace(COUNTING, preparation=0.0, job_range=(0.98, 1.02))
    assert study(None, counting, gain=1.1).speedup.estimate == pytest.approx(1.1, abs=0.01)
    assert study(Measurement(Sample(1), Sample(1.05)), counting).speedup.low < 1.05


def test_a_stall_in_a_whole_run_neither_raises_the_claim_nor_ends_it():
    assert study(Measurement(Sample(1), Sample(3))).speedup.estimate == pytest.approx(1.3, abs=0.01)
    stalled_once = [Measurement(Sample(3), Sample(1.3)), Measurement(Sample(1), Sample(1.3))]
    assert study(stalled_once).speedup.estimate == pytest.approx(1.3, abs=0.01)


def test_the_memory_of_the_whole_run_counts():
    assert study(Measurement(Sample(1, memory=1 << 40), Sample(1.3))).winner.sample.memory == 1 << 40

"""Turning output and step times into numbers."""

from dataclasses import replace

import pytest

from tuner._core.failures import Failed
from tuner._measure.interface import Request
from tuner._measure.pairing.stopping_rule import Rounds
from tuner._measure.process.output import Output
from tuner._measure.steps.pauses import without_pauses
from tuner._measure.steps.turns import Turns
from tuner._measure.whole_runs.metric import read_metric
from tuner._space.plan import LaunchPlan
from tuner._worker.protocol import Lap

pytestmark = pytest.mark.quick
PAIR = Request(LaunchPlan(), LaunchPlan())


def read(printed, pattern=r"cost: (.+)", mark=None):
    output = Output(pattern)
    output.feed(printed.encode())
    return read_metric(output.last_match(), mark)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("12.5", 12.5),
        ("1,234.5", 1234.5),
        ("1.234,5", 1234.5),
        ("12,5", 12.5),
        ("0,125", 0.125),
        ("1,234,567", 1234567),
        ("1 234", 1234),
        ("1_000", 1000),
        ("1.2e-05", 1.2e-5),
        (".5", 0.5),
        ("12.5.", 12.5),
        ("\x1b[1m7\x1b[0m\r", 7),
    ],
)
def test_numbers_as_people_print_them(text, value):
    assert read(f"cost: 99\ncost: {text}\n") == value


@pytest.mark.parametrize("text", ["1,234", "nan", "inf", "1.2k", "0", "-3", "1.2.3", "12:30"])
def test_other_text_is_refused_and_quoted(text):
    with pytest.raises(Failed, match=f"'{text}'"):
        read(f"cost: {text}")


def test_the_decimal_mark_settles_an_ambiguous_number():
    assert (read("cost: 1,234", mark="point"), read("cost: 1,234", mark="comma")) == (1234, 1.234)


@pytest.mark.parametrize(
    ("printed", "pattern"),
    [
        ("t=1,234.5", r"t=([\d.]+)"),
        ("t=1.2e-05", r"t=([\d.]+)"),
        ("12.75 s", r"(\d+) s"),
        ("time: 12.34s", r"time.*([\d.]+)s"),
        ("1m3.2s", r"([\d.]+)s"),
    ],
)
def test_a_pattern_that_cuts_a_number_is_refused(printed, pattern):
    with pytest.raises(Failed, match="only part of"):
        read(printed, pattern)


def test_a_comma_that_the_pattern_spells_out_is_a_delimiter():
    assert read("8,250", r"\d+,(\d+)") == 250


def test_a_flood_is_bounded_and_the_metric_before_it_is_kept():
    output = Output(r"cost: (\S+)")
    output.feed(b"cost: 4")
    output.feed(b"2\n")
    for _ in range(20):
        output.feed(b"\xff\x00" * 300_000)
    assert output.last_match().text == "42"
    assert len(output.text()) < 70_000


def test_only_the_time_in_which_all_instances_ran_counts():
    def report(start):
        return [Lap(start, start + 1, 10, 10, 0.1, 0)]

    turns = Turns()
    assert turns.add([report(0), report(0), report(0), report(0.5)], lockstep=False)
    assert (turns.seconds, turns.samples) == ([0.5], [20])
    assert not turns.add([report(0), report(2)], lockstep=False)


def test_pauses_are_taken_out_of_a_turn():
    laps = [Lap(10, 14, 1, 4, 4, 0), Lap(14, 20, 1, 4, 6, 0)]
    assert without_pauses(laps, [10, 11, 13, 15, 19]) == [Lap(10, 12, 1, 4, 2, 0), Lap(12, 14, 1, 4, 2, 0)]


def test_only_finely_sliced_rounds_decide_early():
    assert Rounds([0.5], 3).clearly_above(1.1) and not Rounds([0.5], 3, finely_sliced=False).clearly_above(1.1)
    assert Rounds([0.01, 0.02], 6).are_enough(PAIR)
    assert not Rounds([0.01, 0.02], 6, finely_sliced=False).are_enough(PAIR)
    assert not Rounds([0.01, 0.1], 6).are_enough(PAIR) and not Rounds([0.15], 3).clearly_above(1.1)


def test_only_a_trial_of_the_search_that_cannot_lead_makes_do_with_few_rounds():
    level, ahead, trial = Rounds([0.03, -0.01], 1), Rounds([-0.03, -0.07], 1), replace(PAIR, cutoff=1.06)
    assert level.are_enough(trial) and not level.are_enough(PAIR) and not ahead.are_enough(trial)
    assert [Rounds([0.03, -0.01] * n, 1, finely_sliced=False).are_enough(trial) for n in (1, 2)] == [False, True]

"""The search for a server's rate, on simulated queues whose answer is known; and the comparison of replies."""

import json
import math
import random
from dataclasses import replace
from itertools import islice

import pytest

from tests.simulation import Machine, SimulatedMeasurer, simulate, space_of
from tuner._measure.interface import LoadPoint
from tuner._measure.job import Job
from tuner._measure.lateness import shows_p99
from tuner._measure.servers.client import Reply, Window
from tuner._measure.servers.rate import RateSearch
from tuner._measure.servers.replies import ExpectedReplies
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.base.tolerance import Tolerance

pytestmark = pytest.mark.quick


class Queue:
    """One worker, with service times of mean 10 ms that are exponential: M/M/1."""

    instances = 1

    def __init__(self, seed, failing=0.0):
        self.random, self.failing = random.Random(seed), failing

    def reply(self, latency):
        return Reply(0, latency, 0, 500 if self.random.random() < self.failing else 200)

    def in_turn(self, bodies, callers):
        times = [self.random.expovariate(100) for _ in islice(bodies, 2000)]
        return Window([self.reply(each * callers) for each in times], sum(times), 0)

    def open_loop(self, due, timeout, late_after):
        free, replies = 0, []
        for moment in due:
            free = max(free, moment) + self.random.expovariate(100)
            replies.append(self.reply(free - moment))
        return Window(replies, free, 0)


def held(queue, limit, seed):
    search = RateSearch(queue, limit, seed)
    for _ in range(4):
        search.step()
    return search.rate and (point := search.hold(search.rate)) and point.rate


@pytest.mark.parametrize("limit", [0.2, None])
def test_the_rate_is_close_to_what_queueing_theory_gives(limit):
    theory = 100 - math.log(100) / limit if limit else 100
    rates = sorted(held(Queue(seed), limit, seed) or 0 for seed in range(21))
    assert rates[10] == pytest.approx(theory, rel=0.1) and 0.9 * rates[-2] < theory


def test_under_a_tight_limit_the_rate_lies_between_what_the_bound_can_show_and_the_true_one():
    """A thousand requests show a p99 only if about 0.4% of them are late."""
    rates = sorted(held(Queue(seed), 0.1, seed) or 0 for seed in range(21))
    assert 100 - math.log(250) / 0.1 < rates[10] < 100 - math.log(100) / 0.1


def test_settings_that_hold_no_rate_in_a_long_run_are_not_recommended():
    class FailsToHold(SimulatedMeasurer):
        def measure(self, request):
            measurement = super().measure(request)
            rate = 0.0 if request.holds and request.plan.settings["A"] else 1 / measurement.sample.cost
            return replace(
                measurement,
                sample=replace(measurement.sample, throughput=rate, curve=[LoadPoint(rate, 1, 1, 0, 999, 0, 0)]),
            )

    measurer = FailsToHold(Machine(lambda settings: 0.5 if settings["A"] else 1))
    job = Job("serve", "python", "/", command=("simulated",), serve="http://127.0.0.1:{port}/")
    result, _ = simulate(space_of({"A": [0, 1]}, {"A": 0}), measurer, 2, job=job)
    assert result.winner is None and "held no rate" in result.reason


def test_errors_count_as_late():
    assert not held(Queue(0, failing=0.03), 0.2, 0)


def test_a_limit_below_the_service_time_is_met_at_no_rate():
    assert RateSearch(Queue(0), 0.002, 0).rate == 0


@pytest.mark.parametrize(("late", "least"), [(0, 299), (1, 473), (3, 773)])
def test_the_binomial_bound(late, least):
    assert shows_p99(late, least) and not shows_p99(late, least - 1)


def replies(answer):
    return [Reply(body, 0, 0, 200, json.dumps(answer(body)).encode()) for body in range(8)]


def right(body):
    return {"label": "ab"[body % 2], "vector": [100 + body / 8, 0.5], "id": random.random()}


@pytest.fixture
def expected():
    expected = ExpectedReplies()
    expected.learn(replies(right) + replies(right))
    return expected


def test_rounding_and_fields_that_always_differ_pass(expected):
    nearly = replies(lambda body: right(body) | {"vector": [100.001 + body / 8, 0.5]})
    assert expected.error_of(nearly, Tolerance(1e-3, is_lossy=True)) == pytest.approx(
        1e-5, rel=0.1
    ) and expected.varying == {"id"}


@pytest.mark.parametrize(
    "fault",
    [
        {"label": "a"},
        {"vector": [100.4, 0.5]},
        {"vector": [120.0, 0.5]},
        {"vector": []},
        {"vector": [math.nan, 0.5]},
        {"new": 1},
    ],
)
def test_a_wrong_reply_is_refused(expected, fault):
    with pytest.raises(WrongAnswer):
        expected.error_of(replies(lambda body: right(body) | fault), Tolerance(0.05, is_lossy=True))

"""One launch of a server in the loop. A pause would become latency, so a turn is a whole window of load."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tuner._core.failures import Cause
from tuner._measure.int8_models import allowed_error
from tuner._measure.interface import LoadPoint, Request, Sample
from tuner._measure.job import Job
from tuner._measure.pairing.runner import Runner
from tuner._measure.servers.rate import LEAST_SHARE, RateSearch
from tuner._measure.servers.replies import ExpectedReplies
from tuner._measure.servers.server import Server
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.base.tolerance import Tolerance, is_lossy, lowers_math_mode

# Seconds to start and warm up without --trial-timeout, and where the model is compiled or converted first.
_START_SECONDS = 300.0
_COMPILE_SECONDS = 1800.0
# The fewest and the most windows for each side: in the search, and on fresh processes.
_WINDOWS = {False: (1, 3), True: (2, 4)}
_CURVE_SHARES = (0.5, 0.8, 1.2)


class ServerRunner(Runner):
    def __init__(self, server: Server, job: Job, request: Request, expected: ExpectedReplies, seed: int) -> None:
        self.server, self._request, self._expected, self._seed = server, request, expected, seed
        self._tolerance, self._start_seconds, self._limit = job.tolerance, job.trial_timeout, _limit_of(request)
        self.evidence = Sample(1.0)
        self.search: RateSearch | None = None
        self.held: LoadPoint | None = None
        self.windows, self.was_kept, self._has_drifted = 0, False, False

    @property
    def cost(self) -> float:
        """Where no rate meets the limit, a gain over the lowest one looked for is a lower bound."""
        assert self.search is not None
        return 1 / max(self.search.rate, LEAST_SHARE * self.search.capacity, 1e-9)

    @property
    def can_be_kept(self) -> bool:
        return self.is_settled and self.server.launch.is_open

    @property
    def is_settled(self) -> bool:
        """Whether its rate needs no more windows."""
        search, (fewest, most) = self.search, _WINDOWS[self._request.fresh]
        if search is None:
            return False
        is_known = self.windows >= most or (self.windows >= fewest and search.is_settled)
        return is_known or search.is_hopeless or bool(self._request.holds)

    def renew(self, requests: Sequence[Request]) -> None:
        self.server.deadline, self.was_kept, self._has_drifted = _limit_of(requests[0]), True, True

    def start(self) -> None:
        """Waits for it, and warms it up."""
        server, backend = self.server, self.server.plan.backend
        seconds = self._start_seconds or (_COMPILE_SECONDS if backend.compiles or backend.captures else _START_SECONDS)
        server.deadline = min(self._limit, time.monotonic() + seconds)
        server.await_answer()
        server.warm_up()
        server.deadline = self._limit

    def warm(self) -> None:
        server = self.server
        with self._awake():
            self.start()
            proof, applied, warnings = server.prove()
            self.evidence = Sample(
                1.0,
                applied=applied,
                warnings=warnings,
                fast_path=proof.fast_path if proof else None,
                survey=proof.survey if proof else None,
                # A reply with other text is a wrong one.
                same_text=True if proof and proof.work.generation else None,
            )
            self._expected.learn_if_taught_by(server.plan, server.replies)
            self._compare()
            # The guard's own reference would run in the lowered mode too.
            if lowers_math_mode(server.plan.env) and self.evidence.error is None:
                detail = "oneDNN's lower precision cannot be checked, since no field of its replies can be compared"
                raise server.launch.failed(Cause.ACCURACY, detail)

    def turn(self, pace: None) -> Iterator[None]:
        with self._awake():
            if self.search is None:
                self.search = RateSearch(self.server, self._request.late_after, self._seed)
                if self._request.holds:
                    self._hold(self.search, self._request.holds)
            elif self._has_drifted:
                self.search.follow_drift()
                self._has_drifted = False
            elif not self.is_settled:
                self.search.step()
                self.windows += 1
        yield

    def prove(self, request: Request) -> None:
        self._compare()

    def close(self) -> None:
        self.server.close()

    @contextlib.contextmanager
    def _awake(self) -> Iterator[None]:
        self.server.wake()
        yield
        self.server.rest()

    def _hold(self, search: RateSearch, rate: float) -> None:
        if held := search.hold(rate):
            self.held = held
            for share in _CURVE_SHARES:
                search.sample_at(share * held.rate)

    def _compare(self) -> None:
        server, plan = self.server, self.server.plan
        allowed = allowed_error(self._tolerance, self.evidence.fast_path)
        tolerance = Tolerance(allowed, self._expected.are_rough or is_lossy(plan.env | plan.placeholders))
        replies, server.replies = server.replies, []
        try:
            error = self._expected.error_of(replies, tolerance)
        except WrongAnswer as wrong:
            raise server.launch.failed(Cause.ACCURACY, str(wrong)) from None
        if error is not None:
            self.evidence = replace(self.evidence, error=max(error, self.evidence.error or 0))


def _limit_of(request: Request) -> float:
    return time.monotonic() + (math.inf if request.time_limit is None else request.time_limit)

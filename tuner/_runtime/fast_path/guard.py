"""The one guard. It decides at each call of a module whether an engine makes it, or the module's own code.

Each form of call begins on the original, is prepared by one thread while the others go on, and is then fast until a
refusal, a failure or the audit switches it off. A model that changed itself in the refused call, as one does that
fills a cache, gets a second try.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from typing import Any, Callable

from torch.nn import Module

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support import forks
from tuner._runtime.backends.support.calls import Call, tensors_in
from tuner._runtime.backends.support.conversions import Converting, has_clients
from tuner._runtime.backends.support.process import PREPARING
from tuner._runtime.backends.support.signals import is_from_signal_handler
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.fast_path.audit import Slower
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.engine import Audited, Declined, Engine, Unprepared
from tuner._runtime.fast_path.models import state_of_attributes
from tuner._runtime.fast_path.reasons import reason_for
from tuner._runtime.fast_path.stand_in import ATTRIBUTE, StandIn

# A call that fails both ways is bad input. After this many in a row, nothing more is prepared.
_MOST_FAILED_PREPARATIONS = 4
_MOST_REFUSED_FORMS = 4


class Guard(StandIn):
    def __init__(
        self, host: Module, context: Context, engines: Sequence[Engine[Any]], name: str, *, is_quiet: bool = False
    ) -> None:
        """The first engine that takes a call gets it. A quiet guard prints no reason but a wrong answer."""
        self._engines, self._is_quiet = list(engines), is_quiet
        self._refused: dict[Engine[Any], set[Hashable]] = {}
        self._failed_preparations, self._forks = 0, forks.count
        self._conversion: Converting | None = None
        # The forms that have had their second try, and the refusal that `prepare` met for a call still to come.
        self._retried: set[Hashable] = set()
        self._foreseen: dict[Hashable, Refusal] = {}
        # How often it has changed its way: by trying again, or by giving a form up.
        self.turns = 0
        # Last, since other threads may call it from then on.
        super().__init__(host, context, name)

    def serve(self, call: Call) -> Any:
        if (taken := self._taken(call)) is None:
            return self._original(call)
        if self._foreseen and (refusal := self._foreseen.pop(taken[0].form_of(taken[1]), None)):
            return self._after(refusal, call, taken)
        began = time.perf_counter()
        outputs, problem = _attempt(self._run, *taken)
        if problem is None:
            return outputs
        if isinstance(problem, Audited):
            return self._audited(problem, call, taken, time.perf_counter() - began)
        if isinstance(problem, Declined):
            self._report(problem)
            return self._original(call)
        return self._after(problem, call, taken)

    def prepare(self, call: Call) -> None:
        """Makes ready for this call, without making it."""
        if taken := self._taken(call):
            _, problem = _attempt(self._prepare, *taken, True)
            if isinstance(problem, Declined):
                self._report(problem)
            elif isinstance(problem, Refusal) and not _is_final(problem):
                self._foreseen[taken[0].form_of(taken[1])] = problem
            elif problem:
                self._leave(problem, *taken)

    @property
    def _is_waiting(self) -> bool:
        """For a conversion, or for its second try."""
        return bool(self._conversion and not self._conversion.is_done()) or bool(self._retried and not self._refused)

    def _taken(self, call: Call) -> tuple[Engine[Any], Any] | None:
        """The engine for the call and its work, unless the original must make it."""
        if not self._engines or self._must_step_aside():
            return None
        if self._forks != forks.count:
            self._after_fork()
        for engine in self._engines:
            work, problem = _attempt(engine.take, call)
            if problem:
                self._report(problem)
                return None
            if work is not None:
                is_refused = engine in self._refused and engine.form_of(work) in self._refused[engine]
                return None if is_refused else (engine, work)
        return None

    def _run(self, engine: Engine[Any], work: Any) -> Any:
        try:
            return engine.run(work)
        except Unprepared:
            pass
        self._prepare(engine, work)
        try:
            return engine.run(work)
        # Another thread has changed the model in the meantime.
        except Unprepared:
            raise Declined from None

    def _prepare(self, engine: Engine[Any], work: Any, waits: bool = False) -> None:
        """A conversion takes long and needs no lock. A server's calls go on with the original meanwhile."""
        if self._failed_preparations >= _MOST_FAILED_PREPARATIONS:
            raise Declined("its calls kept raising while it was prepared")
        if self._conversion and not self._conversion.is_done():
            raise Declined
        if engine.is_fallback and not self._context.can_afford_fallback:
            raise Declined
        while conversion := self._try_preparing(engine, work):
            self._conversion = conversion
            if not (waits or self._context.waits_for_conversions) and has_clients():
                conversion.go_on_alone()
                raise Declined
            with self._context.preparing(is_fallback=engine.is_fallback):
                conversion.wait()

    def _try_preparing(self, engine: Engine[Any], work: Any) -> Converting | None:
        # While one thread prepares, the others go on with the original.
        if not PREPARING.acquire(blocking=False):
            raise Declined
        try:
            with self._context.preparing(is_fallback=engine.is_fallback):
                engine.prepare(work)
        except Converting as conversion:
            return conversion.with_traceback(None)
        except Declined:
            raise
        except Exception:
            self._failed_preparations += 1
            raise
        finally:
            PREPARING.release()
        self._failed_preparations = 0
        return None

    def _audited(self, audit: Audited, call: Call, taken: tuple[Engine[Any], Any], fast_seconds: float) -> Any:
        given, began = tensors_in(call), time.perf_counter()
        outputs = self._original(call)
        seconds, old = time.perf_counter() - began, set(map(id, given))
        new = {id(tensor): tensor for tensor in tensors_in(outputs) if id(tensor) not in old}
        _, problem = _attempt(audit.finish, list(new.values()), fast_seconds, seconds)
        if problem:
            self._leave(problem, *taken)
        return outputs

    def _after(self, problem: Exception, call: Call, taken: tuple[Engine[Any], Any]) -> Any:
        """Makes the call with the module's own code. If that raises too, the call was at fault and not the backend."""
        if _is_final(problem):
            self._leave(problem, *taken)
            return self._original(call)
        form = taken[0].form_of(taken[1])
        may_retry = isinstance(problem, Refusal) and form not in self._retried
        before = state_of_attributes(self._host()) if may_retry else None
        outputs = self._original(call)
        if may_retry and state_of_attributes(self._host()) != before:
            self._retried.add(form)
            self.turns += 1
        else:
            self._leave(problem, *taken)
        return outputs

    def _leave(self, problem: Exception, engine: Engine[Any], work: Any) -> None:
        refused = self._refused.setdefault(engine, set())
        refused.add(form := engine.form_of(work))
        engine.drop(form)
        if isinstance(problem, WrongAnswer) or len(refused) >= _MOST_REFUSED_FORMS:
            self._engines, self._refused = [], {}
        self._failed_preparations, self.turns = 0, self.turns + 1
        parts = [] if _is_final(problem) or self._is_compiled() else engine.parts()
        for part, own in parts:
            if not isinstance(vars(part).get(ATTRIBUTE), StandIn):
                _PartGuard(part, self._context, own)
        self._report(problem, "; its parts are tried instead" if parts else "")

    def _after_fork(self) -> None:
        self._forks, self._conversion = forks.count, None
        for engine in self._engines:
            engine.after_fork()

    def _report(self, problem: Exception, more: str = "") -> None:
        if not isinstance(problem, Declined) or problem.args:
            is_wrong = isinstance(problem, WrongAnswer)
            reason = reason_for(problem) + more
            self._context.fall_back(self._name, reason, is_wrong_answer=is_wrong, is_quiet=self._is_quiet)


class _PartGuard(Guard):
    """Every part that might be called gets one. The outermost that is called takes those within it away."""

    def __init__(self, part: Module, context: Context, engine: Engine[Any]) -> None:
        self._was_called = False
        super().__init__(part, context, [engine], type(part).__name__, is_quiet=True)

    def serve(self, call: Call) -> Any:
        if not self._was_called:
            self._was_called = True
            for inner in self._host().modules():
                if isinstance(guard := vars(inner).get(ATTRIBUTE), _PartGuard) and not guard._was_called:
                    vars(inner)[ATTRIBUTE] = guard._earlier
        context = self._context
        uses, parts, began = context.uses, context.part_seconds, time.perf_counter() - context.setup_seconds
        try:
            return super().serve(call)
        finally:
            # A part that has been given up may have parts of its own, which count for themselves.
            if context.uses > uses and context.part_seconds == parts:
                context.part_seconds += max(0.0, time.perf_counter() - context.setup_seconds - began)


def _attempt(function: Callable[..., Any], *args: Any) -> tuple[Any, Exception | None]:
    """Its result, or what it raised. The original can then run outside the handler, and raise without that context."""
    try:
        return function(*args), None
    except (Declined, Audited, Refusal) as ours:
        return None, ours.with_traceback(None)
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        return None, error.with_traceback(None)


def _is_final(problem: Exception) -> bool:
    """The audit has seen both ways work, and the model's parts would do no better."""
    return isinstance(problem, (WrongAnswer, Slower))

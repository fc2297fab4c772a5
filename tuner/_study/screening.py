"""Ranks every backend and dtype on a sample of the baseline's calls, so that only the best cost a start."""

import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

from tuner._measure.interface import Purpose, Request
from tuner._results.result import Pair, is_fp32
from tuner._space.catalog.model import backend_in
from tuner._space.futile import is_futile
from tuner._space.space import STREAMS, SettingsKey, Space, key_of
from tuner._space.values import Settings, Value
from tuner._study.experiment import Experiment
from tuner._study.ledger import Ledger, was_late
from tuner._study.sampling.candidates import distinct
from tuner._study.sampling.first_guesses import MODEL_SWITCHES, for_the_model

# Of the study's time, screening may take this share. It starts nothing new in the last part of that.
SHARE = 0.3
_LAST_SECONDS = 15.0
# Compiling takes about this many times as long as preparing the same graph for another backend does, and with
# its backward pass.
_COMPILING_FACTOR, _WITH_BACKWARD = 8, 24
# A candidate that is surely this much behind the best gets no more turns.
_CLEARLY_WORSE = 1.1
# A preparation that takes this share of the job may cost more than it brings.
_COSTLY_PREPARATION = 0.15
# So many of the best get a trial before anything else does, and are screened in the other dtypes that gain.
_ADVISED = 2
_STREAM_COUNTS = 3
SLOW_TO_PREPARE = "it takes long to prepare, and is left for a longer study"


def can_be_screened(space: Space) -> bool:
    is_ours = not space.context.command or space.context.hooked
    return (
        is_ours
        and not space.baseline_plan.changes_model
        and len(list(_first_candidates(space))) > (space.own_dtype == "fp32")
    )


def screen(experiment: Experiment, space: Space, ledger: Ledger, compiling_seconds: float) -> None:
    """`compiling_seconds` is what the study can give to compiling."""
    clock = experiment.budget.clock
    ends = clock() + SHARE * experiment.budget.left
    skipped: list[Settings] = []
    while (left := ends - clock()) > _LAST_SECONDS * bool(ledger.pairs(Purpose.SCREEN)):
        ranking = Ranking(space, ledger, experiment.job.job_length)
        done = {key_of(each) for each in (*skipped, *(pair.settings for pair in ranking.pairs))}
        if not (wanted := _quick_candidates(space, ranking, done)):
            # It comes last, so that it is done only for the dtype that leads.
            left = ranking.time_to_compile(min(left, compiling_seconds))
            wanted = distinct(ranking.compiled(), done) if left else []
        if not (batch := wanted[: experiment.screened_at_once]):
            return
        backends = dict.fromkeys(backend_in(each).name for each in batch)
        experiment.observer.step(f"screening {' and '.join(backends)} on a sample of its calls")
        cutoff, limit = _CLEARLY_WORSE * ranking.best_ratio, None if left == math.inf else left
        request = Request(space.baseline_plan, space.baseline_plan, Purpose.SCREEN, cutoff=cutoff, time_limit=limit)
        requests = [replace(request, plan=space.plan(each)) for each in batch]
        for settings, measurement in zip(batch, experiment.screen(requests), strict=True):
            experiment.observer.screened(name_of(settings), measurement)
            if measurement.failure and measurement.failure.in_reference:
                return
        skipped += batch


def _quick_candidates(space: Space, ranking: "Ranking", done: set[SettingsKey]) -> list[Settings]:
    """Every backend in the baseline's dtype and every dtype on one backend come first, and then what may still win."""
    for candidates in (
        [*ranking.without_graphs(), *_first_candidates(space)],
        ranking.combinations(),
        ranking.streamed(),
    ):
        if quick := [each for each in distinct(candidates, done) if not backend_in(each).compiles]:
            return quick
    return []


def switches_in(settings: Settings) -> tuple[str, ...]:
    """The model's settings that are on, beside its backend and its dtype."""
    streams = [f"{settings[STREAMS]} streams"] if settings.get(STREAMS, 1) != 1 else []
    return (*(name for name in MODEL_SWITCHES if settings.get(name)), *streams)


def name_of(settings: Settings) -> str:
    extras = switches_in(settings)
    name = f"{backend_in(settings).name} in {settings.get('dtype', 'fp32')}"
    return f"{name} with {' and '.join(extras)}" if extras else name


class Ranking:
    """What the screened pairs say of each backend and dtype."""

    def __init__(self, space: Space, ledger: Ledger, job_length: float | None) -> None:
        self._space, asked = space, ledger.pairs(Purpose.SCREEN)
        self.has_screened = bool(asked)
        self.pairs = [pair for pair in asked if not was_late(pair.measurement)]
        self._late = [pair for pair in asked if was_late(pair.measurement)]
        diagnosis = ledger.watch.diagnosis if ledger.watch else None
        self._model_share = diagnosis.shares["model"] if diagnosis else 1.0
        self.job_seconds = job_length or math.inf
        self._ran = sorted((pair for pair in self.pairs if pair.measurement.sample), key=self._cost)
        self._exportable = [pair for pair in self._ran if not space.changes_answers(pair.settings)]

    @property
    def best_ratio(self) -> float:
        return math.exp(min([0.0, *(pair.measurement.log_ratio for pair in self._ran if is_fp32(pair.settings))]))

    def without_graphs(self) -> Iterator[Settings | None]:
        """A short job may not repay the graph that skipping padding needs. Some backends need none of their own."""
        for pair in self._ran:
            needs_none = backend_in(pair.settings).prepare_layer and is_fp32(pair.settings)
            if needs_none and pair.settings.get("skip_padding") and self._preparing(pair) > _COSTLY_PREPARATION:
                yield self._space.try_resolve(pair.settings | {"skip_padding": False})

    def combinations(self) -> Iterator[Settings]:
        """The best backends that have it, in each dtype that has gained."""
        space, backends = self._space, dict.fromkeys(pair.settings.get("backend") for pair in self._ran)
        for dtype in dict.fromkeys(pair.settings.get("dtype") for pair in self._ran if self._cost(pair) < 1):
            found = filter(None, (for_the_model(space, backend, dtype) for backend in backends))
            yield from itertools.islice((each for each in found if _is_worth_screening(space, each)), _ADVISED)

    def streamed(self) -> Iterator[Settings | None]:
        """The best that keeps the answers and the best of all, each on a few numbers of streams."""
        space, counts = self._space, [each for each in _values(self._space, STREAMS) if each not in (None, 1)]
        spread = counts[::-1][:: max(1, math.ceil(len(counts) / _STREAM_COUNTS))]
        for pairs in (self._exportable, self._ran):
            able = [each.settings for each in pairs if backend_in(each.settings).has_streams]
            best = able[0] if able else space.start
            yield from (space.vary(best, STREAMS, count) for count in spread)

    def compiled(self) -> Iterator[Settings | None]:
        """Each backend that compiles, in the best dtype that it has."""
        space = self._space
        leading = [pair for pair in self._exportable if self._cost(pair) < 1 and not backend_in(pair.settings).compiles]
        dtypes = [pair.settings.get("dtype") for pair in leading] + _values(space, "dtype")
        for name in _values(space, "backend"):
            if backend_in({"backend": name}).compiles:
                yield next(filter(None, (for_the_model(space, name, dtype) for dtype in dtypes)), None)

    def time_to_compile(self, seconds: float) -> float:
        """As much of those as the job could repay. It is zero if compiling is unlikely to be done by then."""
        allowed = min(seconds, self.job_seconds * self._model_share * self.best_ratio)
        samples = (pair.measurement.sample for pair in self._ran)
        graphs = [each.fast_path.prepare_seconds for each in samples if each and each.fast_path]
        cut_off = [2 * pair.measurement.seconds for pair in self._late if backend_in(pair.settings).compiles]
        factor = _WITH_BACKWARD if self._space.context.training else _COMPILING_FACTOR
        return allowed if allowed > max([factor * statistics.median_low(graphs or [0.0]), *cut_off]) else 0.0

    def narrowed(self, compiling_seconds: float, *, is_short: bool) -> Space:
        """The space without the values that failed, with the figures of the others, and with the best as its advice."""
        space = self._space
        for name in ("backend", "dtype", STREAMS):
            space = space.without(
                name, {value: why for value in _values(space, name) if (why := self._failure(name, value))}
            )
        late = {pair.settings.get("backend") for pair in self._late if is_short}
        if not self.time_to_compile(compiling_seconds):
            late |= {name for name in _values(space, "backend") if backend_in({"backend": name}).compiles}
        screened = {backend_in(pair.settings).name for pair in self.pairs}
        slow = [name for name in _values(space, "backend") if name in late - screened]
        space = space.without("backend", {name: SLOW_TO_PREPARE for name in slow if not self._is_kept("backend", name)})
        best = self._exportable[:_ADVISED]
        # The fastest of all may change the answers, and is then offered beside the export.
        advised = [pair for pair in (*best[:1], *self._ran[:1], *best[1:]) if self._cost(pair) < 1]
        figures = [(as_it_ran(pair), math.log(self._cost(pair))) for pair in self._ran]
        return space.advised(distinct(map(as_it_ran, advised)), figures)

    def _is_kept(self, name: str, value: Value) -> bool:
        """The baseline's value, and one that the user named, stay whatever screening says."""
        return value == self._space.baseline.get(name) or self._space.axes[name].explicit

    def _cost(self, pair: Pair) -> float:
        """Of the job, as a multiple of the baseline's."""
        return 1 + self._model_share * (math.exp(pair.measurement.log_ratio) - 1) + self._preparing(pair)

    def _preparing(self, pair: Pair) -> float:
        sample = pair.measurement.sample
        return sample.fast_path.first_prepare_seconds / self.job_seconds if sample and sample.fast_path else 0.0

    def _failure(self, name: str, value: Value) -> str | None:
        failures = [pair.measurement.failure for pair in self.pairs if pair.settings.get(name) == value]
        if failures and failures[0] and all(failures) and not self._is_kept(name, value):
            return f"in screening, {failures[0].detail}"
        return None


def as_it_ran(pair: Pair) -> Settings:
    """Without the switches that were seen to have no effect on this model."""
    fast_path = pair.measurement.sample and pair.measurement.sample.fast_path
    unused = [name for name in MODEL_SWITCHES if fast_path and pair.settings.get(name) and not getattr(fast_path, name)]
    return pair.settings | dict.fromkeys(unused, False)


def _first_candidates(space: Space) -> Iterator[Settings]:
    """Those that are likely to win, and quick to prepare, go first."""

    def place(name: Value) -> tuple[bool, ...]:
        backend = backend_in({"backend": name})
        return backend.compiles, not backend.prepare_layer, backend.needs_ipex, not backend.own_runtime

    backends = sorted(_values(space, "backend"), key=place)
    # Only eager can leave a model in its own 16 bits.
    changed = [each for each in _values(space, "dtype") if each != space.own_dtype]
    own = space.start.get("dtype") if space.own_dtype == "fp32" else next(iter(changed), space.own_dtype)
    plain = space.start.get("backend")
    found = [for_the_model(space, backend, own) for backend in backends]
    others = [dtype for dtype in _values(space, "dtype") if dtype != own]
    found[2:2] = [for_the_model(space, _for_int8(space) if dtype == "int8" else plain, dtype) for dtype in others]
    return (each for each in distinct(found) if space.plan(each).changes_model)


def _is_worth_screening(space: Space, settings: Settings) -> bool:
    return space.plan(settings).changes_model and not is_futile(space, settings)


def _for_int8(space: Space) -> Value:
    """The backend that runs it, if there is one."""
    able = (name for name in _values(space, "backend") if "int8" in backend_in({"backend": name}).dtypes)
    return next(able, space.start.get("backend"))


def _values(space: Space, name: str) -> list[Value]:
    axis = space.axes.get(name)
    if axis is None or not space.setting(name) or axis.held:
        return [space.start.get(name)]
    return [value for value in axis.values if value not in axis.ruled_out]

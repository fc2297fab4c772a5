"""From what a watched run reported to where its time goes and what is wrong with it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from tuner._host.cgroups import Cgroups
from tuner._host.isa import runs_natively
from tuner._host.machine import Hardware
from tuner._measure.interface import Diagnosis
from tuner._measure.steps.run import Run
from tuner._measure.watch.held import HeldRun
from tuner._measure.watch.screen import heaviest_operators
from tuner._worker.facts import ModelSurvey, Watched

# Less than this share of the time, or of the tokens, is not worth a finding.
_WORTH_SAYING = 0.1
# Memory grows if each quarter of the watch, after its warm-up, adds this share and this many bytes.
_GROWTH = 0.02
_GROWN_BYTES = 16 << 20
_FEWEST_READINGS = 12
_WARM_READINGS = 0.25
# Of 100 ms each. Start-up alone can be throttled for a few.
_THROTTLED_PERIODS = 10

# What int8 gives the models of the benchmarks over stock fp32, on a CPU with VNNI.
_INT8_GAINS = (2, 5)

# Each finding comes with a rough guess at the share of the time that it costs, by which they are ordered.
_Findings = Iterator[tuple[float, str]]


@dataclass(frozen=True)
class _Seen:
    watched: Watched
    survey: ModelSurvey
    shares: dict[str, float]
    trains: bool


class Examination:
    """Make it before the run starts."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware, self._throttled = hardware, Cgroups().throttled_periods()

    def diagnosis(self, run: Run, held: HeldRun | None, job_seconds: float | None) -> Diagnosis | None:
        """None if no process that calls a model has reported."""
        periods = Cgroups().throttled_periods() - self._throttled
        is_throttled = bool(self._hardware.cpu_quota) and periods > _THROTTLED_PERIODS
        return _diagnosis(run, self._hardware, heaviest_operators(held), job_seconds, is_throttled=is_throttled)


def _diagnosis(
    run: Run, hardware: Hardware, operators: dict[str, float], job_seconds: float | None, *, is_throttled: bool
) -> Diagnosis | None:
    working = run.working()
    report, watched = (working[0].report, working[0].watched) if working else (None, None)
    if not (report and watched and (survey := report.evidence.survey)):
        return None
    seconds = sum(watched.seconds.values())
    if not seconds:
        return None
    shares = {part: own / seconds for part, own in watched.seconds.items()}
    seen, start = _Seen(watched, survey, shares, run.trains), watched.began_at - run.launch.started_at
    threads = report.evidence.threads * len(working)
    findings = [
        *_about_the_model(seen, hardware),
        *_about_the_cpus(threads, hardware, is_throttled=is_throttled),
        *_about_the_rest(seen),
        *_about_memory(watched.memory),
        *_about_start_up(start, job_seconds),
    ]
    return Diagnosis(
        start,
        shares,
        survey.dtype,
        watched.padding,
        [text for _, text in sorted(findings, key=lambda each: -each[0])],
        seconds,
        job_seconds,
        {name: share * shares["model"] for name, share in operators.items()},
        {name: own / seconds for name, own in watched.functions.items()},
    )


def _about_the_model(seen: _Seen, hardware: Hardware) -> _Findings:
    model, survey, padding = seen.shares["model"], seen.survey, seen.watched.padding or 0
    if survey.dtype in ("bf16", "fp16") and not runs_natively(hardware.isa_levels, survey.dtype):
        step = (
            "Edit the program to leave autocast off on this CPU."
            if survey.autocasts
            else "A study measures fp32, which has quicker arithmetic but twice as many bytes of weights to read."
        )
        yield model / 2, f"The model computes in {survey.dtype}, which this CPU has no instructions for. {step}"
    if padding > _WORTH_SAYING:
        step = (
            "A study tries skip_padding, which needs no edit."
            if survey.can_skip_padding
            else "Edit the program to sort its texts by length before it batches them, or to use smaller batches."
        )
        yield model * padding, f"{padding:.0%} of the tokens are padding, which the model computes for nothing. {step}"
    if seen.watched.wastes_gradients:
        step = "Edit the program to call it under torch.no_grad(), which also opens it to the fastest backends."
        yield model / 4, f"The model runs with gradients on, though no backward pass was seen. {step}"
    if survey.has_denormals:
        text = "The model computes on denormal numbers, which is slow on many CPUs. A study tries flush_denormal."
        yield model / 3, text
    if survey.can_guard and not survey.unknown_torch and model > _WORTH_SAYING:
        yield model / 5, f"The model takes {model:.0%} of the time. A study screens the backends and dtypes for it."
    has_int8 = any(name in flag for flag in hardware.flags for name in ("vnni", "amx_int8"))
    if has_int8 and survey.can_guard and survey.is_frozen and not survey.generates and model > _WORTH_SAYING:
        least, most = (1 / (1 - model + model / gain) for gain in _INT8_GAINS)
        gain = f"which might make the work after start-up {least:.1f} to {most:.1f} times as fast as in fp32"
        step = "It changes the answers, so a study tries it only with --set dtype=fp32,int8."
        yield model / 6, f"This CPU has instructions for int8, {gain}. {step}"


def _about_the_cpus(threads: int, hardware: Hardware, *, is_throttled: bool) -> _Findings:
    room = min(len(hardware.cpus), hardware.budget if hardware.cpu_quota else len(hardware.cpus))
    if threads > room:
        step = "Lower OMP_NUM_THREADS, or the count that the program gives torch.set_num_threads."
        yield 1 - room / threads, f"It runs {threads} threads on {room} CPU(s), so they wait for each other. {step}"
    if is_throttled:
        step = f"Raise the quota, or keep threads and DataLoader workers to {hardware.budget} in all."
        yield 0.3, f"The quota of {hardware.cpu_quota:g} CPU(s) throttled it. {step}"


def _about_the_rest(seen: _Seen) -> _Findings:
    data, other = seen.shares["data"], seen.shares["other"]
    if data > _WORTH_SAYING:
        step = (
            "Give it more workers with num_workers, or let a study find their number: put {loader_workers} after the "
            "program's option for them. Where no CPU is free for workers, prepare the data beforehand."
        )
        yield data, f"It waits for its DataLoader {data:.0%} of the time. {step}"
    if other > 2 * _WORTH_SAYING:
        heaviest = next((f" Start with {name}." for name in seen.watched.functions), "")
        yield other / 2, f"{other:.0%} of the time goes to other Python, which only an edit makes faster.{heaviest}"


def _about_memory(readings: list[tuple[float, int]]) -> _Findings:
    readings = readings[int(_WARM_READINGS * len(readings)) :]
    if len(readings) < _FEWEST_READINGS:
        return
    # The least of each quarter, since a step's own tensors come and go.
    size = len(readings) // 4
    floors = [min(used for _, used in readings[index * size : (index + 1) * size]) for index in range(4)]
    if all(later - earlier > max(_GROWN_BYTES, _GROWTH * abs(earlier)) for earlier, later in pairwise(floors)):
        rate = (floors[-1] - floors[0]) / (readings[3 * size][0] - readings[0][0])
        step = "Look for tensors that the program keeps, such as a loss without .item() or outputs without .detach()."
        yield 0.25, f"Its memory grows by about {60 * rate / (1 << 20):,.0f} MB a minute. {step}"


def _about_start_up(start: float, job_seconds: float | None) -> _Findings:
    if job_seconds and start / job_seconds > 3 * _WORTH_SAYING:
        step = "Give each start more work, or keep the program running as a server."
        yield (
            start / job_seconds / 3,
            f"Starting takes {start / job_seconds:.0%} of the job, whatever the settings. {step}",
        )

"""From what a watched run reported to where its time goes."""

from tuner._host.cgroups import Cgroups
from tuner._measure.interface import Diagnosis
from tuner._measure.steps.run import Run, Setup
from tuner._measure.watch.findings import Seen, findings_about
from tuner._measure.watch.flags import Flags
from tuner._measure.watch.held import HeldRun
from tuner._measure.watch.screen import examine_sample

# Of 100 ms each. Start-up alone can be throttled for a few.
_THROTTLED_PERIODS = 10


class Examination:
    """Make it before the run starts."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._throttled = setup, Cgroups().throttled_periods()

    def diagnosis(self, run: Run, held: HeldRun | None, job_seconds: float | None) -> Diagnosis | None:
        """None if no process that calls a model has reported."""
        hardware, working = self._setup.host.hardware, run.working()
        periods = Cgroups().throttled_periods() - self._throttled
        report, watched = (working[0].report, working[0].watched) if working else (None, None)
        if not (report and watched and (survey := report.evidence.survey)):
            return None
        if not (seconds := sum(watched.seconds.values())):
            return None
        cores = min(hardware.budget, len(hardware.cores))
        operators, limit = examine_sample(held, max(1, cores // len(working)))
        # A replay keeps its memory, and so has none of the program's page faults.
        limit = limit and limit.at_speed(1 - watched.faulting)
        seen = Seen(
            hardware,
            watched,
            survey,
            Flags.of(self._setup.scenario),
            limit,
            shares={part: own / seconds for part, own in watched.seconds.items()},
            threads=report.evidence.threads * len(working),
            own_threads=next(iter(report.evidence.work.overrides), None),
            is_throttled=bool(hardware.cpu_quota) and periods > _THROTTLED_PERIODS,
            start_seconds=watched.began_at - run.launch.started_at,
            job_seconds=job_seconds,
        )
        findings, habits = findings_about(seen), watched.habits
        return Diagnosis(
            seen.start_seconds,
            seen.shares,
            survey.dtype,
            habits.padded / habits.tokens if habits.tokens else None,
            [each.text for each in findings],
            seconds,
            job_seconds,
            {name: share * seen.shares["model"] for name, share in operators.items()},
            {name: own / seconds for name, own in watched.functions.items()},
            limit,
            next((each.text for each in findings if not each.is_for_a_study), None),
        )

"""Decides whether a trial of a program gave the program's answers. The guard has checked only single calls."""

from tuner._core.failures import Cause
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._measure.job import Job
from tuner._measure.scripts import agreement
from tuner._measure.scripts.look import Look
from tuner._measure.scripts.run import Run
from tuner._space.environment import is_tuning_variable
from tuner._space.plan import LaunchPlan
from tuner._worker.options import DEFAULT_TOLERANCE, EXACT_TOLERANCE, LOADER_WORKERS, lowers_math_mode


class Gate:
    def __init__(self, job: Job, look: Look) -> None:
        self._tolerance, self._look = DEFAULT_TOLERANCE if job.tolerance is None else job.tolerance, look
        # Whether two runs of the baseline give the same answers, once there have been two.
        self._repeats: bool | None = None

    def judge(self, trial: Run, reference: Run) -> tuple[float | None, tuple[StudyWarning, ...]]:
        """The trial's error, if that can be told, and a warning if it cannot. Raises `Failed`."""
        assert trial.report and reference.report
        plans, got, want = (trial.plan, reference.plan), trial.report.answers, reference.report.answers
        if self._repeats is None and reference.plan == self._look.plan and self._look.answers:
            self._repeats = agreement.repeats(want, self._look.answers)
        changes_workers = len({plan.env.get(LOADER_WORKERS) for plan in plans}) > 1
        # The guard's own reference would run in the lowered mode too.
        lowers_math = len({lowers_math_mode(plan.env) for plan in plans}) > 1
        if not (changes_workers or lowers_math or any(plan.changes_model for plan in plans)):
            return None, ()
        reason = self._why_incomparable(*plans)
        if not reason and not agreement.have_same_input(got, want):
            if changes_workers:
                detail = "other DataLoader workers gave it other inputs, so its data set draws random numbers"
                raise trial.launch.failed(Cause.ACCURACY, detail)
            reason = "its first input was not the baseline's"
        if reason and lowers_math:
            raise trial.launch.failed(Cause.ACCURACY, f"oneDNN's lower precision cannot be checked, since {reason}")
        if reason:
            text = f"Whole steps could not be compared with the baseline's, since {reason}. Single calls were checked."
            return None, (StudyWarning(WarningKind.UNCOMPARED, text),)
        if problem := agreement.disagreement(got, want, self._allowed(plans)):
            raise trial.launch.failed(Cause.ACCURACY, problem)
        return agreement.error_of(got, want), ()

    def _why_incomparable(self, plan: LaunchPlan, reference: LaunchPlan) -> str | None:
        if not self._repeats:
            return "the program does not repeat its answers from one seed"
        if _the_users_choices(plan) != _the_users_choices(reference):
            return "its arguments, variables or ranks differ"
        return None

    def _allowed(self, plans: tuple[LaunchPlan, ...]) -> float:
        """Training magnifies any rounding, and a program's own autocast is as rough as ours."""
        look = self._look
        is_lossy = any("TUNE_DTYPE" in plan.env or lowers_math_mode(plan.env) for plan in plans)
        is_rough = is_lossy or look.trains or (look.survey and look.survey.autocasts)
        return self._tolerance if is_rough else min(self._tolerance, EXACT_TOLERANCE)


def _the_users_choices(plan: LaunchPlan) -> object:
    own = {name: text for name, text in plan.env.items() if not (is_tuning_variable(name) or name.startswith("TUNE_"))}
    return own, plan.placeholders, plan.ranks

"""Decides whether a trial of a program gave the program's answers. The audit has checked only single graphs."""

from tuner._core.failures import Cause
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._measure.int8_models import allowed_error
from tuner._measure.job import Job
from tuner._measure.scripts import agreement
from tuner._measure.scripts.look import Look
from tuner._measure.scripts.program_run import ProgramRun
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.base.tolerance import Tolerance, is_lossy, lowers_math_mode
from tuner._space.environment import is_tuning_variable
from tuner._space.plan import LaunchPlan
from tuner._worker.facts import FastPath


class Gate:
    def __init__(self, job: Job, look: Look) -> None:
        self._asked, self._look = job.tolerance, look
        # Whether two runs of the baseline give the same answers, once there have been two.
        self._repeats: bool | None = None

    def judge(self, trial: ProgramRun, reference: ProgramRun) -> tuple[float | None, tuple[StudyWarning, ...]]:
        """The trial's error, if that can be told, and a warning if it cannot. Raises `Failed`."""
        assert trial.report and reference.report
        plans, got, want = (trial.plan, reference.plan), trial.report.answers, reference.report.answers
        if self._repeats is None and reference.plan == self._look.plan and self._look.answers:
            self._repeats = agreement.repeats(want, self._look.answers)
        # The guard's own reference would run in the lowered mode too.
        lowers_math = len({lowers_math_mode(plan.env) for plan in plans}) > 1
        is_changed = any(plan.changes_model for plan in plans)
        if not (lowers_math or is_changed):
            return None, ()
        reason = self._why_incomparable(*plans)
        # A changed model may be fed its own outputs, so then only the first input must be the same.
        if not reason and not agreement.have_same_first_input(got, want):
            reason = "its first input was not the baseline's"
        if reason and lowers_math:
            raise trial.launch.failed(Cause.ACCURACY, f"oneDNN's lower precision cannot be checked, since {reason}")
        if reason:
            text = f"Whole steps could not be compared with the baseline's, since {reason}. Single calls were checked."
            return None, (StudyWarning(WarningKind.UNCOMPARED, text),)
        try:
            return agreement.require_agreement(got, want, self._tolerance(plans, trial.report.evidence.fast_path)), ()
        except WrongAnswer as wrong:
            raise trial.launch.failed(Cause.ACCURACY, str(wrong)) from None

    def same_text(self, trial: ProgramRun, reference: ProgramRun) -> bool | None:
        """None for a program that writes none. A loop of its own shows itself by feeding the model other tokens."""
        assert trial.report and reference.report
        got, want = trial.report.answers, reference.report.answers
        is_comparable = trial.plan.changes_model and not self._why_incomparable(trial.plan, reference.plan)
        starts_alike = is_comparable and not trial.trains and agreement.have_same_first_input(got, want)
        if starts_alike and not agreement.have_same_tokens(got, want):
            return False
        return True if trial.report.evidence.work.generation and not trial.trains else None

    def first_other_token(self, trial: ProgramRun, reference: ProgramRun) -> str:
        assert trial.report and reference.report
        return f"by call {agreement.first_other_tokens(trial.report.answers, reference.report.answers)} of the model"

    def _why_incomparable(self, plan: LaunchPlan, reference: LaunchPlan) -> str | None:
        if not self._repeats:
            return "the program does not repeat its answers from one seed"
        if _the_users_choices(plan) != _the_users_choices(reference):
            return "its arguments, variables or ranks differ"
        return None

    def _tolerance(self, plans: tuple[LaunchPlan, ...], fast_path: FastPath | None) -> Tolerance:
        """Training magnifies any rounding, and a program's own lower precision is as rough as ours."""
        look = self._look
        is_rough = look.trains or bool(look.survey and (look.survey.autocasts or look.survey.dtype in ("bf16", "fp16")))
        return Tolerance(allowed_error(self._asked, fast_path), is_rough or any(is_lossy(plan.env) for plan in plans))


def _the_users_choices(plan: LaunchPlan) -> object:
    own = {name: text for name, text in plan.env.items() if not (is_tuning_variable(name) or name.startswith("TUNE_"))}
    return own, plan.placeholders, plan.ranks

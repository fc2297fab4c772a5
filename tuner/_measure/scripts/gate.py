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

    def can_judge(self, *, as_deployed: bool) -> bool:
        """The watched run must have taken its batches in the same order, to show that the program repeats itself."""
        return self._repeats is not None or self._look.as_deployed or not as_deployed

    def judge(
        self, trial: ProgramRun, reference: ProgramRun, *, is_claim: bool
    ) -> tuple[float | None, tuple[StudyWarning, ...]]:
        """The trial's error, if that can be told, and a warning if it cannot. Raises `Failed`.

        A claim is compared whatever was changed, and a trial only where the model or its precision was.
        """
        assert trial.report and reference.report
        plans, got, want = (trial.plan, reference.plan), trial.report.answers, reference.report.answers
        if self._repeats is None and reference.plan == self._look.plan and self._look.answers:
            self._repeats = agreement.repeats(want, self._look.answers)
        # The guard's own reference would run in the lowered mode too.
        lowers_math = len({lowers_math_mode(plan.env) for plan in plans}) > 1
        is_changed = lowers_math or any(plan.changes_model for plan in plans)
        if not (is_changed or is_claim):
            return None, ()
        reason = self._why_incomparable(trial, reference)
        if reason and lowers_math:
            raise trial.launch.failed(Cause.ACCURACY, f"oneDNN's lower precision cannot be checked, since {reason}")
        if reason:
            text = f"Whole steps could not be compared with the baseline's, since {reason}. Single calls were checked."
            return None, (StudyWarning(WarningKind.UNCOMPARED, text),) if is_changed else ()
        if not is_changed or _the_users_choices(trial.plan) != _the_users_choices(reference.plan):
            got = agreement.with_the_same_inputs(got, want)
        try:
            return agreement.require_agreement(got, want, self._tolerance(plans, trial.report.evidence.fast_path)), ()
        except WrongAnswer as wrong:
            raise trial.launch.failed(Cause.ACCURACY, str(wrong)) from None

    def same_text(self, trial: ProgramRun, reference: ProgramRun, *, is_claim: bool) -> bool | None:
        """None for a program that writes none. A loop of its own shows itself by feeding the model other tokens."""
        assert trial.report and reference.report
        if trial.trains:
            return None
        is_compared = (is_claim or trial.plan.changes_model) and trial.plan.placeholders == reference.plan.placeholders
        is_comparable = is_compared and not self._why_incomparable(trial, reference)
        if is_comparable and agreement.first_other_tokens(trial.report.answers, reference.report.answers):
            return False
        return True if trial.report.evidence.work.generation else None

    def first_other_token(self, trial: ProgramRun, reference: ProgramRun) -> str:
        assert trial.report and reference.report
        return f"by call {agreement.first_other_tokens(trial.report.answers, reference.report.answers)} of the model"

    def _why_incomparable(self, trial: ProgramRun, reference: ProgramRun) -> str | None:
        assert trial.report and reference.report
        plan, other = trial.plan, reference.plan
        if not self._repeats:
            return "the program does not repeat its answers from one seed"
        if plan.ranks != other.ranks or (trial.trains and plan.placeholders != other.placeholders):
            return "its arguments or ranks differ"
        # A changed model may be fed its own outputs, so then only the first input must be the same.
        if not agreement.have_same_first_input(trial.report.answers, reference.report.answers):
            return "its first input was not the baseline's"
        return None

    def _tolerance(self, plans: tuple[LaunchPlan, ...], fast_path: FastPath | None) -> Tolerance:
        """Training magnifies any rounding, and a program or its arguments may choose a lower precision."""
        look = self._look
        is_rough = look.trains or bool(look.survey and (look.survey.autocasts or look.survey.dtype in ("bf16", "fp16")))
        is_rough |= _the_users_choices(plans[0]) != _the_users_choices(plans[1])
        return Tolerance(allowed_error(self._asked, fast_path), is_rough or any(is_lossy(plan.env) for plan in plans))


def _the_users_choices(plan: LaunchPlan) -> object:
    own = {name: text for name, text in plan.env.items() if not (is_tuning_variable(name) or name.startswith("TUNE_"))}
    return own, plan.placeholders

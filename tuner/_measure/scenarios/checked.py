"""What the earlier launches of a workload have shown about its answers, so that later ones need not show it again."""

from collections.abc import Hashable, Mapping

from tuner._runtime.base.tolerance import is_lossy
from tuner._space.plan import LaunchPlan
from tuner._worker.facts import WorkFacts

_ONLY_SPEED = ("OMP_", "KMP_", "GOMP_", "MALLOC_", "GLIBC_TUNABLES", "THP_", "MKL_DYNAMIC", "ONEDNN_PRIMITIVE_CACHE")
_ISA = "ONEDNN_MAX_CPU_ISA"
# Settings that have passed the gate with one of these need not pass it again without.
_SWITCHES = {"TUNE_CHANNELS_LAST", "TUNE_FUSED_OPTIMIZER", "TUNE_FLUSH_DENORMAL"}


class Checked:
    def __init__(self, inherited: Mapping[str, str]) -> None:
        self._inherits_loss = is_lossy(inherited)
        self._ranked: list[tuple[LaunchPlan, WorkFacts]] = []
        self._claimed: dict[Hashable, WorkFacts] = {}
        self._answers: dict[Hashable, list[float] | None] = {}

    def add(self, plan: LaunchPlan, facts: WorkFacts, *, is_claim: bool) -> None:
        self._answers.setdefault(self._answering(plan), facts.first_answer)
        if is_claim:
            self._claimed[self._numerics(plan, set()), plan.ranks] = facts
        elif facts.accuracy_error is not None:
            self._ranked.append((plan, facts))

    def gate_of(self, plan: LaunchPlan, *, is_claim: bool) -> WorkFacts | None:
        """What the gate found in a launch that computed alike. A claim rests only on a gate of its very settings."""
        if is_claim:
            return self._claimed.get((self._numerics(plan, set()), plan.ranks))
        aside = {_ISA, *(_SWITCHES - plan.env.keys())}
        wanted = self._numerics(plan, aside)
        return next((facts for earlier, facts in self._ranked if self._numerics(earlier, aside) == wanted), None)

    def first_answer_of(self, plan: LaunchPlan) -> list[float] | None:
        """That of the first launch with the same data and precision, which in fp32 is the baseline."""
        return self._answers.get(self._answering(plan))

    def _answering(self, plan: LaunchPlan) -> Hashable:
        return self._numerics(plan, {_ISA, "TUNE_BACKEND", *_SWITCHES}), plan.ranks

    def _numerics(self, plan: LaunchPlan, aside: set[str]) -> Hashable:
        """The user's own variables may change the model, so they count."""
        variables = (item for item in plan.env.items() if not item[0].startswith(_ONLY_SPEED) and item[0] not in aside)
        return frozenset(variables), self._inherits_loss and not plan.clears_inherited

"""Holds the evidence of a launch's processes against its plan."""

from collections.abc import Sequence

from tuner._core.failures import Cause
from tuner._core.warnings import StudyWarning
from tuner._measure.process.launch import UNBOUND, Launch
from tuner._measure.steps.run import Run
from tuner._space.checks import mismatches, observations
from tuner._space.plan import LaunchPlan
from tuner._space.proof import Proof


def proofs_of(run: Run) -> list[tuple[int, Proof]]:
    """Of each process that has given one, with its instance's number and in that order."""
    proofs = [(each.instance, Proof(**vars(each.report.evidence))) for each in run.processes.values() if each.report]
    return sorted(proofs, key=lambda each: each[0])


def warnings_from(launch: Launch, plan: LaunchPlan, proofs: Sequence[tuple[int, Proof]]) -> tuple[StudyWarning, ...]:
    """Each proof comes with its instance's number. A mismatch in any of them fails the launch."""
    warnings = [] if launch.memory_bound else [UNBOUND]
    for index, proof in proofs:
        instance = launch.instances[index]
        for mismatch in mismatches(plan, instance, proof, memory_bound=launch.memory_bound):
            raise launch.failed(Cause.MISMATCH, mismatch)
        warnings += observations(instance, proof)
    return tuple(dict.fromkeys(warnings))

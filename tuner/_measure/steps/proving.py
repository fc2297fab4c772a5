"""Holds the evidence of a launch's processes against its plan."""

from collections.abc import Sequence

from tuner._core.failures import Cause
from tuner._core.warnings import StudyWarning
from tuner._measure.process.launch import UNBOUND, Launch
from tuner._space.checks import mismatches, observations
from tuner._space.plan import LaunchPlan
from tuner._space.proof import Proof


def warnings_from(launch: Launch, plan: LaunchPlan, proofs: Sequence[tuple[int, Proof]]) -> tuple[StudyWarning, ...]:
    """Each proof comes with its instance's number. A mismatch in any of them fails the launch."""
    warnings = [] if launch.memory_bound else [UNBOUND]
    for index, proof in proofs:
        instance = launch.instances[index]
        for mismatch in mismatches(plan, instance, proof, memory_bound=launch.memory_bound):
            raise launch.failed(Cause.MISMATCH, mismatch)
        warnings += observations(instance, proof)
    return tuple(dict.fromkeys(warnings))

"""Sums a timed run up as a `Sample`, once it has shown what it ran with."""

import time

from tuner._core.failures import Cause
from tuner._core.objectives import StepTimes
from tuner._measure.interface import Counting, Sample
from tuner._measure.scripts.look import Look
from tuner._measure.scripts.program_run import ProgramRun
from tuner._measure.scripts.stretch import Stretch
from tuner._measure.steps.proving import proofs_of, warnings_from
from tuner._space.proof import Proof
from tuner._worker.protocol import Profile, Prove

# Of a run's steps, the report's timeline has room for about this many.
_DRAWN_STEPS = 32
# A process that is between steps for longer than this may never make another.
_PROOF_SECONDS = 5.0


def prove(run: ProgramRun, *, profile: bool) -> None:
    """Leaves the run with a report, from every process that still makes steps."""
    processes = list(run.processes.values())
    if not run.has_ended:
        run.launch.look()
        run.order(Prove(any(name.startswith("ONEDNN_") for name in run.plan.env), survey_model=False))
        run.wait(lambda: any(process.report for process in processes))
        run.wait(lambda: all(process.report for process in processes), time.monotonic() + _PROOF_SECONDS)
    if profile and not run.has_ended and not run.is_concurrent:
        run.order(Profile())
        run.wait(lambda: run.operators is not None)
    run.pause()
    if not run.report:
        raise run.launch.failed(Cause.MISMATCH, "it ended before it could show what it ran with")


def sample_of(
    run: ProgramRun, look: Look, stretch: Stretch, times: StepTimes, cost: float, counting: Counting
) -> Sample:
    assert run.report is not None
    launch, proof = run.launch, Proof(**vars(run.report.evidence))
    proofs = proofs_of(run)
    batches = [tally.batch or 1 for tally in run.tallies(str(run.brief.kind))]
    if look.text:
        batches = [look.text.batch or 1]
    drawn = {each.instance: each.laps[-_DRAWN_STEPS:] for each in run.processes.values()}
    return Sample(
        cost=cost,
        throughput=times.samples / times.seconds,
        p50=times.percentile(50) or None,
        p99=times.percentile(99) or None,
        memory=launch.memory,
        batch=(sum(batches) if run.trains else batches[0]) if look.knows_samples else None,
        training=run.trains,
        applied=proof.summary(),
        reaches_onednn=proof.reaches_onednn,
        instance_cpus=[list(instance.cpus) for instance in launch.instances],
        timeline=[[(lap.began, lap.ended) for lap in laps] for _, laps in sorted(drawn.items())],
        utilisation={
            cpu: min(1.0, busy / stretch.seconds)
            for cpu, busy in stretch.busy.items()
            if cpu in launch.host_cpus and stretch.seconds
        },
        operators=run.operators or {},
        warnings=warnings_from(launch, run.plan, proofs),
        start_seconds=run.start_seconds,
        fast_path=proof.fast_path,
        survey=look.survey,
        counting=counting,
    )

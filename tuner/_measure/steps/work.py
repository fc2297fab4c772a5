"""Built-in workloads and factories: how their turns are cut, and the samples that those give."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace

from tuner._host.host import Host
from tuner._measure.interface import Measurement, Purpose, Request, Sample, Watch
from tuner._measure.pairing.runner import Role, Work
from tuner._measure.pairing.stopping_rule import TURN_SECONDS, UNSLICED_SECONDS, Round
from tuner._measure.scenario import LoopScenario
from tuner._measure.steps.patience import Patience
from tuner._measure.steps.run import Run, Setup
from tuner._measure.steps.runner import Pace, StepRunner
from tuner._measure.watch.held import HeldRun
from tuner._worker.protocol import Go, Hold

# A long step is stopped this often. Signalling many processes takes a while, so they get longer slices.
_SLICE_SECONDS = 0.05
_SLICE_SECONDS_A_PROCESS = 0.01
# The sample of calls is drawn from at least so many steps and seconds.
_SAMPLED_STEPS = 2
_SAMPLED_SECONDS = 0.5
# A stored graph runs without Dynamo's guards. In a shorter step, leaving those out would flatter it.
_STORED_STEP_SECONDS = 0.005


class StepWork(Work[StepRunner]):
    has_groups = checks_its_own_answers = True

    def __init__(self, scenario: LoopScenario, host: Host, memory_room: float) -> None:
        self._scenario, self._host, self._setup = scenario, host, Setup(scenario, host, memory_room)
        self._patience, self._graphs = Patience(scenario), tempfile.TemporaryDirectory(prefix="tune-")
        self._watched: Run | None = None
        self._held: HeldRun | None = None

    def watch(self, request: Request) -> Watch:
        scenario, plan = self._scenario, request.reference
        argv, deadline = scenario.argv(plan, Purpose.WATCH, None), self._patience.deadline([request])
        run = self._watched = Run(self._setup, plan, argv, scenario.variables, deadline)
        run.wait(run.is_waiting)
        for steps, seconds in ((1, 0), (_SAMPLED_STEPS, _SAMPLED_SECONDS)):
            run.order(Go(steps, until=time.monotonic() + seconds))
            run.wait(run.is_waiting)
        run.order(Hold())
        run.wait(lambda: run.is_held)
        self._held = HeldRun.of(run)
        return Watch(run.report.evidence.survey if run.report else None)

    def held(self, request: Request) -> HeldRun | None:
        if self._watched is None:
            self.watch(request)
        return self._held

    def begin(self, request: Request) -> None:
        self._end_watch()

    def close(self) -> None:
        self._end_watch()
        self._graphs.cleanup()

    def _end_watch(self) -> None:
        if self._watched:
            self._watched.close()
        self._watched = self._held = None

    @property
    def has_run(self) -> bool:
        return self._patience.start_seconds is not None

    def takes_turns(self, request: Request) -> bool:
        return self._scenario.runs_copies_at_once

    def open(self, role: Role[StepRunner]) -> StepRunner:
        is_kept = role.is_reference and role.takes_turns
        graphs = self._graphs.name if self._patience.step_seconds > _STORED_STEP_SECONDS else None
        argv = self._scenario.argv(role.plan, role.requests[0].purpose, graphs)
        run = Run(self._setup, role.plan, argv, self._scenario.variables, self._patience.deadline(role.requests))
        return StepRunner(run, self._scenario, role.requests, self._patience, is_reference=is_kept)

    def pace(self, runners: Sequence[StepRunner], request: Request) -> Pace:
        if request.whole or len(runners) == 1:
            return Pace(UNSLICED_SECONDS)
        if not self._may_stop_in_mid_step(runners):
            return Pace(TURN_SECONDS)
        processes = max(len(runner.run.launch.processes) for runner in runners)
        shortest_turn = min(runner.steps_a_turn * runner.step_seconds for runner in runners)
        slices = math.ceil(shortest_turn / max(_SLICE_SECONDS, processes * _SLICE_SECONDS_A_PROCESS))
        return Pace(TURN_SECONDS, slices, min(runner.step_seconds for runner in runners))

    def round(self, trial: StepRunner, reference: StepRunner | None, pace: Pace) -> Round:
        objective, sides = self._scenario.objective, [trial, reference or trial]
        if reference is None:
            return Round(is_last=len(trial.turns.seconds) > 1 and trial.turns.steps >= trial.least_steps)
        costs = [objective.cost(side.turns.times(-1)) for side in sides]
        steps = [side.step_seconds for side in sides]
        # The group's shortest turn sets the number of slices, which may leave this pair's coarse.
        has_short_slices = max(steps) > TURN_SECONDS and min(steps) <= 2 * max(TURN_SECONDS, pace.shortest)
        return Round(
            math.log(costs[0] / costs[1]),
            seconds=sum(side.turns.seconds[-1] for side in sides),
            steps=min(side.turns.steps for side in sides[: 2 if objective.is_tail or not pace.is_short else 1]),
            is_fine=has_short_slices and all(side.was_sliced for side in sides),
        )

    def measurement(self, trial: StepRunner, reference: StepRunner, request: Request) -> Measurement:
        # A reference goes on for as long as any trial of its group does.
        rounds = len(trial.turns.seconds)
        samples = [self._sample(runner, request, rounds) for runner in (trial, reference)]
        phases = trial.phases | {
            "import": trial.phases["import"] / trial.group,
            "measurement": sum(trial.turns.seconds),
        }
        return Measurement(samples[0], samples[1], log=trial.run.launch.log(), phases=phases)

    def _may_stop_in_mid_step(self, runners: Sequence[StepRunner]) -> bool:
        """A machine's speed changes within a long step. But a wait would pass unseen while its process is stopped."""
        scenario = self._scenario
        return (
            max(runner.step_seconds for runner in runners) > TURN_SECONDS
            and scenario.may_pause_a_step
            and (scenario.never_waits or any(runner.is_reference and runner.never_waits for runner in runners))
            and not self._host.hardware.cpu_quota
            and all(runner.can_be_sliced for runner in runners)
        )

    def _sample(self, runner: StepRunner, request: Request, rounds: int) -> Sample:
        turns, times, run = runner.turns, runner.turns.times(0, rounds), runner.run
        busy = {cpu: turns.busy[cpu] for cpu in self._host.hardware.cpus if cpu in turns.busy}
        sample = Sample(
            cost=self._scenario.objective.cost(times),
            throughput=times.samples / times.seconds,
            p50=times.percentile(50),
            p99=times.percentile(99),
            lateness=request.lateness(times),
            memory=runner.peak_memory,
            batch=sum(runner.batches) if runner.plan.data_parallel else runner.batches[0],
            training=run.trains,
            start_seconds=run.start_seconds,
            instance_cpus=[list(instance.cpus) for instance in run.launch.instances],
            timeline=turns.timeline if busy else [],
            utilisation={cpu: min(1.0, seconds / sum(turns.seconds)) for cpu, seconds in busy.items()},
        )
        if (proof := runner.proof) is None:
            return sample
        generated = proof.work.generation
        return replace(
            sample,
            applied=proof.summary(),
            reaches_onednn=proof.reaches_onednn,
            operators=run.operators or {},
            warnings=runner.warnings,
            error=proof.work.accuracy_error,
            fast_path=proof.fast_path,
            survey=proof.survey,
            unit=proof.work.unit,
            batch=sample.batch if proof.work.unit == "sample" else None,
            first_token=generated.first_token if generated else None,
            same_text=generated.same_text if generated else None,
        )

"""Simulated processes under the code that times real steps: its turns, stopping rule and resident reference."""

import math
from itertools import accumulate
from types import SimpleNamespace

from tests.machines import EVERYTHING, machine
from tuner._host.host import Host
from tuner._measure.job import Job
from tuner._measure.pairing.interleaved import Interleaved
from tuner._measure.scenarios import scenario_of
from tuner._worker.protocol import Ran

STEPS_JOB = Job("workload", "python", "/", "infer", "mlp", "mlp")
STEP_SECONDS = 0.02


class SimulatedSession:
    """A process keeps the speed that it starts with: its own noise, a stall, a cold cache. Each turn adds more."""

    can_be_sliced, is_idle = False, True

    def __init__(self, simulated, plan, memory):
        self.machine, self.plan, self.ready, self.phases = simulated, plan, [], {"import": 0}
        self.step_seconds = self._own = STEP_SECONDS * simulated.run(plan.settings) / simulated.slowness()
        self.launch = SimpleNamespace(
            memory=memory, is_open=True, started_at=0, instances=[], look=lambda: None, log=lambda: ""
        )

    def wait_until_built(self):
        pass

    def start(self, patience, may_observe_early):
        self.ready = [SimpleNamespace(samples=1, training=False)]

    def warm_up(self, patience):
        pass

    def take_turn(self, turns, seconds, patience):
        simulated = self.machine
        step = self._own * simulated.slowness() * math.exp(simulated.random.gauss(0, simulated.noise))
        steps = math.ceil(seconds / step)
        ends = list(accumulate([step] * steps, initial=simulated.now))
        simulated.now = ends[-1]
        return turns.add([Ran(steps, list(zip(ends, range(steps + 1), strict=True)), [step] * steps)], lockstep=False)

    def prove(self, patience, survey):
        work = SimpleNamespace(accuracy_error=None, generation=None, unit="sample")
        return SimpleNamespace(summary=dict, reaches_onednn=None, work=work, fast_path=None, survey=None), ()

    def profile(self, patience):
        return {}

    def close(self):
        pass


class SimulatedSteps(Interleaved):
    HOST = Host("simulated", machine([[2]]), EVERYTHING)
    slots, group_size = 1, 4

    def __init__(self, simulated, memory=0):
        super().__init__(scenario_of(STEPS_JOB), self.HOST, math.inf)
        self._memory = memory
        self.machine, self.measure, self.measure_group = simulated, self.interleave, self.interleave_group

    def _open(self, plan, deadline):
        return SimulatedSession(self.machine, plan, self._memory)

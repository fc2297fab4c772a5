"""One measurement on real processes, without a study around it."""

import contextlib
import os
import sys
from pathlib import Path

from tests.helpers import write
from tuner._measure.interface import Request
from tuner._measure.job import Job
from tuner._measure.local import LocalMeasurer
from tuner._measure.scenarios import scenario_of
from tuner._space.narrow import narrow
from tuner._space.spec import SpaceSpec, read_space, with_overrides


def program(code, *arguments, **fields):
    # The import makes many objects and no garbage.
    imports = "import gc; gc.disable(); import os, sys, time, torch; gc.freeze(); gc.enable()"
    text = f"{imports}\nfrom torch import nn\n{code}"
    command = (sys.executable, write("program.py", text), *arguments)
    return Job("steps", sys.executable, os.getcwd(), command=command, **fields)


def measure(job, *assignments, host=None, cutoff=1e-3, space=None, **request):
    """The last value of each list, beside the baseline. The cutoff ends it after two rounds."""
    host = host or scenario_of(job).survey()
    names = {word[1:-1] for word in job.command if word.startswith("{")}
    spec = read_space(Path(space)) if space else SpaceSpec()
    space = narrow(with_overrides(spec, assignments, names), scenario_of(job).context(host), {})
    settings = space.resolve({name: axis.values[-1] for name, axis in space.axes.items()})
    with contextlib.closing(LocalMeasurer(job, host)) as measurer:
        return measurer.measure(Request(space.plan(settings), space.baseline_plan, cutoff=cutoff, **request))


def applied(measurement):
    assert measurement.failure is None, f"{measurement.failure}\n{measurement.log}"
    return measurement.sample.applied

"""What a Pod runs, which is the image's ENTRYPOINT and then the container's `args`."""

import subprocess
from dataclasses import replace

import pytest
import yaml

from tests.helpers import write
from tests.simulation import Machine, SimulatedMeasurer, simulate, space_of
from tuner._deploy.formats import FORMATS
from tuner._deploy.formats.docker import LAUNCHER


@pytest.mark.parametrize("entrypoint", [[], ["env", "PREPARED=yes"]])
@pytest.mark.parametrize("binding", [{}, {"OMP_PROC_BIND": "close"}], ids=["directly", "through the launcher"])
def test_the_command_runs_behind_the_images_entrypoint(entrypoint, binding):
    result, _ = simulate(space_of({"A": [1, 2]}, {"A": 1}), SimulatedMeasurer(Machine(lambda each: 1 / each["A"])), 3)
    job = replace(result.job, command=("sh", write("job.sh", "echo ran $PREPARED")))
    result = replace(result, job=job, plan=replace(result.plan, env=result.plan.env | binding))
    (container,) = yaml.safe_load(FORMATS["k8s"](result))["spec"]["template"]["spec"]["containers"]
    words = [*container.get("command", entrypoint), *container.get("args", [])]
    assert (LAUNCHER in words) == bool(binding)
    launcher = write("launch.sh", FORMATS["sh"](result))
    printed = subprocess.check_output([launcher if word == LAUNCHER else word for word in words], text=True)
    assert printed.split() == (["ran", "yes"] if entrypoint else ["ran"])

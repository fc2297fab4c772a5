"""`make run`, with stand-ins for pip and for tune."""

import os
import subprocess

import pytest

from tests.helpers import REPOSITORY, lines_of, needs, write

pytestmark = needs("make")


def make_run(refused):
    """pip fails if its arguments hold that word, and otherwise notes them."""
    write("pyproject.toml", "")
    pip = f'case "$*" in *{refused}*) exit 1;; esac; echo "$*" >> installed'
    for name, script in (("python", ""), ("pip", pip), ("tune", "echo studied")):
        os.chmod(write(f".venv/bin/{name}", f"#!/bin/sh\n{script}\n"), 0o755)
    command = ["make", "-s", "-f", REPOSITORY / "Makefile", "run"]
    return subprocess.run(command, env=os.environ | {"MAKEFLAGS": ""}, capture_output=True, text=True)


@pytest.mark.parametrize("has_wheel", [True, False])
def test_it_runs_with_openvino_where_that_has_a_wheel_and_says_so_where_not(has_wheel):
    done = make_run("nothing" if has_wheel else "openvino")
    assert done.returncode == 0 and "studied" in done.stdout
    assert done.stdout.endswith("tune --target train --trials 50\n")
    assert ("openvino]" in lines_of("installed")[-1]) == has_wheel
    assert ("without that backend" in done.stdout) != has_wheel


def test_it_stops_if_tune_itself_cannot_be_installed():
    done = make_run("editable")
    assert done.returncode and "studied" not in done.stdout and not os.path.exists(".venv/.run")

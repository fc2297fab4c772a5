"""Exports, read by their real consumers."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import dotenv
import pytest
import yaml

from tests.helpers import (
    CPUS,
    METRIC,
    TUNE,
    environment,
    is_alive,
    knob_study,
    lines_of,
    needs,
    needs_two_cpus,
    tune,
    tune_json,
    wait_until,
    write,
)
from tuner._deploy import envfile
from tuner._host.sysfs import parse_list

AWKWARD = "a b $(touch hacked) 'c' \"d\" 100% \\ {mode}"
REPORT = (
    "import json, os, sys; "
    "os.write(1, json.dumps([sorted(os.sched_getaffinity(0)), dict(os.environ), sys.argv[1:]]).encode() + b'\\n')"
)
pytestmark = needs_two_cpus


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A finished study whose winner has two ranks, a plain variable, an awkward one and an argument."""
    folder = tmp_path_factory.mktemp("deploy")
    awkward = json.dumps(AWKWARD)
    space = f"[settings]\ninstances_per_socket = [1, 2]\nallocator = 'glibc_tuned'\n[env]\nPOOL = 4\nNOTE = {awkward}\n"
    write(folder / "s.toml", f"{space}[args]\nmode = {awkward}")
    script = "echo cost: $((4 / TUNE_INSTANCES))"
    result = tune_json("--space", "s.toml", "--data-parallel", *METRIC, "--", "sh", "-c", script, "{mode}", cwd=folder)
    assert result["verdict"] == "faster" and "NOTE cannot be written portably" in " ".join(result["warnings"])
    return folder / Path(result["env_file"]).parent


def export(study, name):
    return tune("export", "--format", name, cwd=study.parent.parent).stdout


@pytest.fixture(params=["tune run", "dash", "bash"])
def launcher(request, study):
    return (
        [*TUNE, "run", study / "best.env", "--"]
        if request.param == "tune run"
        else [request.param, study / "launch.sh"]
    )


def test_the_env_file_reads_the_same_everywhere(study):
    file = study / "best.env"
    as_docker_reads = dict(line.split("=", 1) for line in lines_of(file) if not line.startswith("#"))
    assert as_docker_reads["POOL"] == "4" and "Needs tune run: instances_per_socket=2" in file.read_text()
    assert dotenv.dotenv_values(file) == as_docker_reads
    for shell in ("bash", "dash"):
        command = [shell, "-c", 'set -a; . "$0"; exec "$@"', file, sys.executable, "-c", REPORT]
        assert json.loads(subprocess.check_output(command))[1].items() >= as_docker_reads.items()
    assert not Path("hacked").exists()


def test_a_launcher_gives_each_instance_its_cpus_rank_and_exact_values(launcher):
    arguments = ["x{mode}", '{"a": 1}', "{{mode}}", "${mode}"]
    inherited = environment({"MKL_NUM_THREADS": "7", "KEPT": "yes"})
    printed = subprocess.check_output([*launcher, sys.executable, "-c", REPORT, *arguments], env=inherited)
    reports = sorted(map(json.loads, printed.splitlines()), key=lambda report: report[1]["RANK"])
    assert len(reports) >= 2 and set(reports[0][0]).isdisjoint(reports[1][0])
    for rank, (cpus, env, argv) in enumerate(reports):
        assert (env["RANK"], env["WORLD_SIZE"], env["OMP_NUM_THREADS"]) == (
            str(rank),
            str(len(reports)),
            str(len(cpus)),
        )
        assert (env["NOTE"], env["KEPT"], env.get("MKL_NUM_THREADS")) == (AWKWARD, "yes", None)
        assert argv == ["x" + AWKWARD, '{"a": 1}', "{mode}", "${mode}"]
    assert not Path("hacked").exists()


def test_a_launcher_fills_in_values_that_need_no_quotes(launcher):
    printed = subprocess.check_output([*launcher, "echo", "--pool={POOL}", "{allocator}/{POOL}.log"], text=True)
    assert set(printed.splitlines()) == {"--pool=4 glibc_tuned/4.log"}


def test_when_one_instance_dies_the_rest_stop_and_its_code_is_returned(launcher):
    script = "if [ $RANK = 0 ]; then echo $$ > pid; exec sleep 600; fi; until [ -s pid ]; do sleep 0.05; done; exit 7"
    assert subprocess.run([*launcher, "sh", "-c", script], timeout=60).returncode == 7
    assert not is_alive(lines_of("pid")[0])


def test_signals_are_forwarded(launcher):
    script = "trap 'echo $RANK >> stopped; exit 0' TERM; echo $RANK >> started; while :; do sleep 0.05; done"
    process = subprocess.Popen([*launcher, "sh", "-c", script])
    wait_until(lambda: len(lines_of("started")) >= 2)
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 0
    assert sorted(lines_of("stopped")) == sorted(lines_of("started"))


def test_a_mask_that_is_too_narrow_is_refused(launcher):
    done = subprocess.run(["taskset", "-c", str(CPUS[0]), *launcher, "true"], capture_output=True, text=True)
    assert done.returncode and "do not fit" in done.stderr


def test_one_instance_is_execed_inside_a_narrowed_mask():
    write("one.env", "TUNE_PINNED=true\nOMP_NUM_THREADS=1")
    script = "echo $$; grep Cpus_allowed_list /proc/self/status; exit 5"
    process = subprocess.Popen(
        ["taskset", "-c", str(CPUS[-1]), *TUNE, "run", "one.env", "--", "sh", "-c", script], stdout=subprocess.PIPE
    )
    assert process.communicate()[0].decode().split() == [str(process.pid), "Cpus_allowed_list:", str(CPUS[-1])]
    assert process.returncode == 5


def test_an_env_file_is_read_as_people_edit_it():
    text = (
        "\ufeff# note\r\nexport A=1\r\n\r\n B = 'x # y' # why\r\nC=\"say "
        '\\"hi\\""\r\nD=a#b # c\r\nE=\r\nTUNE_DTYPE=BFloat16'
    )
    Path("edited.env").write_bytes(text.encode())
    expected = {"A": "1", "B": "x # y", "C": 'say "hi"', "D": "a#b", "E": "", "TUNE_DTYPE": "bf16"}
    assert envfile.read(Path("edited.env")).plan.env == expected


@pytest.mark.parametrize(
    ("text", "message"), [("A='open", "line 1"), ("TUNE_PINED=true", "'TUNE_PINNED'"), ("TUNE_SMT=maybe", "TUNE_SMT")]
)
def test_a_damaged_env_file_is_refused(text, message):
    assert message in tune("run", write("bad.env", text), "--", "true", code=2).stderr


def test_a_library_is_looked_up_on_the_host():
    from tuner._host.libraries import find_libraries

    if not (here := find_libraries().get("jemalloc")):
        pytest.skip("jemalloc is not installed")
    write("moved.env", "LD_PRELOAD=/another/host/libjemalloc.so.2")
    assert os.path.realpath(here) in tune("run", "moved.env", "--", "cat", "/proc/self/maps").stdout


@needs("systemd-analyze")
def test_systemd_accepts_the_unit(study):
    write("tuned.service", export(study, "systemd"))
    done = subprocess.run(["systemd-analyze", "verify", "./tuned.service"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_json_and_kubernetes_hold_the_variables(study):
    assert json.loads(export(study, "json"))["env"]["NOTE"] == AWKWARD
    (container,) = yaml.safe_load(export(study, "k8s"))["spec"]["containers"]
    assert {"name": "NOTE", "value": AWKWARD.replace("$", "$$")} in container["env"]
    assert container["resources"]["requests"] == container["resources"]["limits"]
    assert int(container["resources"]["requests"]["cpu"]) >= 2


@needs("mpirun")
def test_the_mpirun_line_gives_disjoint_ranks(study):
    mpirun = export(study, "slurm").partition("would be: ")[2].partition(' "$@"')[0].split()
    root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_oob_tcp_if_include": "lo"}
    printed = subprocess.check_output(
        [*mpirun, "grep", "Cpus_allowed_list", "/proc/self/status"], env=environment(root), text=True
    )
    first, second, *_ = map(parse_list, printed.splitlines())
    assert first and second and first.isdisjoint(second)


def test_verify_passes_then_names_differences_and_fails_once_the_gain_is_gone():
    file = tune_json(*knob_study())["env_file"]
    assert "About to run, many times: sh job.sh" in tune("verify", file).stdout
    write("job.sh", "echo cost: 3")
    failed = tune("verify", file, code=1, prefix=["taskset", "-c", str(CPUS[0])]).stdout
    assert "the gain is gone" in failed and f"CPUs: {len(CPUS)} when tuned, 1 here" in failed

"""Exports, read by their real consumers."""

import getpass
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import dotenv
import kubernetes_validate
import pytest
import yaml

from tests.browser import check_report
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
from tuner._deploy.formats.preamble import preamble
from tuner._host.libraries import find_libraries
from tuner._space.plan import LaunchPlan

AWKWARD = "a b $(touch hacked) 'c' \"d\" 100% \\ {mode}"
# Open MPI's own variables would make the line too long to pass its pipes in one piece.
REPORT = (
    "import json, os, sys; env = {k: v for k, v in os.environ.items() if not k.startswith(('OMPI_', 'PMIX_'))}; "
    "os.write(1, json.dumps([sorted(os.sched_getaffinity(0)), env, sys.argv[1:]]).encode() + b'\\n')"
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
    inherited = environment({"MKL_NUM_THREADS": "7", "KEPT": "yes", "LRU_CACHE_CAPACITY": "8"})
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
        assert env["LRU_CACHE_CAPACITY"] == "8"
        assert argv == ["x" + AWKWARD, '{"a": 1}', "{mode}", "${mode}"]
    assert not Path("hacked").exists()


def test_a_launcher_fills_in_values_that_need_no_quotes(launcher):
    printed = subprocess.check_output([*launcher, "echo", "--pool={POOL}", "{allocator}/{POOL}.log"], text=True)
    assert set(printed.splitlines()) == {"--pool=4 glibc_tuned/4.log"}


def test_when_one_instance_dies_the_rest_stop_and_its_code_is_returned(launcher):
    script = "if [ $RANK = 0 ]; then echo $$ > pid; exec sleep 600; fi; until [ -s pid ]; do sleep 0.05; done; exit 7"
    done = subprocess.run([*launcher, "sh", "-c", script], timeout=60, capture_output=True, text=True)
    assert (
        done.returncode == 7
        and done.stderr.count("instance ") == 1
        and "instance 1 of 2 exited with code 7" in done.stderr
    )
    assert not is_alive(lines_of("pid")[0])


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_launcher_leaves_neither_its_instances_nor_their_workers(launcher, kill):
    script = "setsid sleep 600 & away=$!; sleep 600 & echo $$ $away $! >> pids; wait"
    with subprocess.Popen([*launcher, "sh", "-c", script], env=environment(), start_new_session=True) as running:
        wait_until(lambda: len(lines_of("pids")) == 2)
        kill(running.pid, signal.SIGKILL)
        assert wait_until(lambda: not any(map(is_alive, Path("pids").read_text().split())), 10)


def test_a_launcher_clears_only_its_own_variables_and_mallocs_tunables(launcher):
    tunables = "glibc.malloc.arena_max=1:glibc.rtld.optional_static_tls=2048"
    env = environment() | {"TUNE_RESULT_DIR": "ray", "TUNE_DTYPE": "bf16", "GLIBC_TUNABLES": tunables}
    script = "echo $TUNE_RESULT_DIR ${TUNE_DTYPE-unset} $GLIBC_TUNABLES"
    seen = subprocess.check_output([*launcher, "sh", "-c", script], env=env, text=True)
    assert seen.startswith("ray unset glibc.rtld.optional_static_tls=2048:glibc.malloc.mmap_max=0:")
    assert "arena_max" not in seen


def test_signals_are_forwarded(launcher):
    script = "trap 'echo $RANK >> stopped; exit 0' TERM; echo $RANK >> started; while :; do sleep 0.05; done"
    process = subprocess.Popen([*launcher, "sh", "-c", script])
    wait_until(lambda: len(lines_of("started")) >= 2)
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 0
    assert sorted(lines_of("stopped")) == sorted(lines_of("started"))


def test_after_sigterm_a_slow_instance_may_finish(launcher):
    script = (
        "trap '[ $RANK = 0 ] && exit 1; sleep 6; echo >> saved; exit 0' TERM; echo >> up; while :; do sleep 0.05; done"
    )
    process = subprocess.Popen([*launcher, "sh", "-c", script])
    wait_until(lambda: len(lines_of("up")) >= 2)
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 1 and lines_of("saved")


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


def test_a_library_is_looked_up_on_the_host():
    if not (here := find_libraries().get("jemalloc")):
        pytest.skip("jemalloc is not installed")
    write("moved.env", "LD_PRELOAD=/another/host/libjemalloc.so.2")
    assert os.path.realpath(here) in tune("run", "moved.env", "--", "cat", "/proc/self/maps").stdout


@needs("systemd-analyze")
def test_systemd_accepts_the_unit(study):
    write("tuned.service", export(study, "systemd"))
    done = subprocess.run(["systemd-analyze", "verify", "./tuned.service"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
@needs("systemd-analyze")
def test_systemd_accepts_a_relative_program_and_the_unit_names_its_user():
    Path(write("job.sh", '#!/bin/sh\necho "cost: $((10 - $1))"')).chmod(0o755)
    tune("--set", "knob=1,5", *METRIC, "--", "./job.sh", "{knob}")
    unit = write("tuned.service", tune("export", "--format", "systemd").stdout)
    done = subprocess.run(["systemd-analyze", "verify", f"./{unit}"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and f"User={getpass.getuser()}" in lines_of(unit)


def test_json_holds_the_variables_and_kubernetes_gets_a_valid_job(study):
    assert json.loads(export(study, "json"))["env"]["NOTE"] == AWKWARD
    job = yaml.safe_load(export(study, "k8s"))
    kubernetes_validate.validate(job, "1.33", strict=True)
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert (job["kind"], pod["restartPolicy"], container["volumeMounts"][0]["mountPath"]) == (
        "Job",
        "Never",
        "/dev/shm",
    )
    assert {"name": "NOTE", "value": AWKWARD.replace("$", "$$")} in container["env"]
    assert container["resources"]["requests"] == container["resources"]["limits"]
    assert int(container["resources"]["requests"]["cpu"]) >= 2
    pod["restartPolicy"] = ["Never"]
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job, "1.33", strict=True)


@pytest.fixture
def preloading():
    """A study whose winner preloads tcmalloc."""
    if not (library := find_libraries().get("tcmalloc")):
        pytest.skip("tcmalloc is not installed")
    write("s.toml", "[settings]\nallocator = ['system', 'tcmalloc']")
    tune(
        "--study",
        "s",
        "--space",
        "s.toml",
        *METRIC,
        "--",
        "sh",
        "-c",
        'echo "cost: $((${LD_PRELOAD:+1}1 > 1 ? 1 : 2))"',
    )
    return library


def test_an_image_gets_the_library_from_its_own_packages(preloading):
    assert "--no-install-recommends libtcmalloc-minimal4" in tune("export", "--format", "docker").stdout
    for name in ("docker", "k8s", "systemd"):
        exported = tune("export", "--format", name).stdout
        assert "launch.sh" in exported and preloading not in exported


def test_the_launcher_takes_no_debug_library_for_a_missing_one(preloading):
    launcher = Path("studies/s/launch.sh").read_text().replace(preloading, "/another/host/libtcmalloc_minimal.so.4")
    write("own/lib/libtcmalloc_debug.so", "")
    Path(write("own/bin/show", "#!/bin/sh\necho $LD_PRELOAD")).chmod(0o755)
    done = subprocess.run(["bash", write("moved.sh", launcher), "own/bin/show"], capture_output=True, text=True)
    assert (os.path.realpath(done.stdout.strip()), done.stderr) == (os.path.realpath(preloading), "")


def test_a_program_that_never_calls_apply_is_told():
    code = "import torch; {}; torch.nn.Linear(2, 2)(torch.ones(2))"
    run = ["run", write("model.env", "TUNE_BACKEND=packed"), "--", sys.executable, "-c"]
    assert "never calls tuner.apply" in tune(*run, code.format("pass")).stderr
    assert not tune(*run, code.format("import tuner")).stderr


@needs("mpirun")
def test_the_mpirun_line_gives_ranks_on_disjoint_cpus(study):
    script, _, last = export(study, "slurm").rpartition("exec srun")
    write("job.sh", script + re.search("^# (exec mpirun.*)", script, re.MULTILINE)[1])
    root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_oob_tcp_if_include": "lo"}
    printed = subprocess.check_output(["sh", "job.sh", sys.executable, "-c", REPORT], env=environment(root))
    first, second, *_ = reports = sorted(map(json.loads, printed.splitlines()), key=lambda report: report[1]["RANK"])
    assert set(first[0]).isdisjoint(second[0]) and "--export=ALL" in last
    assert (second[1]["RANK"], second[1]["WORLD_SIZE"], second[1]["POOL"]) == ("1", str(len(reports)), "4")


def test_verify_passes_then_names_differences_and_fails_once_the_gain_is_gone():
    file = tune_json(*knob_study())["env_file"]
    assert "About to run, many times: sh job.sh" in tune("verify", file).stdout
    write("job.sh", "echo cost: 3")
    failed = tune("verify", file, code=1, prefix=["taskset", "-c", str(CPUS[0])]).stdout
    assert "the gain is gone" in failed and f"CPUs: {len(CPUS)} when tuned, 1 here" in failed


def test_the_report_of_several_instances_holds_on_a_phone(study):
    check_report(study.parent.parent)


def test_slurm_is_told_the_tasks_of_a_node_as_lightning_needs(study):
    assert "#SBATCH --ntasks-per-node=2\n" in export(study, "slurm")


def test_an_image_keeps_its_entrypoint_and_its_user(preloading):
    lines = [line for line in tune("export", "--format", "docker").stdout.splitlines() if not line.startswith("#")]
    assert [line.split()[0] for line in lines] == ["ARG", "RUN", "USER", "RUN", "USER", "RUN", "COPY", "CMD"]
    assert json.loads(lines[-1].removeprefix("CMD"))[:3] == ["/bin/sh", "/opt/tune/launch.sh", "sh"]
    note, check = (line.removeprefix("RUN ").replace("/tmp/", "./") for line in (lines[1], lines[5]))
    assert subprocess.run(f"{note}; {check}", shell=True).returncode == 0
    write("user-before-tune", "4321")
    assert "RUN_AS=4321" in subprocess.run(check, shell=True, capture_output=True, text=True).stderr


def test_an_accented_value_reaches_the_program_under_an_ascii_locale():
    Path("accents.env").write_bytes("A=café\nTUNE_ARG_b=naïve".encode())
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*TUNE, "run", "accents.env", "--", "sh", "-c", "echo $A {b}"]
    assert subprocess.check_output(command, env=environment(locale)).decode() == "café naïve\n"


def test_without_a_home_the_hook_is_unpacked_once(tmp_path):
    script = write("launch.sh", preamble(envfile.Deployment(LaunchPlan(hooked=True))) + 'exec "$@"')
    env = os.environ | {"XDG_CACHE_HOME": "/proc/nowhere", "TMPDIR": str(tmp_path)}
    places = {subprocess.check_output(["sh", script, "printenv", "TUNE_HOOK"], env=env, text=True) for _ in range(2)}
    assert [f"{path}\n" for path in tmp_path.glob("t*/*")] == list(places)

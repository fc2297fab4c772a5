"""Studies of opaque commands, on real processes."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import METRIC, is_alive, knob_study, lines_of, needs_two_cpus, stored_trials, tune, tune_json, write


def test_a_study_finds_confirms_and_exports_the_best_value():
    result = tune_json(*knob_study())
    assert (result["verdict"], result["settings"]) == ("faster", {"knob": 5})
    assert result["speedup"]["estimate"] == pytest.approx(9 / 5)
    assert stored_trials("knob")[0].user_attrs["settings"] == {"knob": 1}
    assert tune("export").stdout == Path(result["env_file"]).read_text()
    assert tune("run", result["env_file"], "--", "echo", "{knob}").stdout == "5\n"


def test_maximize_turns_the_objective_round():
    result = tune_json("--maximize", *knob_study())
    assert (result["verdict"], result["settings"]) == ("no_gain", {"knob": 1})


def test_failures_are_recorded_never_win_and_leave_no_process():
    script = """case $1 in
        2) echo cost: 1; exit 3 ;;
        3) setsid sleep 600 & echo $! >> pids; sleep 600 ;;
        4) echo cost: nan ;;
        5) kill -9 $$ ;;
        6) exit 0 ;;
        7) echo 'OMP: Error #15: Initializing libiomp5.so'; kill -ABRT $$ ;;
        *) echo cost: 5 ;;
    esac"""
    result = tune_json("--trial-timeout", "1s", *knob_study(script, list(range(1, 8)), in_place=True))
    causes = {
        t.user_attrs["settings"]["knob"]: t.user_attrs.get("failure", "").partition(":")[0]
        for t in stored_trials("knob")
    }
    assert causes == {1: "", 2: "crash", 3: "timeout", 4: "metric", 5: "memory", 6: "metric", 7: "openmp"}
    assert (result["verdict"], result["trials"]["failed"]) == ("no_gain", 6)
    assert not is_alive(lines_of("pids")[0])
    assert any("Error #15" in log.read_text() for log in Path("studies/knob/logs").iterdir())


def test_a_failing_baseline_stops_at_once_and_can_be_mended():
    failed = tune(*knob_study("echo ran >> runs; echo no such dataset >&2; exit 7", in_place=True), code=1)
    assert "| no such dataset" in failed.stderr and "code 7" in failed.stderr
    assert lines_of("runs") == ["ran"]
    assert tune_json(*knob_study())["verdict"] == "faster"


def test_exiting_at_once_does_not_win_on_wall_time():
    write("s.toml", "[args]\nknob = [1, 2]")
    script = "[ {knob} = 2 ] || { sleep 0.5; echo trained; }"
    result = tune_json("--space", "s.toml", "--", "sh", "-c", script)
    assert result["verdict"] == "no_gain"
    assert "implausible" in result["warnings"][0]


def test_a_baseline_whose_first_run_fills_a_cache_is_not_implausible():
    script = "mkdir .cache 2>/dev/null && { : > .cache/built; seq 9; sleep 0.5; }; echo done"
    assert tune_json("--trials", 1, "--", "sh", "-c", script)["trials"]["complete"] == 1


def test_a_timeout_that_holds_one_run_is_kept_and_says_how_long_to_allow():
    result = tune_json("--in-place", "--timeout", "9s", "--", "sh", "-c", "sleep 3; echo >> finished")
    assert not result["conclusive"] and "allow it --timeout" in result["reason"] and len(lines_of("finished")) < 3
    assert "--timeout ran out" in tune("--timeout", "3s", "--", "sleep", "60", code=1).stderr


def test_a_changing_unit_is_refused():
    assert "unit changes" in tune(*knob_study("[ $1 = 1 ] && echo cost: 1.2 s || echo cost: 900 ms"), code=2).stderr


def test_binary_output_in_bulk_does_not_block_a_trial():
    script = 'head -c 30000000 /dev/zero | tr "\\0" "\\377"; echo; echo cost: 3'
    assert tune_json("--trials", 1, *knob_study(script))["trials"]["complete"] == 1
    assert Path("studies/knob/logs/0.log").stat().st_size < 300_000


def test_inherited_tuning_variables_reach_only_the_baseline_and_secrets_no_export():
    write("s.toml", "[env]\nOMP_NUM_THREADS = [1, 2]")
    script = 'echo "${OMP_NUM_THREADS-unset} ${MKL_NUM_THREADS-unset} $TOKEN" >> seen; echo cost: 1'
    result = tune_json(
        "--in-place",
        "--space",
        "s.toml",
        *METRIC,
        "--",
        "sh",
        "-c",
        script,
        env={"MKL_NUM_THREADS": "9", "TOKEN": "hunter2"},
    )
    assert set(lines_of("seen")) - {"unset unset hunter2"} == {"unset 9 hunter2", "1 unset hunter2", "2 unset hunter2"}
    assert "hunter2" not in Path(result["env_file"]).read_text()


def test_ray_tunes_variables_and_glibcs_other_tunables_reach_every_trial():
    write("s.toml", "[settings]\nallocator = ['system', 'glibc_tuned']")
    tls = "glibc.rtld.optional_static_tls=2048"
    env = {"TUNE_RESULT_DIR": "ray", "GLIBC_TUNABLES": f"glibc.malloc.arena_max=1:{tls}"}
    script = "echo $TUNE_RESULT_DIR $GLIBC_TUNABLES >> seen; echo cost: 1"
    tune("--in-place", "--space", "s.toml", *METRIC, "--", "sh", "-c", script, env=env)
    assert all(line.startswith(f"ray {tls}") for line in lines_of("seen"))
    assert {"arena_max" in line for line in lines_of("seen")} == {True, False}


def test_memory_over_the_limit_cannot_win():
    write("s.toml", "[args]\nmegabytes = [1, 20, 200]")
    script = "import sys; n = int(sys.argv[1]); held = b'x' * (n << 20); print('cost:', 1 / n)"
    result = tune_json(
        "--space", "s.toml", "--max-memory", "100M", *METRIC, "--", sys.executable, "-S", "-c", script, "{megabytes}"
    )
    assert result["settings"] == {"megabytes": 20}


@needs_two_cpus
def test_several_copies_need_the_users_word_and_one_death_fails_the_trial():
    write("s.toml", "[settings]\ninstances_per_socket = 2")
    study = ["--space", "s.toml", *METRIC, "--", "sh", "-c", "[ $TUNE_INSTANCE = 0 ] && echo cost: 1"]
    assert "--data-parallel" in tune(*study, code=2).stderr
    assert tune_json("--target", "infer", *study)["trials"] == {"complete": 1, "pruned": 0, "failed": 1}


def test_compare_and_sweep_give_speedups_over_the_first_row():
    work = knob_study()[2:]
    rows = tune_json("compare", "slow:knob=1", "quick:knob=5", *work)["rows"]
    assert [(row["name"], round(row["speedup"]["estimate"], 3)) for row in rows] == [("slow", 1), ("quick", 1.8)]
    assert "Best: 5." in tune("sweep", "knob", "-o", "sweep.html", *work).stdout
    assert "Sweep of knob" in Path("sweep.html").read_text()


@needs_two_cpus
def test_a_thread_sweep_gives_efficiency():
    script = "echo cost: $((2 + 4 / OMP_NUM_THREADS))"
    rows = tune_json("sweep", "threads_per_instance=1,2", *METRIC, "--", "sh", "-c", script)["rows"]
    assert rows[1]["efficiency"] == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "trian"], "Did you mean 'train'"),
        (["--target", "train", "--trails", "5"], "--trials"),
        (["--target", "train", "--set", "dtpye=bf16"], "Did you mean 'dtype'"),
        (["--target", "train", "--workload", "resnet5O"], "Did you mean 'resnet50'"),
        (["--target", "train", "--space", "absent.toml"], "absent.toml: cannot be read"),
        (["--target", "train", "--timeout", "soon"], "not a duration"),
        (["--target", "train", "--python", "absent"], "not a program"),
        (["--target", "train", "--workload", "mlp", "--set", "dtype=int8"], "int8 is for inference"),
        (["--metric", "cost", "--", "true"], "needs a group"),
        (["--", "echo", "{batch_size}"], "nothing fills"),
        (["compare", "a:isa=ADVANCED_SIMD", "b:isa=AVX2", "--", "true"], "this CPU lacks it"),
        (["compare", "a:Threads-Per-Instance=1,1,default", "--", "true"], "one value"),
        (["exprot"], "Did you mean 'export'"),
        (["export"], "no study yet"),
    ],
)
def test_a_mistake_gets_one_message_before_any_trial(arguments, message):
    assert message in tune(*arguments, code=2).stderr
    assert not Path("studies").exists()


def test_a_dry_run_shows_the_space_and_runs_nothing():
    shown = tune_json("--dry-run", "--target", "train")
    assert shown["space"]["backend"][0] == "eager" and shown["estimated_seconds"] > 0
    assert any(out["name"] == "loader_workers" for out in shown["left_out"])
    assert not Path("studies").exists()


def run_main(setup, *arguments):
    script = f"import sys, atexit; from tuner._cli.main import main; {setup}; main()"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "heavy"),
    [
        (["--help"], {"optuna", "pandas", "torch"}),
        (["run", "-h"], {"pydantic", "rich", "numpy"}),
        (["--trials", "1", *METRIC, "--", "echo", "cost: 1"], {"sklearn.base", "torch"}),
    ],
)
def test_start_up_imports_nothing_heavy(arguments, heavy):
    done = run_main("atexit.register(lambda: print(*sys.modules))", *arguments)
    imported = set(done.stdout.split())
    assert done.returncode == 0 and "click" in imported and not heavy & imported


def test_off_linux_it_says_so():
    assert "needs Linux" in run_main("sys.platform = 'darwin'", "hardware").stderr


def test_set_alone_fills_a_placeholder_and_verbose_logs_each_launch():
    done = tune("--verbose", "--set", "workers=0,1", "--trials", 2, *METRIC, "--", "echo", "cost: 1{workers}")
    assert "starting 1 instance(s) with" in done.stderr and "workers=0" in done.stderr


def test_a_failed_trial_has_one_number_in_the_progress_the_warning_and_its_log():
    command = "sh", "-c", "echo cost: 1{code}; exit {code}"
    write("space.toml", "[args]\ncode = [0, 3]")
    done = tune("--study", "s", "--space", "space.toml", *METRIC, "--", *command)
    assert "trial 1, code=3: failed" in done.stderr and "Trial 1: it exited with code 3" in done.stdout
    assert "cost: 13" in Path("studies/s/logs/1.log").read_text()

"""Turns a study's result into what is exported."""

import textwrap
from dataclasses import asdict, replace
from urllib.parse import urlsplit

from tuner._core.warnings import HOST_BUSY
from tuner._deploy.envfile import Deployment
from tuner._deploy.hook_archive import archive_path
from tuner._deploy.model_export import model_folders
from tuner._measure.job import Job
from tuner._measure.servers.address import PORT
from tuner._results.result import Result
from tuner._runtime.base.tolerance import TOLERANCE, Tolerance, is_lossy
from tuner._runtime.options import HOLD_THREADS
from tuner._space.catalog import CATALOG
from tuner._space.catalog.openmp import BINDING
from tuner._space.layout import place
from tuner._space.placeholders import fill
from tuner._space.plan import LaunchPlan
from tuner._space.space import INHERITED, THREADS
from tuner._space.values import render

_LAUNCHER = "tune run"
_HOOK = "the hook"
_USUAL_PORT = 8000
# A trial sees only the first steps, and a whole job may need more.
_MEMORY_HEADROOM = 1.5
_LEAST_MEGABYTES = 256
UNKNOWN_MEMORY = "# The memory that it needs is unknown, since it could not be read. Add your own request."
BATCH = "TUNE_BATCH_SIZE"


def deployment_of(result: Result) -> Deployment:
    host, defaults = result.host, asdict(Job("wall", "", ""))
    job = {
        name: value
        for name, value in asdict(result.job.for_storing()).items()
        if name == "mode" or (value != defaults[name] and name != "command")
    }
    baseline = {name: value for name, value in asdict(result.baseline).items() if value != asdict(LaunchPlan())[name]}
    record = {
        "study": result.study,
        **({} if result.filed_as == result.study else {"filed_as": result.filed_as}),
        "verdict": result.verdict,
        **({} if result.conclusive else {"conclusive": False}),
        **({"host_busy": True} if result.host_busy else {}),
        "speedup": {name: round(value, 3) for name, value in asdict(result.speedup).items()},
        "host": host.identity(),
        "settings": result.plan.settings,
        "limits": {name: value for name, value in asdict(result.limits).items() if value is not None},
        "job": job,
        "baseline": {name: value for name, value in baseline.items() if name != "settings"},
    }
    if (counting := result.baseline_sample.counting) and counting.work_seconds:
        record["run_seconds"] = round(counting.work_seconds + (result.baseline_sample.start_seconds or 0))
    batch, work = result.sample.batch, "a program of your own" if result.job.command else result.scenario.describe()
    notes: tuple[str, ...] = (
        f"Study {result.study}: {textwrap.shorten(work, 100, placeholder=' ...')}"
        + (f", batch {batch}" if batch else ""),
        _verdict(result),
        *[f"Warning: {HOST_BUSY}"] * result.host_busy,
        f"Hardware: {host.hardware.describe()}",
        f"Versions: {host.software.describe()}",
        *requirements(result),
    )
    if not result.winner and (broken := result.limits.broken_by(result.baseline_sample)):
        notes += (f"Warning: the baseline has {broken}.",)
    # A batch size that was not changed is part of the workload, not of the recommendation.
    env = {
        name: text for name, text in result.plan.env.items() if (name, text) != (BATCH, result.baseline.env.get(BATCH))
    }
    fast = result.winner and result.winner.sample.fast_path
    if fast and fast.tolerance != Tolerance(None, is_lossy=is_lossy(result.plan.env)).limit:
        env[TOLERANCE] = str(fast.tolerance)
    env |= {variable: str(folder) for variable, folder in model_folders(result).items()}
    libraries = {kind: host.software.libraries[kind] for kind in result.plan.preload}
    hook = str(archive_path(result.filed_as)) if result.plan.hooked else None
    layout = result.plan.layout
    if layout.instances_per_socket:
        layout = replace(layout, instances=len(place(layout, host.hardware)))
    return Deployment(replace(result.plan, env=env, layout=layout), libraries, record, notes, hook)


def _verdict(result: Result) -> str:
    if result.for_limits:
        return f"No confirmed gain, but the baseline has {result.for_limits}."
    if result.winner and result.earlier_basis:
        return f"Gain: {result.speedup}, as {result.earlier_basis}"
    if result.other_answers and result.plan == result.other_answers.plan:
        return f"Confirmed gain: {result.speedup}. Warning: these settings change the program's answers."
    if result.winner:
        return f"Confirmed gain: {result.speedup}"
    return f"{'No confirmed gain' if result.conclusive else 'The study was inconclusive'}: this is the baseline."


def needs(result: Result, name: str) -> str | None:
    """What it takes to apply a setting, beyond setting variables."""
    if name in result.plan.placeholders or name == INHERITED:
        return _LAUNCHER
    is_held = name in (THREADS, "OMP_NUM_THREADS") and HOLD_THREADS in result.plan.env
    if is_held or (result.plan.hooked and name in CATALOG and CATALOG[name].by_hook):
        return _HOOK
    return CATALOG[name].needs if name in CATALOG else None


def port_of(result: Result) -> int:
    return urlsplit(str(result.job.serve).replace(PORT, str(_USUAL_PORT))).port or _USUAL_PORT


def command_of(result: Result) -> list[str]:
    """With its placeholders, which a launcher fills, and its secrets masked. A server gets a port of its own."""
    words = result.job.for_storing().command or ("python", "your_script.py")
    return [word.replace(PORT, str(_USUAL_PORT)) if result.job.serve else word for word in words]


def through_launcher(result: Result, launcher: str) -> list[str]:
    """The command, behind launch.sh unless variables alone do all."""
    plan = result.plan
    if plan.layout.pinned or plan.hooked or plan.preload or plan.changes_model or plan.env.keys() & BINDING:
        return ["/bin/sh", launcher, *command_of(result)]
    return fill(command_of(result), plan.placeholders)


def memory_request(result: Result) -> int | None:
    """In MB. None where the memory is unknown."""
    memory = result.sample.memory
    return max(_LEAST_MEGABYTES, int(memory * _MEMORY_HEADROOM) >> 20) if memory else None


def requirements(result: Result) -> list[str]:
    """Which part of the gain the variables alone do not give."""
    lines = []
    for means in dict.fromkeys(filter(None, (needs(result, effect.name) for effect in result.effects))):
        effects = [effect for effect in result.effects if needs(result, effect.name) == means]
        named = (f"{e.name}={render(e.value)}" + (f" ({e.gain:.2f}x)" if e.gain else "") for e in effects)
        lines.append(f"Needs {means}: {', '.join(named)}.")
    for folder in model_folders(result).values():
        lines.append(
            f"The folder {folder.name} holds the model as it was measured. Keep it beside best.env or launch.sh."
        )
    if result.plan.hooked:
        lines.append("The hook is hook.zip, first on PYTHONPATH. tune run and launch.sh bring their own copy.")
    if result.winner and len(result.winner.sample.instance_cpus) > 1:
        lines.append("Without the launcher, one instance would use only its own share of the cores.")
    return lines or (["The variables alone give the whole gain; no launcher is needed."] if result.winner else [])

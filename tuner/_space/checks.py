"""Holds a process's proof against its plan."""

from collections.abc import Iterator

from tuner._core.errors import InputError
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._host.machine import Hardware
from tuner._runtime.base.sysfs import format_list
from tuner._runtime.options import HOLD_THREADS
from tuner._space.catalog import CATALOG
from tuner._space.plan import Instance, LaunchPlan
from tuner._space.proof import Proof
from tuner._space.values import Value, render


def lacking(plan: LaunchPlan, hardware: Hardware) -> str | None:
    """oneDNN would quietly take a cap above the CPU for its best level."""
    cap = dict(_asked(plan)).get("isa")
    return f"isa={cap} cannot be used here: this CPU lacks it" if cap and cap not in hardware.isa_levels else None


def mismatches(plan: LaunchPlan, instance: Instance, proof: Proof, *, memory_bound: bool) -> Iterator[str]:
    for name, value in _asked(plan):
        if (seen := CATALOG[name].check(value, proof)) is not None:
            culprit = [*proof.work.overrides, *_rewritten(plan, proof)] if name == "threads_per_instance" else []
            blame = f" (the script overrides it: {', '.join(culprit)})" if culprit else ""
            if proof.fast_path and proof.fast_path.refusal and name in ("backend", "dtype", "channels_last"):
                blame = f": {proof.fast_path.refusal}"
            yield f"asked for {name}={render(value)}, but the process ran with {seen}{blame}"
    yield from (f"the script overrides a variable: {change}" for change in _rewritten(plan, proof))
    if not proof.cpus <= set(instance.cpus):
        yield f"its threads ran on CPUs {format_list(proof.cpus)}, outside the planned {format_list(instance.cpus)}"
    if plan.clears_inherited and len(proof.cpus) == 1 and min(proof.threads, len(instance.cpus)) > 1:
        yield f"all its {proof.threads} threads were held to CPU {format_list(proof.cpus)}"
    if memory_bound and instance.numa_node is not None and proof.memory_nodes != [instance.numa_node]:
        yield f"its memory was not bound to node {instance.numa_node}"


def observations(instance: Instance, proof: Proof) -> Iterator[StudyWarning]:
    """What deserves a warning, though it breaks no plan."""
    if (fast := proof.fast_path) and fast.refusal:
        text = f"{fast.share or 0:.0%} of the model's time was on the fast path: {fast.refusal}."
        yield StudyWarning(WarningKind.FELL_BACK, text)
    worker_cpus = {cpu for mask in proof.child_masks for cpu in mask}
    if len(worker_cpus) == 1 and len(instance.cpus) > 1:
        yield StudyWarning(
            WarningKind.WORKERS_CONFINED,
            f"Under thread binding, all DataLoader workers were held to CPU {format_list(worker_cpus)}.",
        )


def _rewritten(plan: LaunchPlan, proof: Proof) -> list[str]:
    held = ("OMP_NUM_THREADS",) if HOLD_THREADS in plan.env else ()
    return [
        f"os.environ has {name}={proof.environment.get(name)!r} instead of {value!r}"
        for name, value in plan.env.items()
        if proof.environment.get(name) != value and not name.endswith(("PATH", "PRELOAD", *held))
    ]


def _asked(plan: LaunchPlan) -> Iterator[tuple[str, Value]]:
    """Read from the plan itself, so that an edited env file and a space's own variables are checked too."""
    for setting in CATALOG.values():
        if setting.variable in plan.env and not (
            setting.name == "channels_last" and plan.backend.chooses_memory_format
        ):
            try:
                value = setting.parse(plan.env[setting.variable])
            except InputError:
                continue
            if value != setting.default or setting.name == "dtype":
                yield setting.name, value
    for kind in plan.preload:
        yield ("openmp", "intel") if kind == "iomp" else ("allocator", kind)
    if CATALOG["allocator"].variables("glibc_tuned").items() <= plan.env.items():
        yield "allocator", "glibc_tuned"

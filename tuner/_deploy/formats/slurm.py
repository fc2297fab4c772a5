"""A batch script in which Slurm starts and binds the instances."""

from tuner._deploy.deployment import UNKNOWN_MEMORY, deployment_of, memory_request
from tuner._deploy.formats.preamble import preamble
from tuner._results.result import Result
from tuner._space.layout import place

_MEETING = """\
export MASTER_ADDR="${MASTER_ADDR:-127.0.0.1}" MASTER_PORT="${MASTER_PORT:-$((20000 + ${SLURM_JOB_ID:-0} % 10000))}"
"""


def _as_instance(number: str, count: str, *, ranks: bool) -> str:
    """All tasks are on one node, so local ranks are the same as global ones."""
    numbers = ("TUNE_INSTANCE", *("RANK", "LOCAL_RANK") * ranks)
    counts = ("TUNE_INSTANCES", *("WORLD_SIZE", "LOCAL_WORLD_SIZE") * ranks)
    variables = [*(f"{name}=${number}" for name in numbers), *(f"{name}=${count}" for name in counts)]
    return f"""sh -c 'export {" ".join(variables)}; exec "$@"' sh "$@\""""


def write(result: Result) -> str:
    deployment, plan, hardware = deployment_of(result), result.plan, result.host.hardware
    layout, places, ranks = plan.layout, place(plan.layout, hardware), plan.data_parallel
    tasks, cpus = len(places), min(len(places[0].cpus), hardware.budget)
    # Binding to cores would hand each task the SMT siblings that the trial did not have.
    shape = [
        f"--ntasks={tasks}",
        # Lightning refuses to start without it.
        f"--ntasks-per-node={tasks}",
        f"--cpus-per-task={cpus}",
        *["--threads-per-core=1"] * (layout.pinned and not layout.smt),
    ]
    memory = memory_request(result)
    options = ["--nodes=1", *shape, *([f"--mem={memory}M"] if memory else [])]
    if layout.instances_per_socket:
        options.append(f"--ntasks-per-socket={layout.instances_per_socket}")
    # srun otherwise repeats sbatch's --export, and so may drop every variable that is set here.
    srun = ["srun", "--export=ALL", *shape, "--cpu-bind=threads", "--kill-on-bad-exit=1"]
    srun += ["--mem-bind=local"] * layout.bind_memory
    mapping = f"ppr:{layout.instances_per_socket}:socket" if layout.instances_per_socket else "slot"
    unit = "--use-hwthread-cpus --bind-to hwthread" if layout.smt else "--bind-to core"
    mpirun = f"mpirun -np {tasks} --map-by {mapping}:PE={cpus} {unit}"
    lines = [
        "#!/bin/sh",
        *(f"#SBATCH {option}" for option in options),
        "# Usage: sbatch THIS_FILE COMMAND...",
        *deployment.comments(),
        *([] if memory else [UNKNOWN_MEMORY]),
        "# With Open MPI, the last line would be:",
        f"# exec {mpirun} {_as_instance('OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE', ranks=ranks)}",
        preamble(deployment) + _MEETING * ranks,
        f"exec {' '.join(srun)} {_as_instance('SLURM_PROCID', 'SLURM_NTASKS', ranks=ranks)}",
    ]
    return "\n".join([*lines, ""])

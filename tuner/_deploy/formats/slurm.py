"""A batch script in which Slurm starts and binds the instances."""

from tuner._deploy.deployment import deployment_of
from tuner._deploy.formats.preamble import preamble
from tuner._results.result import Result
from tuner._space.layout import place

_RANKS = """\
export MASTER_ADDR="${MASTER_ADDR:-127.0.0.1}" MASTER_PORT="${MASTER_PORT:-$((20000 + ${SLURM_JOB_ID:-0} % 10000))}"
"""
_RANK_VARIABLES = (
    " RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS"
)


def write(result: Result) -> str:
    deployment, plan, hardware = deployment_of(result), result.plan, result.host.hardware
    layout, places = plan.layout, place(plan.layout, hardware)
    tasks, cpus = len(places), len(places[0].cpus)
    options = ["--nodes=1", f"--ntasks={tasks}"]
    if layout.instances_per_socket:
        options.append(f"--ntasks-per-socket={layout.instances_per_socket}")
    options.append(f"--cpus-per-task={cpus}")
    if layout.pinned and not layout.smt:
        options.append("--threads-per-core=1")
    srun = f"srun -n {tasks} -c {cpus} --cpu-bind=cores --kill-on-bad-exit=1{' --mem-bind=local' * layout.bind_memory}"
    identity = f"TUNE_INSTANCE=$SLURM_PROCID TUNE_INSTANCES=$SLURM_NTASKS{_RANK_VARIABLES * plan.data_parallel}"
    mapping = f"ppr:{layout.instances_per_socket}:socket" if layout.instances_per_socket else "slot"
    unit = "--use-hwthread-cpus --bind-to hwthread" if layout.smt else "--bind-to core"
    lines = [
        "#!/bin/sh",
        *(f"#SBATCH {option}" for option in options),
        "# Usage: sbatch THIS_FILE COMMAND...",
        *deployment.comments(),
        f'# With Open MPI, the last line would be: mpirun -np {tasks} --map-by {mapping}:PE={cpus} {unit} "$@"',
        preamble(deployment)
        + _RANKS * plan.data_parallel
        + f'exec {srun} sh -c \'export {identity}; exec "$@"\' sh "$@"',
    ]
    return "\n".join([*lines, ""])

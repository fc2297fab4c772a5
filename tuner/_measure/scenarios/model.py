"""Understands `--workload` without importing it."""

import ast
from dataclasses import dataclass
from pathlib import Path

from tuner._core.errors import InputError, unknown
from tuner._host.machine import Hardware
from tuner._host.software import Software
from tuner._measure.job import Job
from tuner._space.setting import Context

_OWN_MODELS = {"mlp": "mlp", "bert": "bert", "dien": "dien", "tensor-ops": "tensor_ops"}
_FIXED_BATCH = {"mlp": 32, "dien": 128, "tensor_ops": 64}
_MAX_TRAINING_BATCH = 512


@dataclass(frozen=True)
class WorkloadName:
    kind: str
    name: str
    file: str | None = None
    source: str | None = None


def parse_workload(text: str) -> WorkloadName:
    if text.startswith("hf:"):
        return WorkloadName("hf", text[3:])
    file, _, function = text.rpartition(":")
    if text.endswith(".py"):
        raise InputError(f"--workload {text} must name the function too, as in {text}:build.")
    if not file:
        return WorkloadName(_OWN_MODELS.get(text.lower(), "vision"), text.lower())
    try:
        source = Path(file).read_bytes().decode(errors="surrogateescape")
    except OSError as error:
        raise InputError(f"the factory {file} cannot be read: {error.strerror}.") from error
    return WorkloadName("factory", function, str(Path(file).absolute()), source)


def context_for(job: Job, hardware: Hardware, software: Software) -> Context:
    """Also checks that the workload exists, so that a mistake shows before any trial starts."""
    if job.command:
        several = job.data_parallel or job.target == "infer"
        return Context(hardware, software, job.command, job.data_parallel, several, hooked=job.mode == "steps")
    _check_available(job, software)
    training = job.target == "train"
    # Two samples a core divide among every layout's ranks and keep batch normalisation valid.
    sized = min(_MAX_TRAINING_BATCH, max(4, 2 * min(hardware.budget, len(hardware.cores)))) if training else 4
    takes_batch, own_batch = _batch_parameter(job) if job.kind == "factory" else (True, _FIXED_BATCH.get(job.kind))
    return Context(
        hardware,
        software,
        training=training,
        has_images=job.kind in ("vision", "factory", "hf"),
        has_loader=job.data is not None,
        shapes_vary=job.kind in ("factory", "hf"),
        batch_size=(own_batch or sized) if takes_batch else None,
        takes_batch_size=takes_batch,
    )


def _check_available(job: Job, software: Software) -> None:
    if job.kind == "vision" and job.name not in software.vision_models:
        error = unknown("workload", job.name, [*_OWN_MODELS, *software.vision_models])
        if not software.vision_models:
            raise InputError(f"{error}\nThe vision models need a working torchvision, which {software.python} lacks.")
        raise error
    if job.kind == "hf" and "transformers" not in software.versions:
        raise InputError(f"hf:{job.name} needs transformers in {software.python}.\nInstall the [hf] extra.")
    if job.data is not None and job.kind != "vision":
        raise InputError("--data is for the torchvision models. A factory can bring its own batches.")


def _batch_parameter(job: Job) -> tuple[bool, int | None]:
    """Whether the factory takes `batch_size`, and that parameter's default."""
    try:
        tree = ast.parse((job.source or "").encode(errors="surrogateescape"))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{job.file} is not valid Python: {error}.") from error
    functions = {node.name: node.args for node in tree.body if isinstance(node, ast.FunctionDef)}
    if job.name not in functions:
        raise InputError(f"{job.file}: {unknown('function', job.name, functions)}")
    arguments = functions[job.name]
    names = [argument.arg for argument in arguments.args]
    defaults: dict[str, ast.expr | None] = dict.fromkeys(names)
    defaults.update(zip(reversed(names), reversed(arguments.defaults), strict=False))
    defaults.update(zip((argument.arg for argument in arguments.kwonlyargs), arguments.kw_defaults, strict=True))
    default = defaults.get("batch_size")
    literal = default.value if isinstance(default, ast.Constant) and isinstance(default.value, int) else None
    return "batch_size" in defaults, literal

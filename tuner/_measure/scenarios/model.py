"""A built-in workload or a user's factory, which tune builds and steps by itself."""

import ast
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from tuner._core.errors import InputError, unknown
from tuner._host.host import Host
from tuner._host.software import Software
from tuner._measure.interface import Purpose
from tuner._measure.job import Job
from tuner._measure.option import Options
from tuner._measure.pairing.runner import Work
from tuner._measure.scenario import LoopScenario
from tuner._measure.scenarios.checked import Checked
from tuner._measure.steps.work import StepWork
from tuner._measure.work_options import WorkloadOptions, WorkOptions
from tuner._space.plan import LaunchPlan
from tuner._space.proof import Proof
from tuner._space.setting import Context
from tuner._worker.bootstrap import module_command
from tuner._worker.facts import WorkFacts
from tuner._worker.protocol import WorkloadSpec

_OWN_MODELS = {"mlp": "mlp", "bert": "bert", "dien": "dien", "tensor-ops": "tensor_ops"}
_FIXED_BATCH = {"mlp": 32, "dien": 128, "tensor_ops": 64}
_SMALLEST_BATCH = 4
# A larger batch would make every trial long and take much memory.
_MAX_TRAINING_BATCH = 512


class ModelScenario(LoopScenario):
    modes = ("workload",)
    takes: ClassVar[tuple[type[Options], ...]] = (WorkloadOptions,)
    prepares_model = True
    # Inductor's pool of processes, which only GPUs need, would start up beside the measurement.
    variables: ClassVar = {"TORCH_WARM_POOL": "0"}

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._checked = Checked(job.inherited)

    @classmethod
    def job_for(cls, options: WorkOptions, common: Job) -> Job | None:
        if options.command:
            return None
        options.refuse(("steps", "metric", "data_parallel"), "needs a command after --")
        if not options.target:
            raise InputError(
                "say what to tune: --target train, --target infer, --target generate, or a command after --."
            )
        return with_workload(replace(common, mode="workload"), options.workload or "resnet50")

    def describe(self) -> str:
        job = self.job
        name = f"{job.file}:{job.name}" if job.file else f"hf:{job.name}" if job.kind == "hf" else job.name
        return f"{name} {'training' if job.target == 'train' else 'inference'}{f' on {job.data}' if job.data else ''}"

    def default_name(self) -> str:
        job = self.job
        return f"{Path(job.file).stem if job.file else job.name.rstrip('/').rpartition('/')[2]}-{job.target}"

    def default_space(self) -> str:
        return str(self.job.target)

    def context(self, host: Host) -> Context:
        job, hardware = self.job, host.hardware
        _check_available(job, host.software)
        training = job.target == "train"
        # Two samples a core divide among every layout's ranks and keep batch normalisation valid.
        shared = min(_MAX_TRAINING_BATCH, 2 * min(hardware.budget, len(hardware.cores))) if training else 0
        takes_batch, own_batch = _batch_parameter(job) if job.file else (True, _FIXED_BATCH.get(job.kind))
        return Context(
            hardware,
            host.software,
            training=training,
            has_images=job.kind in ("vision", "factory", "hf"),
            has_loader=job.data is not None,
            shapes_vary=job.kind in ("factory", "hf"),
            hooked=True,
            batch_size=(own_batch or max(_SMALLEST_BATCH, shared)) if takes_batch else None,
            takes_batch_size=takes_batch,
        )

    def argv(self, plan: LaunchPlan, purpose: Purpose, graphs: str | None) -> list[str]:
        is_claim = purpose is Purpose.CLAIM
        spec = self.spec(self._checked.gate_of(plan, is_claim=is_claim))
        spec = replace(spec, keeps_sample=purpose is Purpose.WATCH, first_answer=self._checked.first_answer_of(plan))
        if spec.is_own and not (is_claim or plan.backend.compiles):
            spec = replace(spec, graphs=graphs)
        return [*module_command(self.job.python, "tuner._worker.trial"), spec.encode().decode()]

    def spec(self, passed: WorkFacts | None) -> WorkloadSpec:
        """`passed` is what the gate found in an earlier launch that computed alike."""
        job, error = self.job, passed.accuracy_error if passed else None
        return WorkloadSpec(job.kind, job.name, job.file, job.data, job.target, job.tolerance, error)

    def passed(self, plan: LaunchPlan, purpose: Purpose, proof: Proof) -> None:
        self._checked.add(plan, proof.work, is_claim=purpose is Purpose.CLAIM)

    def work(self, host: Host, memory_room: float) -> Work[Any]:
        return StepWork(self, host, memory_room)

    def source_files(self) -> list[str]:
        return [self.job.file] if self.job.file else []

    def with_command(self, command: tuple[str, ...]) -> Job:
        return replace(self.job, command=command, mode="steps", file=None)

    @property
    def never_waits(self) -> bool:
        return not (self.job.file or self.job.data)


def with_workload(job: Job, text: str) -> Job:
    """Understands `--workload` without importing it."""
    if text.startswith("hf:"):
        return replace(job, kind="hf", name=text[3:])
    file, _, function = text.rpartition(":")
    if text.endswith(".py"):
        raise InputError(f"--workload {text} must name the function too, as in {text}:build.")
    if not file:
        return replace(job, kind=_OWN_MODELS.get(text.lower(), "vision"), name=text.lower())
    try:
        source = Path(file).read_bytes().decode(errors="surrogateescape")
    except OSError as error:
        raise InputError(f"the factory {file} cannot be read: {error.strerror}.") from error
    return replace(job, kind="factory", name=function, file=str(Path(file).absolute()), source=source)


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


SCENARIO = ModelScenario

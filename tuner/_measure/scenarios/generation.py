"""Text generation, by a Hugging Face model or a factory. The hook applies the settings, as it will in production."""

import os
from dataclasses import replace
from pathlib import Path

from tuner._core.errors import InputError
from tuner._core.objectives import STEP_OBJECTIVES, StepObjective
from tuner._host.host import Host
from tuner._measure.job import Job
from tuner._measure.scenarios.model import ModelScenario
from tuner._measure.work_options import GenerationOptions, WorkloadOptions, WorkOptions
from tuner._space.setting import Context
from tuner._space.text import lines_of
from tuner._worker.facts import WorkFacts
from tuner._worker.protocol import GenerationSpec, WorkloadSpec

_DEFAULT_TOKENS = 32
_MOST_PROMPT_BYTES = 1 << 20
# Each is run three times by the gate, and the trials must get through all of them.
_MOST_PROMPTS = 8
# They travel in one argument of the trial's command, which Linux holds to 128 KB.
_MOST_SENT_BYTES = 100_000


class GenerationScenario(ModelScenario):
    modes = ("generate",)
    takes = (WorkloadOptions, GenerationOptions)
    # A pause would be taken for time to the first token.
    may_pause_a_step = False

    @classmethod
    def job_for(cls, options: WorkOptions, common: Job) -> Job | None:
        if options.target != "generate":
            return None
        job = super().job_for(options, common)
        if job is None:
            raise InputError("--target generate takes no command. For your own program, use --steps or --serve.")
        if job.kind not in ("hf", "factory"):
            raise InputError("--target generate needs --workload hf:NAME, or a factory as FILE.py:FUNCTION.")
        if job.file:
            options.refuse(("prompts", "prompt_tokens"), "is for hf:NAME. A factory brings its own inputs")
        if options.prompts:
            options.refuse(("prompt_tokens",), "is the length of made-up prompts, and does not go with --prompts")
            _prompts_in(options.prompts)
        return replace(
            job,
            mode="generate",
            prompts=os.path.abspath(options.prompts) if options.prompts else None,
            prompt_tokens=None if options.prompts or job.file else options.prompt_tokens or _DEFAULT_TOKENS,
            new_tokens=options.new_tokens or (None if job.file else _DEFAULT_TOKENS),
        )

    @property
    def objective(self) -> StepObjective:
        objective = STEP_OBJECTIVES[self.job.objective]
        return replace(objective, unit=objective.unit.replace("sample", "token"))

    def describe(self) -> str:
        job = self.job
        lengths = [
            job.prompts and f"the prompts in {job.prompts}",
            job.prompt_tokens and f"prompts of {job.prompt_tokens} tokens",
            job.new_tokens and f"{job.new_tokens} new tokens",
        ]
        return ", ".join([super().describe().replace(" inference", " generation"), *map(str, filter(None, lengths))])

    def context(self, host: Host) -> Context:
        context = super().context(host)
        batch = context.batch_size if self.job.file else 1
        return replace(context, has_images=False, generates=True, batch_size=batch)

    def source_files(self) -> list[str]:
        return [*super().source_files(), *filter(None, [self.job.prompts])]

    def with_command(self, command: tuple[str, ...]) -> Job:
        return replace(super().with_command(command), target="infer")

    def spec(self, passed: WorkFacts | None) -> WorkloadSpec:
        job = self.job
        prompts = _prompts_in(Path(job.prompts)) if job.prompts else []
        same_text = passed.generation.same_text if passed and passed.generation else None
        generation = GenerationSpec(prompts, job.prompt_tokens, job.new_tokens or _DEFAULT_TOKENS, same_text)
        return replace(super().spec(passed), kind=job.kind if job.file else "generation", generation=generation)


def _prompts_in(path: Path) -> list[str]:
    """Spread evenly over the file."""
    lines = list(lines_of(path, _MOST_PROMPT_BYTES).values())
    count = min(_MOST_PROMPTS, len(lines))
    prompts = [lines[index * len(lines) // count] for index in range(count)]
    if len(GenerationSpec(prompts, None, 1).encode()) > _MOST_SENT_BYTES:
        raise InputError(f"{path}: {count} of its prompts take more than the limit of 100 KB. Use a factory for those.")
    return prompts


SCENARIO = GenerationScenario

"""The options that say what to measure: one model for each scenario, and one for any work."""

from dataclasses import dataclass
from pathlib import Path

from tuner._core.objectives import STEP_OBJECTIVES
from tuner._measure.option import DURATION, Options, option
from tuner._space.spec import Assignment


@dataclass(frozen=True, kw_only=True)
class WorkloadOptions(Options, title="A built-in model or a factory", elsewhere="does not go with a command after --"):
    workload: str | None = option(
        "A torchvision classifier (default: resnet50), mlp, bert, dien, tensor-ops, hf:NAME or FILE.py:FUNCTION.",
        "NAME",
    )
    data: Path | None = option("An image folder or CIFAR-10, for a vision model.", "DIRECTORY", is_folder=True)


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(Options, title="Text generation (--target generate)", elsewhere="needs --target generate"):
    prompts: Path | None = option("For generation: one prompt on each line.", "FILE")
    prompt_tokens: int | None = option("Of made-up prompts. Default: 32.", "N", least=1)
    new_tokens: int | None = option("To generate for each. Default: 32.", "N", least=1)


@dataclass(frozen=True, kw_only=True)
class ScriptOptions(Options, title="Your script", elsewhere="needs --steps"):
    steps: bool = option("COMMAND is an unedited PyTorch program: tune its models too.", default=False)
    count_by: str | None = option(
        "What one step of it is. Default: found by watching.",
        choices=("optimizer", "backward", "call", "forward", "run"),
    )
    samples_per_step: str | None = option("A number, or a {name} of COMMAND. Default: the batch.", "N")


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options, title="Your server", elsewhere="needs --serve"):
    serve: str | None = option("COMMAND is a server, and requests go here. {port} is a free port.", "URL")
    requests: Path | None = option("JSON Lines of bodies to POST. Default: GET.", "FILE")
    header: tuple[str, ...] = option("Sent with each request. Its value is never stored.", "'NAME: VALUE'", default=())


@dataclass(frozen=True, kw_only=True)
class CommandOptions(Options, title="Any command", elsewhere="needs --metric"):
    metric: str | None = option("The objective is group 1 of the last match in COMMAND's output.", "REGEX")
    maximize: bool = option("A higher metric is better.", default=False)
    decimal_mark: str | None = option("How to read a metric such as 1,234.", choices=("point", "comma"))


@dataclass(frozen=True, kw_only=True)
class SafetyOptions(Options, title="What your code may touch"):
    in_place: bool = option("Let your code write to the real files.", default=False)
    allow_network: bool = option("Let your code reach databases, queues, trackers and downloads.", default=False)


@dataclass(frozen=True, kw_only=True)
class CommonOptions(Options, title="Any work"):
    target: str | None = option("Tune training, inference or text generation.", choices=("train", "infer", "generate"))
    objective: str = option("Default: throughput.", default="throughput", choices=tuple(STEP_OBJECTIVES))
    tolerance: float | None = option("Allowed error against fp32. Default: 0.05.", "SHARE", least=0)
    job_length: float | None = option(
        "How long the work takes in production today. Default: long, so that a start's cost does not decide.",
        quantity=DURATION,
    )
    data_parallel: bool = option("Several instances of COMMAND share the work as ranks.", default=False)
    one_at_a_time: bool = option("Never keep two copies alive at once (ports, databases).", default=False)
    space: Path | None = option("A space file to use instead.", "FILE")
    assignments: tuple[Assignment, ...] = option(
        "Fix or narrow one setting.", "NAME=VALUE[,VALUE]", default=(), flag="--set"
    )
    python: str | None = option("The interpreter that runs the trials.", "PATH")
    trial_timeout: float | None = option("Limit for one launch.", quantity=DURATION)
    wait: bool = option("If another study holds these CPUs, wait for it.", default=False)


@dataclass(frozen=True)
class WorkOptions(
    WorkloadOptions, GenerationOptions, ScriptOptions, ServerOptions, CommandOptions, SafetyOptions, CommonOptions
):
    """All that was given. A scenario names the models that it takes, and the options of the others are refused."""

    command: tuple[str, ...] = ()

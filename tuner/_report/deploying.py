"""What to run to get the gain, and what the gain costs."""

from collections.abc import Sequence
from pathlib import Path

from tuner._deploy.deployment import command_of, needs
from tuner._deploy.secret_variables import for_a_shell
from tuner._report.wording import number
from tuner._results.result import Result, is_fp32

_NOTICEABLE_SECONDS = 0.5


def deploy_command(result: Result, env_file: Path) -> str:
    return for_a_shell(["tune", "run", str(env_file), "--", *command_of(result)])


def resume_command(typed: Sequence[str], timeout: str | None = None) -> str | None:
    """The study's own command line, if that was kept. `timeout` takes the place of the one that ran out."""
    if not typed:
        return None
    own, theirs = list(typed), []
    if "--" in own:
        own, theirs = own[: own.index("--")], own[own.index("--") :]
    if timeout:
        before = ["", *own]
        own = [word for word, last in zip(own, before, strict=False) if "--timeout" not in (last, word.split("=")[0])]
        own += ["--timeout", timeout]
    return for_a_shell(["tune", *own, *theirs])


def line_to_add(result: Result) -> str | None:
    """To the user's program, where no hook applies the model's settings."""
    if not any(needs(result, effect.name) == "tuner.apply" for effect in result.effects):
        return None
    if result.baseline_sample.training:
        return "model, optimizer = tuner.apply(model, example, optimizer=optimizer)"
    return "model = tuner.apply(model.eval(), example)"


def _change(before: float, after: float, unit: str) -> str:
    return f"{number(after)} {unit}, against {number(before)} before"


def costs(result: Result) -> list[list[str]]:
    """Each row has a name, a figure, and how that is known."""
    before, after = result.baseline_sample, result.sample
    rows = [["Latency", "single steps were not timed", "not measured"]]
    if before.latency and after.latency:
        what = "a request, each at its own rate" if after.curve else "a step"
        rows[0][1:] = [
            f"{_change(before.latency[1] * 1000, after.latency[1] * 1000, 'ms')} (p99 of {what})",
            "measured",
        ]
    if before.memory and after.memory:
        rows.append(["Memory", _change(before.memory >> 20, after.memory >> 20, "MB at the peak"), "measured"])
    else:
        rows.append(["Memory", "unknown, since it could not be read", "not measured"])
    if after.error is not None:
        what = (
            "replies"
            if after.curve
            else "losses"
            if after.training
            else "outputs"
            if after.same_text is None
            else "logits"
        )
        text = ", and the text differs" if after.same_text is False else ""
        rows.append(["Accuracy", f"{what} moved {after.error:.2%} from the baseline's{text}", "measured"])
    elif (is_fp32(result.plan.settings) or not is_fp32(result.baseline.settings)) and not result.plan.changes_model:
        rows.append(["Accuracy", "no setting lowers the precision; outputs were not compared", "not measured"])
    else:
        rows.append(["Accuracy", "whole outputs could not be compared", "not measured"])
    return [*rows, ["Start-up", *_start_up(result)]]


def _start_up(result: Result) -> tuple[str, str]:
    before, after, fast = result.baseline_sample.start_seconds, result.sample.start_seconds, result.sample.fast_path
    parts = [f"{after:.1f} s, against {before:.1f} s before"] if before and after else []
    if fast and fast.first_prepare_seconds >= _NOTICEABLE_SECONDS:
        parts.append(f"preparing takes {fast.first_prepare_seconds:.1f} s at the first start")
        parts += ["inputs of other shapes can cost as much again"] if result.plan.backend.compiles else []
    if parts:
        return "; ".join(parts), "measured"
    return ("under half a second more", "measured") if fast else ("no model has to be prepared", "not measured")

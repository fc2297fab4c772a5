"""What is wrong with a program that was watched, and what to do about it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from tuner._host.isa import runs_natively
from tuner._host.machine import Hardware
from tuner._measure.watch.flags import Flags
from tuner._worker.facts import Limit, ModelSurvey, Watched

# Less than this share of the time, or of the tokens, is not worth a finding.
_WORTH_SAYING = 0.1
# From this share of the machine's limit on, the machine is what holds a model back.
_NEAR_THE_LIMIT = 0.5
# Memory grows if each quarter of the watch, after its warm-up, adds this share and this many bytes.
_GROWTH = 0.02
_GROWN_BYTES = 16 << 20
_FEWEST_READINGS = 12
_WARM_READINGS = 0.25
# What int8 gives the models of the benchmarks over stock fp32, on a CPU with VNNI.
_INT8_GAINS = (2, 5)


class Finding(NamedTuple):
    # A rough guess at the share of the time that it costs.
    cost: float
    text: str
    is_for_a_study: bool = False


@dataclass(frozen=True)
class Seen:
    hardware: Hardware
    watched: Watched
    survey: ModelSurvey
    flags: Flags
    limit: Limit | None
    shares: dict[str, float]
    # Over all processes; and the line at which the program sets its count.
    threads: int
    own_threads: str | None
    is_throttled: bool
    start_seconds: float
    job_seconds: float | None

    @property
    def model(self) -> float:
        return self.shares["model"]


def findings_about(seen: Seen) -> list[Finding]:
    """The most valuable first."""
    of_the_model = _precision, _padding, _gradients, _batches, _backends, _faults, _machine
    kinds = *of_the_model, _cpus, _rest, _memory, _start_up
    return sorted((finding for kind in kinds for finding in kind(seen)), key=lambda each: -each.cost)


def _precision(seen: Seen) -> Iterator[Finding]:
    survey = seen.survey
    if survey.dtype in ("bf16", "fp16") and not runs_natively(seen.hardware.isa_levels, survey.dtype):
        step = "Edit the program to leave autocast off on this CPU."
        if not survey.autocasts:
            step = "A study measures fp32 for its layers. To have it throughout, call .float() on the model and inputs."
        text = f"The model computes in {survey.dtype}, which this CPU has no instructions for. {step}"
        yield Finding(0.8 * seen.model, text)
    if survey.has_denormals:
        text = "The model computes on denormal numbers, which is slow on many CPUs. A study tries flush_denormal."
        yield Finding(seen.model / 3, text, is_for_a_study=True)


def _padding(seen: Seen) -> Iterator[Finding]:
    habits = seen.watched.habits
    padding, beyond = (count / max(1, habits.tokens) for count in (habits.padded, habits.padded_beyond))
    if padding <= _WORTH_SAYING:
        return
    edits = []
    if beyond > _WORTH_SAYING:
        edits.append('drop the fixed length, as with padding=True or a padding collator in place of "max_length"')
    if (padding - beyond) / (1 - beyond) > _WORTH_SAYING or not edits:
        sort, smaller = "sort the texts by length before they are batched", "give encode a smaller batch_size"
        edits.append(smaller if habits.are_sorted else sort)
    step = f"To have less of it, {', and then '.join(edits)}."
    if seen.survey.can_skip_padding:
        step = f"A study tries skip_padding, which needs no edit. {step}"
    text = f"{padding:.0%} of the tokens are padding, which the model computes for nothing. {step}"
    yield Finding(seen.model * padding, text)


def _gradients(seen: Seen) -> Iterator[Finding]:
    habits = seen.watched.habits
    if habits.records_gradients and not habits.uses_gradients:
        step = "Edit the program to call it under torch.no_grad(), which also opens it to the fastest backends."
        yield Finding(seen.model / 4, f"The model runs with gradients on, though no backward pass was seen. {step}")
    if habits.detects_anomalies:
        step = "Take torch.autograd.set_detect_anomaly(True), or detect_anomaly, out of the program."
        yield Finding(0.7 * seen.model, f"Anomaly detection is on, which records a stack for every operator. {step}")
    if habits.dense_table:
        text = f"Each step updates the whole embedding table {habits.dense_table}, though it uses few of its rows."
        step = "Make it with sparse=True, and give it SparseAdam, Adagrad or SGD. Unused rows then stay as they are."
        yield Finding(0.9 * seen.model, f"{text} {step}")


def _batches(seen: Seen) -> Iterator[Finding]:
    beams, rows = seen.watched.habits.beams, seen.survey.rows
    if beams > 1:
        text = f"It generates with {beams} beams. With num_beams=1 it has one text to compute, which may be another."
        step = seen.flags.how_to_search("beams", (beams, 1))
        yield Finding(seen.model / 2, f"{text} {step}" if step else text)
    if not (rows and seen.survey.is_frozen and seen.model > _WORTH_SAYING) or seen.survey.generates:
        return
    others = (max(1, rows // 4), max(1, rows // 2), 2 * rows) if rows > 4 else (8, 32)
    if step := seen.flags.how_to_search("batch_size", (rows, *others)):
        text = f"Its batches have up to {rows} row(s), and another size may suit this CPU better. {step}"
        yield Finding(seen.model / 8, text)


def _backends(seen: Seen) -> Iterator[Finding]:
    model, survey = seen.model, seen.survey
    if not survey.can_guard or survey.unknown_torch or model <= _WORTH_SAYING:
        return
    text = f"The model takes {model:.0%} of the time. A study screens the backends and dtypes for it."
    yield Finding(model / 5, text, is_for_a_study=True)
    has_int8 = any(name in flag for flag in seen.hardware.flags for name in ("vnni", "amx_int8"))
    if has_int8 and survey.is_frozen and not survey.generates:
        least, most = (1 / (1 - model + model / gain) for gain in _INT8_GAINS)
        gain = f"which might make the work after start-up {least:.1f} to {most:.1f} times as fast as in fp32"
        step = "It changes the answers, so a study tries it only with --set dtype=fp32,int8."
        yield Finding(model / 6, f"This CPU has instructions for int8, {gain}. {step}")


def _faults(seen: Seen) -> Iterator[Finding]:
    if (cost := seen.model * seen.watched.faulting) > 2 * _WORTH_SAYING:
        text = f"{seen.watched.faulting:.0%} of the model's CPU time goes to page faults on fresh memory."
        step = "A study tries allocators that keep their memory, such as glibc_tuned."
        yield Finding(cost, f"{text} {step}", is_for_a_study=True)


def _cpus(seen: Seen) -> Iterator[Finding]:
    hardware, threads = seen.hardware, seen.threads
    room, cores = hardware.budget, min(hardware.budget, len(hardware.cores))
    source = seen.own_threads or "OMP_NUM_THREADS"
    if threads > room:
        step = "Lower OMP_NUM_THREADS, or the count that the program gives torch.set_num_threads."
        text = f"It runs {threads} threads on {room} CPU(s), so they wait for each other. {step}"
        yield Finding(1 - room / threads, text)
    elif 2 * threads <= cores and seen.model > _WORTH_SAYING:
        step = f"A study tries more, with no edit. By hand, call torch.set_num_threads({cores}) after that."
        text = f"It computes on {threads} thread(s) of {cores} cores, as {source} has it. {step}"
        yield Finding(seen.model * (1 - threads / cores), text, is_for_a_study=True)
    if seen.is_throttled:
        step = f"Raise the quota, or keep threads and DataLoader workers to {hardware.budget} in all."
        yield Finding(0.3, f"The quota of {hardware.cpu_quota:g} CPU(s) throttled it. {step}")


def _machine(seen: Seen) -> Iterator[Finding]:
    if (limit := seen.limit) is None or limit.share < _NEAR_THE_LIMIT or seen.model <= _WORTH_SAYING:
        return
    if limit.is_by_memory:
        text = "Reading its weights holds the model back. Give each call more rows, or use a CPU with faster memory."
    elif runs_natively(seen.hardware.isa_levels, "bf16"):
        text = "Its arithmetic holds the model back. Only less work, a lower precision or more cores would give much."
    else:
        text = (
            "Its arithmetic holds the model back. Only less work or more cores would give much, or bf16 on a CPU that "
            "has instructions for it, such as a Xeon with AMX or an EPYC from Zen 4 on."
        )
    yield Finding(seen.model / 7, text)


def _rest(seen: Seen) -> Iterator[Finding]:
    watched, data = seen.watched, seen.shares["data"]
    if data > _WORTH_SAYING:
        steps = (
            "Give it more workers with num_workers.",
            seen.flags.how_to_search("loader_workers"),
            "Where no CPU is free for workers, prepare the data beforehand.",
        )
        yield Finding(data, f"It waits for its DataLoader {data:.0%} of the time. {' '.join(filter(None, steps))}")
    other = seen.shares["other"] - watched.idle_seconds / sum(watched.seconds.values())
    if other > 2 * _WORTH_SAYING:
        heaviest = next((f" Start with {name}." for name in watched.functions), "")
        text = f"{other:.0%} of the time goes to other Python, which only an edit makes faster.{heaviest}"
        yield Finding(other / 2, text)


def _memory(seen: Seen) -> Iterator[Finding]:
    readings = seen.watched.memory[int(_WARM_READINGS * len(seen.watched.memory)) :]
    if len(readings) < _FEWEST_READINGS:
        return
    # The least of each quarter, since a step's own tensors come and go.
    size = len(readings) // 4
    floors = [min(used for _, used in readings[index * size : (index + 1) * size]) for index in range(4)]
    if all(later - earlier > max(_GROWN_BYTES, _GROWTH * abs(earlier)) for earlier, later in pairwise(floors)):
        rate = (floors[-1] - floors[0]) / (readings[3 * size][0] - readings[0][0])
        step = "Look for tensors that the program keeps, such as a loss without .item() or outputs without .detach()."
        yield Finding(0.25, f"Its memory grows by about {60 * rate / (1 << 20):,.0f} MB a minute. {step}")


def _start_up(seen: Seen) -> Iterator[Finding]:
    if seen.job_seconds and (share := seen.start_seconds / seen.job_seconds) > 3 * _WORTH_SAYING:
        step = "Give each start more work, or keep the program running as a server."
        yield Finding(share / 3, f"Starting takes {share:.0%} of the job, whatever the settings. {step}")

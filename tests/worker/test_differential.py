"""Each backend against plain torch, on random models: their outputs, their exceptions and their state."""

import copy
import random

import numpy as np
import pytest
import torch

from tests.worker import random_models as models
from tests.worker.support import fast, has_bf16
from tuner._runtime.backends import BACKENDS
from tuner._runtime.fast_path.audit import Audit

pytestmark = pytest.mark.thorough

SETTINGS = {name: {"backend": name, "channels_last": True} for name in BACKENDS}
SETTINGS |= {"bf16": {"dtype": "bf16"}}
# A backend that converts or compiles takes seconds for each model, and again for each change to it.
SLOW = [name for name, backend in BACKENDS.items() if backend.own_runtime or backend.compiles]


@pytest.fixture(autouse=True)
def _without_later_audits(monkeypatch):
    """An audited call returns the original's answer, which would hide a fault."""
    monkeypatch.setattr(Audit, "is_due", lambda _: False)


def story(name, steps, events, **options):
    """What a program sees of its model after each event, and whether the backend took part in each call."""
    model, generator = models.build(name, steps), torch.Generator().manual_seed(1)
    context = fast(model, **options)
    random.seed(0)
    np.random.seed(0)
    seen, was_fast = [], []
    for number, event in enumerate(events):
        if event in models.READS or event in models.ROUTES:
            change = models.ROUTES[event] if event in models.ROUTES else models.READS[event][1]
            change(model, 0.5 + number / 8)
        call = models.ordinary_input(event if isinstance(event, int) else 12, generator)
        uses = context.uses
        try:
            with torch.no_grad():
                outputs = model(*models.ODD_INPUTS.get(event, lambda *same: same)(*call))
        except Exception as error:
            outputs = type(error), str(error)
        seen.append(copy.deepcopy((outputs, models.state_of(model))))
        was_fast.append(context.uses > uses)
    return seen, was_fast, context


def require_the_same(got, want, slack, where):
    assert type(got) is type(want), where
    if isinstance(want, torch.Tensor):
        assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride()), where
        size = float(want.nan_to_num(0, 0, 0).abs().max()) if want.is_floating_point() else 0
        torch.testing.assert_close(got, want, rtol=0, atol=slack * size, equal_nan=True, msg=lambda m: f"{where}: {m}")
    elif isinstance(want, dict):
        require_the_same(list(got.items()), list(want.items()), slack, where)
    elif isinstance(want, (list, tuple)) and len(want) < 100:
        for ours, theirs in zip(got, want, strict=True):
            require_the_same(ours, theirs, slack, where)
    else:
        assert got == want, where


def compare(steps, events, **options):
    want, _, _ = story("plain", steps, events)
    got, was_fast, context = story("fast", steps, events, **options)
    for number in range(len(events)):
        where = f"{steps}, after {events[: number + 1]}"
        require_the_same(got[number], want[number], 0.15 if "dtype" in options else 1e-4, where)
    return was_fast, context


def cases():
    for name in SETTINGS:
        for seed in range(2 if name in SLOW else 4):
            yield pytest.param(name, seed, marks=[has_bf16] * (name == "bf16"))


@pytest.mark.parametrize(("setting", "seed"), list(cases()))
def test_a_random_model_does_what_it_does_in_plain_torch(setting, seed):
    draw = random.Random(f"{setting} {seed}")
    reads = draw.sample(list(models.READS), 2)
    steps = [*reads, *draw.sample(list(models.ARITHMETIC), 3)]
    steps += draw.sample([*models.WRITES, *models.BRANCHES], seed % 3)
    events = [*reads, draw.choice(list(models.ROUTES)), *draw.sample(list(models.ODD_INPUTS), 6), 3, 12]
    draw.shuffle(steps)
    draw.shuffle(events)
    was_fast, context = compare(steps, [12, *events], **SETTINGS[setting])
    assert any(was_fast) or (context.refusals and "dtype" in SETTINGS[setting])


@pytest.mark.parametrize("read", models.READS)
def test_whatever_a_model_reads_may_change(read):
    was_fast, _ = compare([read], [12, 12, 12, read, 12, read], backend="traced")
    # These models set an attribute, so one that is refused has a second try, and its parts begin with the third call.
    assert all(was_fast[2:])


@pytest.mark.parametrize("step", [*models.WRITES, *models.BRANCHES])
def test_whatever_a_model_does_happens_once_and_also_before_an_exception(step):
    events = [12, 12, 12, "unknown id", 3, 12, "nan", 12, 12, 12, 12]
    was_fast, _ = compare([step, "lookup"], events, backend="traced")
    # One that keeps a NaN or counts its calls is refused late, and has its second try before its parts begin.
    assert was_fast[2] and was_fast[-1]


@pytest.mark.parametrize("backend", ["traced", "packed"])
@pytest.mark.parametrize("route", models.ROUTES)
def test_a_weight_may_be_written_by_any_route(route, backend):
    was_fast, context = compare(["relu"], [12, 12, route, 12, route], backend=backend)
    assert all(was_fast) and context.refusals == []


def test_odd_values_come_through_swapped_kernels():
    was_fast, context = compare(["root", "lookup"], ["wrong width", 12, *models.ODD_INPUTS, 12], backend="packed")
    assert was_fast[-1] and context.refusals == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_odd_values_come_through_and_ordinary_ones_stay_on_the_fast_path(backend):
    odd = [name for name in models.ODD_INPUTS if name != "not contiguous"]
    steps = ["root", "pool", "convolution", "lookup", "hash", "ratio"]
    was_fast, context = compare(steps, [12, *odd, 12], **SETTINGS[backend])
    assert was_fast[0] and was_fast[-1] and context.refusals == []

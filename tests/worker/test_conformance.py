"""Each operator that a capturing backend is given, run on that backend and held against torch."""

import contextlib
from collections import defaultdict

import pytest
import torch

from tests.worker import conformance
from tests.worker.operator_samples import GROUPS, INTEGERS, LEFT_TO_TORCH
from tests.worker.support import require
from tuner._runtime.backends import BACKENDS
from tuner._runtime.backends.support.rewrites import REWRITES
from tuner._runtime.backends.support.shown import FORMS, is_shown
from tuner._runtime.fast_path import operators
from tuner._runtime.fast_path.rehearsal import rehearse

CAPTURING = [name for name, backend in BACKENDS.items() if backend.captures]
SAMPLES = {name: sample for group in GROUPS.values() for name, sample in group.items()}
# TorchScript's passes for oneDNN or IPEX raise on these, or give another shape, which a model's first call shows.
BREAK_TORCHSCRIPT = {
    "max_pool_dilated",
    "max_pool_ceil_dilated",
    "linear_vector",
    "conv_same",
    "conv_1d_same",
    "conv_pools",
    "conv_gelu_tanh",
}


@torch.no_grad()
def rehearsed(sample, values="ordinary"):
    calls = [conformance.inputs_for(sample, sizes, values) for sizes in conformance.SIZES[:2]]
    return rehearse(conformance.noted(conformance.traced(sample), *calls), calls[0])


def obstacles(sample):
    facts = rehearsed(sample).facts
    found = {
        operators.obstacle(node, facts, captures=True)
        for node in facts
        if node.op.startswith("call") and facts[node].dtypes
    }
    return found - {None}


@pytest.mark.thorough
@pytest.mark.parametrize("sizes", [None, conformance.SIZES[0]], ids=["free", "fixed"])
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("backend", CAPTURING)
def test_a_backend_computes_each_sample_as_torch_does(backend, group, sizes):
    require(backend)
    apart = set() if BACKENDS[backend].own_runtime else BREAK_TORCHSCRIPT & set(GROUPS[group])
    together = {name: sample for name, sample in GROUPS[group].items() if name not in apart}
    assert conformance.faults(backend, together, fixed=sizes) == {}
    for name in apart:
        with contextlib.suppress(RuntimeError, IndexError):
            found = conformance.faults(backend, {name: SAMPLES[name]}, fixed=sizes)
            assert not found or found[name].startswith("the form")


@pytest.mark.parametrize("backend", [name for name, backend in BACKENDS.items() if backend.decodes])
def test_a_backend_that_gets_whole_models_computes_with_their_integers_as_torch_does(backend):
    require(backend)
    assert conformance.faults(backend, INTEGERS) == {}


def test_the_table_has_the_forms_that_the_samples_use_and_no_others():
    used = defaultdict(set)
    for name, sample in (SAMPLES | INTEGERS).items():
        for use in (use for facts in rehearsed(sample).facts.values() for use in facts.uses):
            assert is_shown(use), (name, use)
            used[use.overload] |= use.options
    assert used == FORMS
    assert set(REWRITES) <= {overload.partition(".")[0] for overload in FORMS}


def test_the_samples_reach_the_backend_and_the_other_forms_stay_with_torch():
    assert {name: found for name, sample in SAMPLES.items() if (found := obstacles(sample))} == {}
    assert [name for name, sample in LEFT_TO_TORCH.items() if not obstacles(sample)] == []


def test_whatever_makes_a_nan_of_finite_numbers_is_watched():
    unwatched = []
    for name, sample in SAMPLES.items():
        rehearsal = rehearsed(sample, "ties")
        has_masks = any(map(operators.mentions_infinity, rehearsal.facts))
        is_watched = any(operators.may_leave_the_finite(each, has_masks=has_masks) for each in rehearsal.facts.values())
        if rehearsal.outputs.isnan().any() and not is_watched:
            unwatched.append(name)
    assert unwatched == []

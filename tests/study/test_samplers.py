"""Optuna's side of a study, on a simulated machine."""

from dataclasses import replace

import optuna
import pytest
from optuna.samplers import BaseSampler, BruteForceSampler, GridSampler, RandomSampler

from benchmarks import large_machine
from tests.machines import EVERYTHING, amx_xeon
from tests.simulation import Machine, SimulatedMeasurer, simulate, space_of
from tuner._core.failures import Cause, Failed
from tuner._space.layout import place
from tuner._space.narrow import narrow
from tuner._space.setting import Context
from tuner._space.space import key_of
from tuner._space.spec import built_in_space, with_overrides
from tuner._space.values import render
from tuner._worker.facts import ModelSurvey

pytestmark = pytest.mark.quick


def large_space(*assignments):
    spec = with_overrides(built_in_space("infer"), assignments)
    return narrow(spec, Context(amx_xeon(), EVERYTHING, batch_size=4), {"OMP_NUM_THREADS": "3"})


class Surveying(SimulatedMeasurer):
    def __init__(self, survey):
        super().__init__(Machine(lambda settings: 1))
        self.survey = survey

    def measure(self, request):
        measurement = super().measure(request)
        return replace(measurement, sample=replace(measurement.sample, survey=self.survey))


def flat():
    return SimulatedMeasurer(Machine(lambda settings: 1))


@pytest.mark.parametrize("sampler", ["tune", "tpe", "random"])
def test_every_sampler_gets_valid_distinct_settings_and_the_params_say_what_ran(sampler):
    space, launched = large_space("allocator=system,jemalloc"), []
    measurer = SimulatedMeasurer(Machine(lambda settings: launched.append(settings) or 1))
    _, store = simulate(space, measurer, 20, sampler=sampler)
    assert isinstance(store.study.sampler, BaseSampler)
    assert len({key_of(trial.settings) for trial in store.trials()}) == len(store.study.trials) == 20
    for trial in store.study.trials:
        said = {name: render(value) for name, value in trial.params.items() if value != "default"}
        if said["threads_per_instance"] == "0":
            del said["threads_per_instance"]
        (ran, *_) = [settings for settings in launched if dict(key_of(settings)) == said]
        assert ran["allocator"] in ("system", "jemalloc")
        cpus = [cpu for where in place(space.plan(ran).layout, amx_xeon()) for cpu in where.cpus]
        assert len(cpus) == len(set(cpus))


def test_a_sampler_object_decides_the_trials():
    class Descending(RandomSampler):
        def sample_independent(self, study, trial, param_name, param_distribution):
            return 50 - trial.number

    _, store = simulate(space_of({"A": range(50)}, {"A": 0}), flat(), 5, sampler=Descending())
    assert [trial.settings["A"] for trial in store.trials()] == [0, 49, 48, 47, 46]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_grid_samplers_end_the_search_when_they_are_through():
    space = space_of({"A": range(6)}, {"A": 0})
    _, store = simulate(space, flat(), 50, sampler=GridSampler({"A": [3, 5]}))
    assert sorted(trial.settings["A"] for trial in store.trials()) == [0, 3, 5]
    _, store = simulate(space, flat(), 50, sampler=BruteForceSampler())
    assert sorted(trial.settings["A"] for trial in store.trials()) == list(range(6))


def test_an_enqueued_trial_gets_what_it_needs_or_the_reason_why_not():
    space = large_space()
    _, store = simulate(space, flat(), 1)
    store.study.enqueue_trial({"kmp_blocktime": 0, "channels_last": True})
    store.study.enqueue_trial({"instances_per_socket": 56, "threads_per_instance": 8})
    store.study.enqueue_trial({"dtpye": "bf16"})
    simulate(space, flat(), 1, store=store)
    _, ran, unfit, mistyped = store.study.trials
    assert ran.state == optuna.trial.TrialState.COMPLETE
    assert ran.params.items() >= {"kmp_blocktime": "0", "openmp": "intel", "channels_last": "true"}.items()
    assert "do not fit" in unfit.user_attrs["failure"] and "Did you mean 'dtype'" in mistyped.user_attrs["failure"]


@pytest.mark.parametrize("has_denormals", [False, True])
def test_trials_go_to_flush_denormal_only_where_the_baseline_showed_denormals(has_denormals):
    survey = ModelSurvey(has_convolutions=True, has_denormals=has_denormals, can_fuse_optimizer=False)
    _, store = simulate(large_space(), Surveying(survey), 12)
    assert any(trial.params["flush_denormal"] == "true" for trial in store.study.trials) == has_denormals


def test_a_short_study_tries_every_backend_and_the_table_says_why_others_were_not():
    def cost(settings):
        if settings["backend"] == "packed":
            raise Failed(Cause.ACCURACY, "it was wrong")
        return 0.5 if settings["backend"] == "traced" else 1

    result, _ = simulate(large_space("dtype=fp32"), SimulatedMeasurer(Machine(cost)), 13)
    rows = {row.backend: row for row in result.backends}
    # A backend is not credited with the luck of its best trial, nor with that trial's other settings.
    assert result.plan.settings["backend"] == "traced" and (rows["eager"].speedup, rows["eager"].basis) == (
        1,
        "baseline",
    )
    assert all(
        row.speedup in (None, pytest.approx(2 if name == "traced" else 1, rel=0.15)) for name, row in rows.items()
    )
    assert rows["packed"].refused == "it was wrong" and "[openvino] extra" in rows["openvino"].refused
    assert all(
        rows[name].dtype and not rows[name].refused
        for name in ("eager", "ipex", "traced_onednn", "ipex_traced", "compile")
    )


@pytest.mark.parametrize("is_frozen", [True, False])
def test_the_table_names_a_missing_extra_only_if_it_could_run_the_model(is_frozen):
    survey = ModelSurvey(has_convolutions=True, has_denormals=False, can_fuse_optimizer=False, is_frozen=is_frozen)
    result, _ = simulate(large_space("dtype=fp32"), Surveying(survey), 2)
    (row,) = (row for row in result.backends if row.backend == "onnxruntime")
    assert ("[onnxruntime] extra" if is_frozen else "needs inference in eval mode") in row.refused


@pytest.mark.parametrize("seed", [100, 103, 105])
def test_a_backend_whose_seed_had_a_poor_layout_is_tried_again_on_the_leaders(seed):
    result, _ = simulate(large_machine.SPACE, SimulatedMeasurer(Machine(large_machine.cost, seed)), 50, seed)
    assert result.plan.settings["backend"] == "ipex_traced"

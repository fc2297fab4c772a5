"""The one rule for answers, on NumPy's arrays and on torch's."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

from tuner._measure.servers.replies import ExpectedReplies
from tuner._runtime.base import judge
from tuner._runtime.base.tolerance import Tolerance, is_lossy

EXACT, LOSSY = Tolerance(None, is_lossy=False), Tolerance(None, is_lossy=True)


@pytest.fixture(params=[pytest.param("numpy", marks=pytest.mark.quick), "torch"])
def array(request):
    convert = pytest.importorskip(request.param).asarray
    return lambda values: convert(np.array(values, float))


@pytest.mark.parametrize("mask", [-math.inf, -3.4e38, -1e9])
def test_masked_logits_are_compared_where_they_are_not_masked(mask, array):
    errors = [
        judge.error(array(got), array([1, 2, mask]), LOSSY)
        for got in ([1.001, 2, mask * 1.001], [2, 1, mask], [1, 2, 0], [1, mask, mask])
    ]
    assert errors[0] < 0.01 and min(errors[1:]) > 0.5


@pytest.mark.parametrize("odd", [math.nan, math.inf])
def test_numbers_that_are_not_finite_must_be_where_the_original_has_them(odd, array):
    with_it, without = array([[1, odd]]), array([[1, 2]])
    assert judge.error(with_it, with_it, EXACT) == 0
    assert judge.error(without, with_it, EXACT) == judge.error(with_it, without, EXACT) == math.inf


@pytest.mark.parametrize("shape", [(50, 3), (2, 3, 50)])
def test_a_small_column_counts_by_its_own_size(shape, array):
    units = np.array([1000, 1000, 1]).reshape(3, *[1] * (len(shape) - 2))
    want = np.random.default_rng(0).normal(size=shape) * units
    got = want * np.where(units == 1, 1.5, 1)
    assert judge.whole_error(array(got), array(want)) < 0.001
    assert judge.error(array(got), array(want), LOSSY) == pytest.approx(0.5)


@pytest.mark.quick
@pytest.mark.parametrize(("asked", "limits"), [(None, (0.001, 0.05)), (0.01, (0.001, 0.01)), (0, (0, 0))])
def test_asking_for_a_tolerance_never_loosens_fp32(asked, limits):
    assert (Tolerance(asked, is_lossy=False).limit, Tolerance(asked, is_lossy=True).limit) == limits


@pytest.mark.quick
def test_every_way_to_lower_the_precision_is_lossy():
    ways = {"dtype": "int8", "TUNE_DTYPE": "BF16", "onednn_fpmath": "bf16", "DNNL_DEFAULT_FPMATH_MODE": "BF16"}
    assert all(is_lossy({name: value}) for name, value in ways.items())
    assert not is_lossy({"dtype": "fp32", "onednn_fpmath": None, "ONEDNN_DEFAULT_FPMATH_MODE": "STRICT"})


def replies(rows):
    return [SimpleNamespace(body=i, content=json.dumps({"y": list(row)}), is_good=True) for i, row in enumerate(rows)]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("factors", "tolerance", "passes"),
    [
        (1.005, Tolerance(0.01, is_lossy=True), True),
        (1.005, Tolerance(0.01, is_lossy=False), False),
        (np.array([1, 1.06]), LOSSY, False),
        (np.array([[1.2]] + [[1]] * 99), LOSSY, False),
    ],
    ids=["lower precision", "fp32", "one column", "one reply"],
)
def test_a_servers_replies_are_judged_alike(factors, tolerance, passes):
    rows, expected = np.random.default_rng(0).uniform(0, [1000, 1], (100, 2)), ExpectedReplies()
    expected.learn(replies(rows))
    if passes:
        assert expected.error_of(replies(rows * factors), tolerance) == pytest.approx(0.005)
    else:
        with pytest.raises(judge.WrongAnswer, match="moved"):
            expected.error_of(replies(rows * factors), tolerance)

"""Predictions do not depend on threads, batching, the CPU, the compile cache or a target's units."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lwrdg_cli import arrmse
from lwrdg_cli.methods.factory import build_estimator, fit_predict
from lwrdg_cli.methods.registry import PAPER_METHODS
from lwrdg_cli.methods.spec import NAMED_METHODS, Method
from tests.models.tables import make_continuous_table, make_mixed_type_table

FAST_SETTINGS = {"trees": 8, "tuning": {"rows": 4, "trees": 3}}
METHODS = {name: NAMED_METHODS[name].model_copy(update=FAST_SETTINGS) for name in (*PAPER_METHODS, "knn")} | {
    "mean": NAMED_METHODS["mean"],
    "least-squares": NAMED_METHODS["least-squares"],
    "local-line": Method(regressor="least-squares", weighting="distance", k=[20, 40]),
    "local-st": Method(regressor="st", weighting="uniform", k=20, trees=5),
    "extra-trees": NAMED_METHODS["extra-trees"],
}


def predict_methods(table, names=METHODS, n_jobs=1):
    results = fit_predict([METHODS[name] for name in names], *table, seed=3, n_jobs=n_jobs)
    return dict(zip(names, results, strict=True))


def assert_identical(actual, expected):
    assert_array_equal(actual.values, expected.values)
    assert replace(actual, values=None) == replace(expected, values=None)


@pytest.fixture(scope="module")
def table():
    return make_mixed_type_table(5, row_count=110, query_count=20)


@pytest.fixture(scope="module")
def batch_results(table):
    return predict_methods(table)


@pytest.mark.parametrize("n_jobs", [2, 5])
def test_predictions_do_not_depend_on_thread_count(table, batch_results, n_jobs):
    for name, result in predict_methods(table, n_jobs=n_jobs).items():
        assert_identical(result, batch_results[name])


@pytest.mark.parametrize("name", METHODS)
def test_method_is_identical_alone_in_batch_and_as_estimator(table, batch_results, name):
    X, Y, queries = table
    assert_identical(predict_methods(table, [name])[name], batch_results[name])
    estimator = build_estimator(METHODS[name], seed=3, n_jobs=None).fit(X, Y, time=False)
    assert_array_equal(estimator.predict(queries), batch_results[name].values)
    assert getattr(estimator, "k_", None) == batch_results[name].k


def test_prediction_and_k_do_not_depend_on_other_queries(table, batch_results):
    X, Y, queries = table
    for name, result in predict_methods((X, Y, queries[7:8])).items():
        assert_allclose(result.values, batch_results[name].values[7:8], atol=1e-11)
        assert result.k == batch_results[name].k


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("factor", "shift"), [(1e-6, 0), (1e6, 0), (1, 1e6)])
def test_predictions_are_equivariant_to_target_units(seed, factor, shift):
    X, Y, _ = make_continuous_table(seed, row_count=100)
    factors, shifts = np.array([1, factor, 1]), np.array([0, shift, 0])
    transformed = Y * factors + shifts
    names = [name for name in METHODS if name != "extra-trees"]  # rounding breaks scikit-learn's ties
    before, after = (predict_methods((X[:85], targets[:85], X[85:]), names) for targets in (Y, transformed))
    for name in names:
        assert after[name].k == before[name].k
        assert_allclose((after[name].values - shifts) / factors, before[name].values, atol=1e-6)
        score = arrmse(transformed[85:], after[name].values, transformed[:85])
        assert score == pytest.approx(arrmse(Y[85:], before[name].values, Y[:85]), abs=1e-6)


def predict_paper_methods():
    tables = (
        make_mixed_type_table(5, row_count=110, query_count=20),
        make_continuous_table(5, row_count=300, query_count=20),
    )
    return np.array(
        [[result.values for result in predict_methods(table, PAPER_METHODS).values()] for table in tables]
    )


def predict_in_subprocess(directory, **variables):
    """Return the result of `predict_paper_methods` in a new process, and whether that process compiled."""
    script = f"import sys, numpy, {__name__} as here; numpy.save(sys.argv[1], here.predict_paper_methods())"
    process = subprocess.run(
        [sys.executable, "-c", script, directory / "predictions.npy"],
        env=os.environ | variables,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return np.load(directory / "predictions.npy"), "Compiling" in process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("cpu", [{}, {"NUMBA_CPU_NAME": "generic"}], ids=["this CPU", "generic CPU"])
def test_predictions_do_not_depend_on_cpu_or_compile_cache(tmp_path, cpu):
    expected = predict_paper_methods()
    for is_cold in (True, False):
        predictions, compiled = predict_in_subprocess(
            tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache"), **cpu
        )
        assert compiled == is_cold
        assert_array_equal(predictions, expected)

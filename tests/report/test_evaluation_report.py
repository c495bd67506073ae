from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from lwrdg_cli.datasets import Dataset
from lwrdg_cli.experiment.cross_validation import Evaluation
from lwrdg_cli.experiment.definition import NamedMethod
from lwrdg_cli.experiment.evaluate import cross_validate
from lwrdg_cli.experiment.loading import split_user_dataset
from lwrdg_cli.experiment.run_writer import save_results
from lwrdg_cli.methods.spec import NAMED_METHODS, Method
from lwrdg_cli.report.evaluation_report import EVALUATION_FILES, format_evaluation, write_evaluation
from tests.report.support import get_words_after, read_csv_rows

POLYNOMIAL = Method(regressor="least-squares", params={"degree": [1, 2]})
FAILING = Method(regressor="sklearn.linear_model.PoissonRegressor")  # it takes no negative target


def evaluate_methods(methods, evaluation=None, **more_targets):
    random = np.random.default_rng(0)
    inputs = pd.DataFrame(random.normal(size=(60, 5)), columns=["n1", "n2", "n3", "n4", "$bent$"])
    inputs.loc[3, "n1"] = np.nan
    inputs["kind"] = pd.Categorical(random.choice(["<a>", "b"], 60))
    bowl = inputs["$bent$"] ** 2 + 2 * (inputs["kind"] == "b") + random.normal(0, 0.1, 60) - 1
    dataset = Dataset(inputs, pd.DataFrame({"../bowl": bowl, **more_targets}), np.arange(60))
    split = split_user_dataset("own", dataset, evaluation or Evaluation(folds=3), None)
    return cross_validate(split, [NamedMethod(*item) for item in methods.items()], jobs=1), dataset


def write_report_files(results, output_directory):
    save_results(results, output_directory)
    write_evaluation(results, output_directory)
    return output_directory


@pytest.mark.parametrize("evaluation", [Evaluation(folds=3), Evaluation(holdout=0.4)])
def test_format_evaluation_matches_sklearn_metrics(evaluation):
    results, dataset = evaluate_methods({"curved": POLYNOMIAL}, evaluation)
    predicted = results.items[0].get_predictions()
    actual = dataset.targets.iloc[predicted.index]
    metric_functions = (
        metrics.mean_squared_error,
        metrics.mean_absolute_error,
        metrics.r2_score,
        metrics.root_mean_squared_error,
    )
    (row,) = get_words_after("../bowl", format_evaluation(results))
    assert row[2:] == [f"{metric(actual, predicted):.3f}" for metric in metric_functions]


def test_write_evaluation_plots_informative_inputs(tmp_path):
    results, _ = evaluate_methods({"mean": NAMED_METHODS["mean"], "curved": POLYNOMIAL})
    plots = {
        path.name.split(".")[0]: path for path in write_report_files(results, tmp_path).glob("plots/*.svg")
    }
    assert {"inputs", "predicted", "validation"} <= set(plots)
    assert {"$bent$", "kind", "<a>", "../bowl"} <= set(
        ElementTree.parse(plots["inputs"]).getroot().itertext()
    )
    files = {path.name for path in tmp_path.glob("[!.]*")} - {"scores.csv", "folds.csv", "manifest.json"}
    assert {"targets.tex", "report.html"} <= files <= set(EVALUATION_FILES)


def test_write_evaluation_marks_constant_target_and_failed_method(tmp_path):
    results, _ = evaluate_methods(
        {"mean": NAMED_METHODS["mean"], "bad": FAILING}, flat=0.1, tiny=np.arange(60) * 1e-6
    )
    rows = {
        tuple(row[:2]): row[2:]
        for row in read_csv_rows(write_report_files(results, tmp_path) / "targets.csv")
    }
    assert rows["flat", "mean"] == ["n/a", "0.00e+00", "0.00e+00", "n/a", "0.00e+00"]  # as in its column
    assert rows["tiny", "mean"][1].endswith("e-10")
    assert rows["flat", "bad"][0] == "failed"


def test_write_evaluation_succeeds_when_all_methods_fail(tmp_path):
    results, _ = evaluate_methods({"bad": FAILING})
    assert get_words_after("bad", format_evaluation(results)) == [["failed"]]
    assert "Failed cells" in (write_report_files(results, tmp_path) / "report.html").read_text("utf-8")


def test_write_evaluation_scores_and_counts_observed_cells(tmp_path):
    sparse = np.where(np.arange(60) % 3 == 0, np.arange(60.0), np.nan)
    results, _ = evaluate_methods({"mean": NAMED_METHODS["mean"]}, sparse=sparse)
    rows = {row[0]: row[2:] for row in read_csv_rows(write_report_files(results, tmp_path) / "targets.csv")}
    predicted = results.items[0].get_predictions()["sparse"][::3]
    assert rows["sparse"][1] == f"{metrics.mean_squared_error(sparse[::3], predicted):.3f}"
    assert [rows[name][-1] for name in ("Target", "../bowl", "sparse")] == ["Rows", "60", "20"]
    assert (tmp_path / "plots/predicted.sparse.svg").exists()

"""Do the default estimate, predictions and intervals of `auto` hold on new rows, with no stated split?

    python -m benchmarks.split_selection [NAME]...

Each table's test rows are held back, and the training rows go through the functions of `evaluate` and of
`predict --interval 0.9`, with only the targets named. Ratios are geometric means over the targets. Each
result replaces the table's row in results/splits/tables.csv.
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import pandas as pd

from benchmarks.split_tables import DEVELOPMENT, RANDOM, UNSEEN, Table
from lwrdg_cli.datasets import ColumnOptions, read_dataset
from lwrdg_cli.experiment.cross_validation import Evaluation
from lwrdg_cli.experiment.definition import NamedMethod
from lwrdg_cli.experiment.evaluate import cross_validate
from lwrdg_cli.experiment.loading import split_user_dataset
from lwrdg_cli.experiment.predict import predict_rows, read_rows_to_predict, train_model
from lwrdg_cli.methods.spec import NAMED_METHODS
from lwrdg_cli.models.split_selection import Rows, select_splitter
from lwrdg_cli.splitters import Splitter

OUTPUT_PATH = Path("results/splits/tables.csv")
LEVEL = 0.9


def compute_rmse(errors: pd.DataFrame) -> pd.Series:
    """Return each target's RMSE."""
    return (errors**2).mean() ** 0.5


def compute_geometric_mean(ratios: pd.Series) -> float:
    """Return the geometric mean over the targets."""
    return float(np.exp(np.log(ratios).mean()))


def describe_splitter(splitter: Splitter) -> str:
    """Return the name of the split, and its column."""
    return (
        "duplicates"
        if splitter.block_noun == "distinct row"
        else f"{splitter.name} {splitter.column}".strip()
    )


def measure_table(table: Table, directory: Path) -> dict[str, object]:
    """Evaluate and fit `auto` on the training rows, and score it on the test rows."""
    training_rows, test_rows = table.load_split()
    targets = table.targets.split()
    options = ColumnOptions(targets, nominal=table.nominal_columns.split())
    training_rows.to_csv(directory / "train.csv", index=False)
    test_rows.drop(columns=targets).to_csv(directory / "new.csv", index=False)
    dataset = read_dataset(directory / "train.csv", options)
    new_rows = read_rows_to_predict(directory / "new.csv", dataset, options)
    method = NAMED_METHODS["auto"]

    start = process_time()
    split_dataset = split_user_dataset(table.name, dataset, Evaluation(), options)
    selection_seconds = process_time() - start
    [result] = cross_validate(split_dataset, [NamedMethod("auto", method)], jobs=1).items
    evaluation_seconds = process_time() - start
    estimates = compute_rmse(result.get_predictions() - dataset.targets)

    choice = select_splitter(
        Rows(dataset.inputs), dataset.targets.to_numpy(), 1, new_rows=Rows(new_rows.inputs)
    )
    model = train_model(dataset, method, n_jobs=1, new_rows=new_rows, level=LEVEL)
    predictions = predict_rows(model, new_rows, LEVEL)
    actual = test_rows[targets].reset_index(drop=True)
    errors = compute_rmse(predictions[targets] - actual)
    is_covered = [
        actual[name].between(predictions[f"{name}_low"], predictions[f"{name}_high"]) for name in targets
    ]
    return {
        "table": table.name,
        "rows": "independent" if table.test_rows == RANDOM else "dependent",
        "used_in_design": table in DEVELOPMENT,
        "test_rows": table.test_rows,
        "training_row_count": len(training_rows),
        "evaluate_split": describe_splitter(split_dataset.folds.splitter),
        "predict_split": describe_splitter(choice.splitter),
        "estimated_over_test_rmse": compute_geometric_mean(estimates / errors),
        "coverage": np.mean(is_covered),
        "rmse_over_mean": compute_geometric_mean(errors / compute_rmse(actual - dataset.targets.mean())),
        "selection_time_fraction": selection_seconds / evaluation_seconds,
    }


def main() -> None:
    """Measure the named tables, or all, and save each result as soon as it is complete."""
    OUTPUT_PATH.parent.mkdir(exist_ok=True)
    tables = {table.name: table for table in DEVELOPMENT + UNSEEN}
    if "LWRDG_CASSAVA_CSV" not in os.environ:
        del tables["cassava"]
    results = (
        {row["table"]: row for row in pd.read_csv(OUTPUT_PATH).to_dict("records")}
        if OUTPUT_PATH.exists()
        else {}
    )
    for name in sys.argv[1:] or tables:
        with TemporaryDirectory() as directory:
            results[name] = measure_table(tables[name], Path(directory))
        summary = pd.DataFrame(results.values()).sort_values(["rows", "used_in_design", "table"])
        summary.to_csv(OUTPUT_PATH, index=False, float_format="%.3f")
    print(OUTPUT_PATH.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()

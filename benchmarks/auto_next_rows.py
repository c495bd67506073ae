"""The accuracy of the default cross-validation estimate, predictions and intervals on later rows or groups.

    python -m benchmarks.auto_next_rows [NAME]...

Each table's last fifth in time, or a third of its groups, is the test set. The commands get the rest as a CSV
file, and are told only the targets. A table's ratios are geometric means over its targets.
"""

import io
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeCV
from sklearn.metrics import root_mean_squared_error
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.auto_tables import SHARED_TABLES, TableSpec, iter_available_tables
from benchmarks.evaluate import evaluate
from benchmarks.measuring import LWRDG

_CALENDAR_COLUMNS = "year month day_of_year day_of_month day_of_week wday"

DEVELOPMENT_TABLES = [
    SHARED_TABLES["bike"],
    TableSpec("mosaicData/Weather", "avg_temp high_temp", time="date"),
    TableSpec("modeldata/Chicago", "ridership", time="date"),
    TableSpec(
        "nycflights13/weather", "temp visib", "dewp year month day hour", time="time_hour", max_rows=5000
    ),
    TableSpec(
        "modeldata/hotel_rates", "avg_price_per_room", "arrival_date_num", "arrival_date", max_rows=3000
    ),
    TableSpec("robustbase/ambientNOxCH", "ad zg", time="date"),
    TableSpec("survival/pbcseq", "albumin protime bili", "futime status", group="id"),
    TableSpec("plm/RiceFarms", "goutput price", "noutput", group="id"),
]
# These played no part in the design.
HOLDOUT_TABLES = [
    TableSpec("ggplot2/txhousing", "sales median", "volume year month", time="date", max_rows=4000),
    TableSpec("crch/RainIbk", "rain", time="date"),
    TableSpec("mosaicData/Births2015", "births", _CALENDAR_COLUMNS, time="date"),
    TableSpec("stevedata/clemson_temps", "tmin tmax", time="date", max_rows=3000),
    TableSpec(
        "nycflights13/flights",
        "arr_delay air_time",
        "year month day hour minute dep_time arr_time flight tailnum",
        time="time_hour",
        max_rows=3000,
    ),
    TableSpec("wooldridge/airfare", "fare passen", "lfare lpassen", group="id"),
    TableSpec("HLMdiag/wages", "lnw", group="id"),
    TableSpec("nlme/Milk", "protein", group="animal"),
]


def select_test_rows(table: TableSpec, rows: pd.DataFrame) -> pd.Series:
    """Return a mask of the last fifth in time, or of a random third of the groups."""
    if table.time:
        return rows[table.time] > rows[table.time].quantile(0.8)
    groups = np.random.default_rng(0).permutation(rows[table.group].unique())
    return rows[table.group].isin(groups[: len(groups) // 3])


def compute_rmse(actual: pd.DataFrame, predicted: pd.DataFrame) -> np.ndarray:
    """Return each target's RMSE."""
    return root_mean_squared_error(actual, predicted, multioutput="raw_values")


def compute_best_baseline_rmse(table: TableSpec, rows: pd.DataFrame, is_test: pd.Series) -> np.ndarray:
    """Return each target's lowest RMSE of the mean, ridge and boosting, given a date's hour and weekday."""
    Y = rows[table.targets.split()]
    X = rows.drop(columns=[*Y, table.time or table.group])
    if table.time:
        X = X.assign(hour=rows[table.time].dt.hour, weekday=rows[table.time].dt.day_of_week)
    X = pd.get_dummies(X).astype(float)
    baselines = [
        DummyRegressor(),
        make_pipeline(SimpleImputer(), StandardScaler(), RidgeCV(np.logspace(-2, 4, 13))),
        MultiOutputRegressor(HistGradientBoostingRegressor(random_state=0)),
    ]
    return np.min(
        [
            compute_rmse(Y[is_test], baseline.fit(X[~is_test], Y[~is_test]).predict(X[is_test]))
            for baseline in baselines
        ],
        axis=0,
    )


def measure_table(table: TableSpec, directory: Path) -> dict[str, float]:
    """Run `evaluate` and `predict` on the training rows, and score them on the test rows."""
    rows = table.load_rows()
    targets = table.targets.split()
    is_test = select_test_rows(table, rows)
    option = f"--targets={','.join(targets)}"
    rows[~is_test].to_csv(train_file := directory / "train.csv", index=False)
    rows[is_test].drop(columns=targets).to_csv(query_file := directory / "queries.csv", index=False)

    evaluate(train_file, option, "--method=auto")
    estimates = (
        pd.read_csv(directory / "train/targets.csv").query("Method == 'auto'").set_index("Target").RMSE
    )
    command = [*LWRDG, "predict", str(train_file), str(query_file), option, "--interval=0.9"]
    predictions = pd.read_csv(io.BytesIO(subprocess.run(command, check=True, capture_output=True).stdout))
    actual = rows[is_test].reset_index()[targets]
    errors = compute_rmse(actual, predictions[targets])
    is_covered = [
        actual[name].between(predictions[f"{name}_low"], predictions[f"{name}_high"]) for name in targets
    ]
    return {
        "estimated over test RMSE": np.exp(np.log(estimates[targets] / errors).mean()),
        "RMSE over the best baseline's": np.exp(
            np.log(errors / compute_best_baseline_rmse(table, rows, is_test)).mean()
        ),
        "coverage of the 0.9 interval": float(np.mean(is_covered)),
    }


def main() -> None:
    """Print the ratios of each table, and their geometric means."""
    results = {}
    for table in iter_available_tables(DEVELOPMENT_TABLES + HOLDOUT_TABLES):
        if table.name in (sys.argv[1:] or [table.name]):
            with TemporaryDirectory() as directory:
                results[table.name] = measure_table(table, Path(directory))
            print(table.name, *(f"{value:.3f}" for value in results[table.name].values()), file=sys.stderr)
    summary = pd.DataFrame(results).T
    summary.loc["geometric mean"] = np.exp(np.log(summary).mean())
    print(summary.to_string(float_format="%.3f"))


if __name__ == "__main__":
    main()

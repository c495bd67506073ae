"""`auto` over CatBoost's defaults, in RMSE and in CPU time, on a random quarter of real tables.

    pip install catboost && python -m benchmarks.auto_catboost [TABLE]...

CatBoost gets categories as such, a model for each target, and a date's hour, weekday, month and year.
"""

import sys
import time

import numpy as np
import pandas as pd
from catboost import CatBoostRegressor
from sklearn.metrics import root_mean_squared_error

from benchmarks.auto_tables import SHARED_TABLES, TableSpec, iter_available_tables
from lwrdg_cli import AutoRegressor

# The last two played no part in the design.
TABLES = [
    SHARED_TABLES["bike"],
    TableSpec("modeldata/deliveries", "time_to_delivery"),
    TableSpec("Ecdat/Computers", "price"),
    TableSpec("ggplot2/diamonds", "price", max_rows=40_000),
    TableSpec("modeldata/hotel_rates", "avg_price_per_room", "arrival_date"),
    TableSpec("robustbase/NOxEmissions", "LNOx"),
    TableSpec("AER/CPS1988", "wage", max_rows=16_000),
    TableSpec("Ecdat/BudgetFood", "wfood", max_rows=12_000),
    SHARED_TABLES["wooldridge/k401ksubs"],
]
SMALL_SIZES = (300, 4_000)


def predict_with_catboost(X: pd.DataFrame, Y: pd.DataFrame, queries: pd.DataFrame) -> np.ndarray:
    """Fit CatBoost to each target, and predict `queries`."""
    nominal = list(X.select_dtypes(exclude="number"))
    model = CatBoostRegressor(cat_features=nominal, thread_count=1, verbose=False, allow_writing_files=False)
    return np.column_stack([model.fit(X, y).predict(queries) for _, y in Y.items()])


def predict_with_auto(X: pd.DataFrame, Y: pd.DataFrame, queries: pd.DataFrame) -> np.ndarray:
    """Fit `auto`, and predict `queries`."""
    return AutoRegressor(n_jobs=1).fit(X, Y).predict(queries)


def measure_ratios(table: TableSpec) -> list[dict[str, object]]:
    """Return `auto`'s RMSE and CPU time over CatBoost's, for each training size."""
    rows = table.load_rows().sample(frac=1, random_state=0)
    X, Y = rows.drop(columns=table.targets.split()), rows[table.targets.split()]
    if table.time:
        dates = X.pop(table.time).dt
        X = X.assign(hour=dates.hour, weekday=dates.day_of_week, month=dates.month, year=dates.year)
    X = X.fillna(dict.fromkeys(X.select_dtypes(exclude="number"), "missing"))  # CatBoost rejects NaN there
    training_row_count = len(rows) * 3 // 4
    results = []
    for size in (*SMALL_SIZES, training_row_count):
        errors, seconds = [], []
        for method in (predict_with_auto, predict_with_catboost):
            start_time = time.process_time()
            predicted = method(X[:size], Y[:size], X[training_row_count:])
            seconds.append(time.process_time() - start_time)
            errors.append(
                root_mean_squared_error(Y[training_row_count:], predicted, multioutput="raw_values")
            )
        ratio = np.exp(np.log(errors[0] / errors[1]).mean())
        results.append({"table": table.name, "rows": size, "RMSE": ratio, "time": seconds[0] / seconds[1]})
        print(results[-1], file=sys.stderr)
    return results


def main() -> None:
    """Print the ratios and their geometric means."""
    predict_with_auto(*[pd.DataFrame(np.eye(9))] * 3)  # JIT warm-up
    tables = [table for table in TABLES if table.name in sys.argv[1:]] if sys.argv[1:] else TABLES
    results = pd.DataFrame(
        [result for table in iter_available_tables(tables) for result in measure_ratios(table)]
    )
    print(results.to_string(index=False, float_format="%.3f"))
    sizes = results.rows.where(results.rows.isin(SMALL_SIZES), "all").astype(str)
    means = np.exp(np.log(results[["RMSE", "time"]]).groupby(sizes).mean())
    print(f"\nGeometric means\n{means.to_string(float_format='%.3f')}")


if __name__ == "__main__":
    main()

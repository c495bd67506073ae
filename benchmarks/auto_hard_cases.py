"""`auto` on tables with missing targets, with many categories, and with few rows.

    python -m benchmarks.auto_hard_cases [missing | categories | small]...

Times are CPU time on one core. The real tables played no part in the design for these cases.
"""

import sys
import time
import tracemalloc

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks.auto_tables import SHARED_TABLES, TableSpec, print_with_geometric_mean
from lwrdg_cli import AutoRegressor

MULTI_TARGET_TABLES = [
    SHARED_TABLES["AER/CASchools"],
    SHARED_TABLES["modeldata/biomass"],
    TableSpec("ISLR/Credit", "Balance Income", "ID"),
    SHARED_TABLES["modeldata/Sacramento"],
    TableSpec("mosaicData/SaratogaHouses", "price landValue livingArea"),
    SHARED_TABLES["wooldridge/crime1"],
    SHARED_TABLES["AER/NMES1988"],
    TableSpec("Stat2Data/Kershaw", "StartSpeed EndSpeed", "Batter"),
]
SMALL_TABLES = [
    SHARED_TABLES["datasets/airquality"],
    SHARED_TABLES["heplots/Rohwer"],
    SHARED_TABLES["MASS/cpus"],
    SHARED_TABLES["MASS/UScereal"],
    SHARED_TABLES["modeldata/chem_proc_yield"],
    SHARED_TABLES["palmerpenguins/penguins"],
    TableSpec("MASS/birthwt", "bwt", "low"),
    TableSpec("DAAG/possum", "age hdlngth", "case"),
    TableSpec("DAAG/ais", "pcBfat hg"),
    TableSpec("MASS/Cars93", "Price MPG.city", "Manufacturer Model Make Min.Price Max.Price"),
]
SMALL_TABLE_SPLIT_COUNT = 5


def time_auto(
    X: pd.DataFrame, Y: pd.DataFrame | pd.Series, queries: pd.DataFrame
) -> tuple[np.ndarray, float]:
    """Return `auto`'s predictions of `queries` with independent rows, and the seconds to fit and predict."""
    start_time = time.process_time()
    predictions = AutoRegressor(n_jobs=1).fit(X, Y, time=False).predict(queries)
    return predictions, time.process_time() - start_time


def measure_missing_targets(table: TableSpec) -> dict[str, float]:
    """Remove 30% to 60% of each target, and compare one fit with one fit for each target."""
    split = table.split_rows()
    fractions = np.linspace(0.3, 0.6, split.Y.shape[1])
    Y = split.Y.mask(np.random.default_rng(0).random(split.Y.shape) < fractions)
    predictions, seconds = time_auto(split.X, Y, split.queries)
    columns, separate_seconds = zip(
        *(time_auto(split.X[y.notna()], y.dropna(), split.queries) for _, y in Y.items()), strict=True
    )
    return {
        "RMSE ratio": split.compute_rmse_ratio(predictions, np.column_stack(columns)),
        "time ratio": seconds / sum(separate_seconds),
    }


def make_category_table(row_count: int, category_count: int) -> tuple[pd.DataFrame, pd.Series]:
    """Return a target that is a nonlinear function of five numbers, plus a category's effect and noise."""
    generator = np.random.default_rng(0)
    X = pd.DataFrame(generator.normal(size=(row_count, 5)), columns=list("abcde"))
    codes = generator.integers(category_count, size=row_count)
    effects = generator.normal(size=category_count)[codes]
    y = X.a + np.sin(2 * X.b) + X.c * X.d / 2 + effects + generator.normal(scale=0.3, size=row_count)
    return X.assign(site=[f"site {code}" for code in codes]), y


def measure_categories(row_count: int, category_count: int) -> dict[str, float]:
    """Fit on `row_count` rows and predict 1,000. A second fit measures the memory."""
    X, y = make_category_table(row_count + 1_000, category_count)
    predictions, seconds = time_auto(X[:row_count], y[:row_count], X[row_count:])
    tracemalloc.start()
    time_auto(X[:row_count], y[:row_count], X[row_count:])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    rmse = np.sqrt(np.mean((predictions - y[row_count:]) ** 2))
    return {"RMSE": rmse, "seconds": seconds, "peak MB": peak_bytes / 1e6}


def predict_plain_average(X: pd.DataFrame, Y: pd.DataFrame, queries: pd.DataFrame) -> np.ndarray:
    """Average 100 extra trees and Matérn 3/2 kernel ridge regression that is tuned by leave-one-out."""
    features = pd.get_dummies(pd.concat([X, queries])).to_numpy(float)
    features = np.nan_to_num(StandardScaler().fit(features[: len(X)]).transform(features))
    target_scaler = StandardScaler().fit(Y.to_numpy())
    targets = target_scaler.transform(Y.to_numpy())
    distances = cdist(features, features[: len(X)])
    candidates = []
    for length_scale in np.median(distances[: len(X)]) * 2.0 ** np.arange(-3, 3):
        kernel = (1 + distances / length_scale) * np.exp(-distances / length_scale)
        eigenvalues, eigenvectors = np.linalg.eigh(kernel[: len(X)])
        for penalty in np.logspace(-4, 1, 11):
            inverse = eigenvectors / (eigenvalues + penalty) @ eigenvectors.T
            error = np.mean((inverse @ targets / inverse.diagonal()[:, None]) ** 2)
            candidates.append((error, kernel[len(X) :] @ (inverse @ targets)))
    _, ridge_predictions = min(candidates, key=lambda candidate: candidate[0])
    forest = ExtraTreesRegressor(random_state=0).fit(features[: len(X)], targets.squeeze())
    forest_predictions = forest.predict(features[len(X) :]).reshape(ridge_predictions.shape)
    return target_scaler.inverse_transform((ridge_predictions + forest_predictions) / 2)


def measure_small_table(table: TableSpec) -> dict[str, float]:
    """Return `auto`'s RMSE over the plain average's, in geometric mean over several random splits."""
    ratios = []
    for seed in range(SMALL_TABLE_SPLIT_COUNT):
        split = table.split_rows(seed)
        predictions, _ = time_auto(split.X, split.Y, split.queries)
        ratios.append(
            split.compute_rmse_ratio(predictions, predict_plain_average(split.X, split.Y, split.queries))
        )
    return {"training rows": len(split.X), "RMSE ratio": np.exp(np.log(ratios).mean())}


def main() -> None:
    """Print a table for each case."""
    cases = sys.argv[1:] or ["missing", "categories", "small"]
    threadpool_limits(1)
    time_auto(*[pd.DataFrame(np.eye(9))] * 3)  # JIT warm-up
    if "missing" in cases:
        print_with_geometric_mean(
            {table.name: measure_missing_targets(table) for table in MULTI_TARGET_TABLES}
        )
    if "categories" in cases:
        sizes = [(6_000, 10), (6_000, 2_600), (24_000, 10_400)]
        results = pd.DataFrame({size: measure_categories(*size) for size in sizes}).T
        print(results.rename_axis(["rows", "categories"]).to_string(float_format="%.3f"))
    if "small" in cases:
        print_with_geometric_mean({table.name: measure_small_table(table) for table in SMALL_TABLES})


if __name__ == "__main__":
    main()
